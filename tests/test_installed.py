"""The package as pip installs it, away from the clone. Dependencies are borrowed from this environment."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def call(*command, cwd=None, code=0):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(
        command, cwd=cwd, env=env | {"PYTHONUTF8": "1"}, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


class Install:
    def __init__(self, folder, requirement):
        venv.create(folder, symlinks=os.name != "nt")
        packages = next(folder.rglob("site-packages"))
        # A plain path does not bring along the .pth files in it, so an editable rltutor stays out of sight.
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()), encoding="locale")
        scripts = folder / ("Scripts" if os.name == "nt" else "bin")
        call(scripts / "python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, requirement)
        self.command, self.package = scripts / "rltutor", packages / "rltutor"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("rltutor", "notebooks", "examples", "data", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, source)
    return Install(folder / "mon env é", next(folder.glob("*.whl")))


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    if shutil.which("git") is None:
        pytest.skip("git is not installed.")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "The course"]):
        call(*git, *step, cwd=source)
    return Install(tmp_path_factory.mktemp("git") / "env", f"git+{source.as_uri()}")


def test_git_installs_what_the_wheel_does(from_git, from_wheel):
    assert contents(from_git.package) == contents(from_wheel.package)


@pytest.mark.parametrize("way", ["from_wheel", "from_git"])
def test_lab_lays_out_the_whole_course_and_keeps_edits(way, request, source, tmp_path):
    install, mine = request.getfixturevalue(way), tmp_path / "mon cours d'été"
    assert "Name a folder" in call(install.command, "lab", cwd=tmp_path, code=2)
    call(install.command, "lab", mine, "--no-open", cwd=tmp_path)
    assert contents(mine / "data") == contents(source / "data")
    assert contents(mine / "examples") == contents(source / "examples") != {}
    names = sorted(path.name for path in source.glob("notebooks/[0-9][0-9]_*.ipynb"))
    assert sorted(contents(mine / "notebooks")) == names

    prose = {path: path.read_text(encoding="utf-8") for path in mine.glob("docs/*.md")}
    for path in mine.glob("notebooks/*"):
        prose[path] = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    links = [(path, link) for path in prose for link in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", prose[path])]
    assert any(link.startswith("../docs/") for _, link in links)
    assert [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []

    (mine / "notebooks" / names[0]).write_text("my answers")
    call(install.command, "lab", mine, "--no-open", cwd=tmp_path)
    assert (mine / "notebooks" / names[0]).read_text() == "my answers"


def test_a_build_finds_its_example_in_the_package(from_wheel, tmp_path):
    code = "from rltutor.teaching.builds.maml import build; print(build.path, build.solution('run'))"
    found = call(from_wheel.command.with_name("python"), "-c", code, cwd=tmp_path)
    assert str(from_wheel.package.resolve()) in found and "def run(" in found


def test_lesson_02_passes_and_writes_nothing_into_the_package(from_wheel, tmp_path):
    before = contents(from_wheel.package)
    assert "belong to the package" in call(
        from_wheel.command, "run", "02", "--in-place", cwd=tmp_path, code=2
    )
    assert "passed" in call(from_wheel.command, "run", "02", cwd=tmp_path)
    (output,) = (tmp_path / "runs").iterdir()
    claims = nbformat.read(output, 4).metadata.rltutor.claims
    assert claims and all(holds for _, _, holds in claims)
    assert contents(from_wheel.package) == before
