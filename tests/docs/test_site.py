"""The site builds, refuses a broken course, and works in a browser with no network."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def build_site(root, *arguments):
    command = [sys.executable, root / "docs/site/build.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


def write_lesson(folder, output):
    cells = [
        new_markdown_cell("# 00. Tiny\n[down](#The-plan)\n## The plan"),
        new_code_cell("go()", execution_count=1, outputs=[output]),
    ]
    folder.mkdir(exist_ok=True)
    about = {"language_info": {"name": "python"}}
    nbformat.write(new_notebook(cells=cells, metadata=about), folder / "00_tiny.ipynb")


@pytest.fixture
def course(tmp_path):
    """A course of one lesson, with the real site's code and no API reference."""
    root = tmp_path / "mon cours é"
    shutil.copytree(ROOT / "docs/site", root / "docs/site", ignore=shutil.ignore_patterns("api", "*.rst"))
    for name in ["README.md", "docs/site/api.md", *(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]:
        (root / name).write_text("# Title\n")
    write_lesson(root / "notebooks", new_output("stream", text="committed output"))
    return root


def test_it_shows_the_run_it_is_given_and_a_broken_course_leaves_the_site_alone(course, tmp_path):
    write_lesson(tmp_path / "run", new_output("stream", text="fresh output"))
    done = build_site(course, "--lessons", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    lesson = course / "_site/notebooks/00_tiny.html"
    shown = lesson.read_text(encoding="utf-8")
    assert "fresh output" in shown and "committed output" not in shown

    write_lesson(course / "notebooks", new_output("error", ename="KeyError", evalue="", traceback=[]))
    (course / "docs/errors.md").write_text("# Title\n[a](gone.md) [b](../notebooks/00_tiny.ipynb#lost)\n")
    done = build_site(course)
    assert done.returncode == 1
    assert [text for text in ("Cell 2 raised", "gone.md", "lost") if text not in done.stderr] == []
    assert lesson.read_text(encoding="utf-8") == shown


def test_an_example_is_a_page_that_links_reach_and_a_file_to_save(course):
    code = '"""A ``` fence, <b>tags</b> and $5."""\n'
    (course / "examples").mkdir()
    (course / "examples/tiny_example.py").write_text(code)
    (course / "docs/examples.md").write_text("# Title\n[the file](../examples/tiny_example.py)\n")
    done = build_site(course)
    assert done.returncode == 0, done.stderr
    site = course / "_site"
    link = r'href="../examples/tiny_example.html"><span[^>]*>the file'
    assert re.search(link, (site / "docs/examples.html").read_text(encoding="utf-8"))
    assert "&lt;b&gt;tags" in (site / "examples/tiny_example.html").read_text(encoding="utf-8")
    assert [path.read_text() for path in site.glob("_downloads/*/*")] == [code]


def test_bad_folders_are_refused_before_anything_is_built(course):
    done = build_site(course, "-o", course / "notebooks")
    assert done.returncode == 2 and "something other than a site" in done.stderr
    assert (course / "notebooks/00_tiny.ipynb").exists()
    done = build_site(course, "--lessons", course / "docs")
    assert done.returncode == 2 and "lacks 00_tiny.ipynb" in done.stderr


def test_every_lesson_works_offline_in_a_browser(page, tmp_path):
    done = build_site(ROOT, "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    faults = []
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or faults.append(sent.url))
    page.on("requestfailed", lambda sent: faults.append(sent.url))
    page.on("pageerror", faults.append)
    page.set_default_timeout(120_000)
    lessons, typeset = sorted(ROOT.glob("notebooks/[0-9][0-9]_*.ipynb")), 0
    for lesson in lessons:
        page.goto((tmp_path / f"notebooks/{lesson.stem}.html").as_uri())
        page.evaluate("window.MathJax?.startup?.promise")
        typeset += page.locator("mjx-container").count()
        # MathJax sets a command that it does not know in red.
        broken = "article .math:not(:has(mjx-container)), mjx-merror, mjx-mtext[style*='red']"
        assert page.locator(broken).all_text_contents() == [], lesson.name
        assert [text for text in page.locator("article p").all_text_contents() if "$" in text] == []

        outputs = [
            out for cell in json.loads(lesson.read_bytes())["cells"] for out in cell.get("outputs", [])
        ]
        drawn = [kind[6:] for out in outputs for kind in out.get("data", {}) if kind.startswith("image/")]
        pictures = page.locator(".cell_output img").evaluate_all(
            "all => all.map(one => [one.src.split('.').pop(), one.naturalWidth, one.alt])"
        )
        assert [kind for kind, *_ in pictures] == drawn, lesson.name
        assert all(width and " " in alt for _, width, alt in pictures), lesson.name

        solution = page.locator("details", has=page.get_by_text("Solution", exact=True)).first
        assert not solution.locator("pre").is_visible()
        solution.locator("summary").click()
        assert solution.locator("pre").is_visible()
    assert typeset > 100
    page.goto((tmp_path / "docs/site/api/algorithms.html").as_uri())
    assert page.locator('[id="rltutor.algorithms.RNNSACConfig.training"]').count() == 1
    assert faults == []
