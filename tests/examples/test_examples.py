"""What all the files in examples/ promise, and the scripts that their builds write."""

import ast
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from rltutor.teaching import builds
from rltutor.teaching.build import EXAMPLES, Build, Step
from rltutor.teaching.source import statements

NAMES = sorted(path.stem for path in EXAMPLES.glob("*.py"))
MODULES = [f"{builds.__name__}.{module.name}" for module in pkgutil.iter_modules(builds.__path__)]
HOMES = {importlib.import_module(module).build.name: module for module in MODULES}
ALLOWED = {"gymnasium", "numpy", "ray", "torch", *sys.stdlib_module_names}
HELPER = """
import functools

GREETING = "The reader's own helper ran."

def announced(function):
    unsaid = [GREETING]

    @functools.wraps(function)
    def call(*arguments, **options):
        if unsaid:
            print(unsaid.pop())
        return function(*arguments, **options)

    return call
"""


def source_of(name):
    return (EXAMPLES / f"{name}.py").read_text(encoding="utf-8")


def packages(source):
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["" if node.level else node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {module.split(".")[0] for module in modules}


def launch(scripts, folder):
    """The exit status of each script, and all that was printed."""
    command = [sys.executable, Path(__file__).with_name("launcher.py"), *scripts]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return [int(status) for status in re.findall(r"^Exit status: (\d+)$", done.stdout, re.M)], done.stdout


def write_as_a_reader(notebook, name, *, with_helper=False, afterwards=""):
    """Paste every solution, take the other parts as given, and write the script."""
    build = importlib.import_module(HOMES[name]).build
    steps = [step.name for step in build.steps]
    # The real checks judge these solutions under nbval. Here they would only take time, and may need Ray.
    notebook.shell.user_ns["build"] = Build(name, [Step(step, lambda answer: None) for step in steps])
    helped = next(step for step in steps if build.solution(step).startswith("def ")) if with_helper else None
    notebook(HELPER)
    for part in statements(source_of(name)):
        if part.is_import:
            notebook(part.text)
        elif set(part.binds) & set(steps):
            notebook("@announced\n" * (helped in part.binds) + part.text)
        elif set(part.binds) - {"__doc__", "run", "main"}:
            notebook(f"{', '.join(part.binds)} = build.given(*{part.binds})")
    said = notebook(afterwards, f"build.write('my_{name}.py')")
    assert "reference" not in said, said
    return notebook.folder / f"my_{name}.py"


def test_every_example_has_a_build():
    assert sorted(HOMES) == NAMES != []


@pytest.mark.parametrize("name", NAMES)
def test_it_is_one_short_file_on_the_usual_libraries(name):
    assert packages(source_of(name)) - ALLOWED == set()
    assert len(source_of(name).splitlines()) <= 360


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("passed", [True, False])
def test_the_exit_status_says_whether_the_mark_was_reached(name, passed, monkeypatch):
    started = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **options: started.append(options))
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(sys, "argv", [name, "--seed", "7"])
    example, seeds = Build(name, []).example, []
    assert started == []
    example.run = lambda seed, *more, **options: seeds.append(seed) or {"passed": passed}
    with pytest.raises(SystemExit) as stop:
        example.main()
    assert (stop.value.code, seeds) == (0 if passed else 1, [7])
    assert [options["include_dashboard"] for options in started] == [False]
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_reaches_its_mark_without_rltutor_and_leaves_no_file(name, tmp_path):
    statuses, printed = launch([EXAMPLES / f"{name}.py"], tmp_path)
    assert statuses == [0], printed
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", NAMES)
def test_with_the_solutions_pasted_the_written_script_is_the_example(name, notebook):
    written = write_as_a_reader(notebook, name).read_text(encoding="utf-8")
    (_, *got), (_, *want) = statements(written), statements(source_of(name))  # The docstring names the file.
    assert [part.text for part in got] == [part.text for part in want]
    assert "rltutor" not in packages(written)


@pytest.mark.slow
def test_written_scripts_run_the_readers_helper_and_miss_when_cut_short(notebook):
    scripts = []
    for name in NAMES:
        if "MAX_STEPS" in vars(Build(name, []).example):
            scripts.append(write_as_a_reader(notebook, name, with_helper=True, afterwards="MAX_STEPS = 1"))
            notebook.shell.reset()
    statuses, printed = launch(scripts, notebook.folder)
    # masked_marl's mark is a lead over constant choices, which one iteration can already give.
    missed = [
        status for path, status in zip(scripts, statuses, strict=True) if "masked_marl" not in path.name
    ]
    assert set(missed) == {1}, printed
    assert all("The reader's own helper ran." in part for part in printed.split("Exit status")[:-1]), printed
