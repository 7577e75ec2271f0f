"""The kit of the builds, on a small example, in an IPython shell without history as under nbval."""

import subprocess
import sys

import pytest
from ray import cloudpickle

from rltutor import InputError
from rltutor.teaching import build as kit
from rltutor.teaching.exercise import NOT_STARTED, SolutionFails

EXAMPLE = '''"""A toy: python examples/toy.py"""

import math
from fractions import Fraction

# Marks.
START = 3  # Where it starts.
LOW, SETTINGS = 0, {"more": 0}


def double(x: float) -> float:
    return 2 * x


class Walker:
    def __init__(self) -> None:
        self.at = START

    def walk(self) -> float:
        return math.floor(double(self.at))


def run() -> Fraction:
    return Fraction(Walker().walk() + SETTINGS["more"] + LOW)


if __name__ == "__main__":
    print(run())
'''
FIRST_CELL = """
import math
from rltutor.teaching import expect
from rltutor.teaching.build import Build, Step

def _test_walker(answer):
    walker = answer()
    walker.at = 4
    expect(walker.walk(), 8)

build = Build("toy", [Step("double", lambda f: expect(f(5), 10), ["Add."]), Step("Walker", _test_walker)])
"""
CHECK = "\ndouble = build.check(double)"
WALKER = """class Walker:
    def walk(self):
        raise NotImplementedError
Walker = build.check(Walker)"""


@pytest.fixture
def nb(notebook, tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(EXAMPLE)
    monkeypatch.setattr(kit, "EXAMPLES", tmp_path)
    notebook(FIRST_CELL, 'START = build.given("START")')
    return notebook


def script(nb):
    """What the written script holds, and what it prints where rltutor cannot be imported."""
    nb('build.write("mine.py")')
    code = "import runpy, sys; sys.modules['rltutor'] = None; runpy.run_path('mine.py', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return (nb.folder / "mine.py").read_text(), done.stdout.strip()


def test_a_given_part_is_shown_with_its_comments_and_run(nb):
    assert nb() == "# Marks.\nSTART = 3  # Where it starts.\n" and nb["START"] == 3
    with pytest.raises(InputError, match="is a step"):
        nb["build"].given("double")
    with pytest.raises(InputError, match="'STOP'"):
        nb["build"].given("STOP")


def test_the_stand_in_calls_the_readers_earlier_step_and_pickles_by_value(nb):
    assert nb("def double(x):\n    return x + x + 100 * (x == 3)" + CHECK).startswith("Correct.")
    assert nb(WALKER) == "Not started. `walk` is still to write. The build goes on with the reference."
    assert nb("Walker = build.check(Walker)").startswith("This is the reference.")
    both = cloudpickle.dumps([nb["Walker"], nb["build"].example.Walker])
    code = "import pickle, sys; print([kind().walk() for kind in pickle.load(sys.stdin.buffer)])"
    # Ray's pickler is cloudpickle, and naming it so spares the child an import of Ray.
    alias = "import sys, cloudpickle as c; sys.modules.update({'ray': c, 'ray.cloudpickle': c, "
    alias += "'ray.cloudpickle.cloudpickle': c.cloudpickle}); "
    done = subprocess.run([sys.executable, "-c", alias + code], input=both, capture_output=True)
    assert done.stdout.strip() == b"[106, 6]", done.stderr


def test_a_solution_that_would_not_pass_in_this_notebook_fails_the_tests_only(nb, monkeypatch):
    with pytest.raises(SolutionFails, match="name 'double' is not defined"):
        nb(WALKER)
    monkeypatch.delenv("RLTUTOR_STRICT")
    assert nb(WALKER).startswith(NOT_STARTED)


def test_an_error_gives_its_line_in_the_cell(nb):
    said = nb("# Mine.\ndef double(x):\n    y = x\n    return y.twice()" + CHECK)
    assert "Line 4 of the cell with `double`, `return y.twice()`, raised AttributeError" in said
    with pytest.raises(InputError, match="no step 'twice'"):
        nb("def twice(x): ...\nbuild.check(twice)")


def test_altered_solutions(nb):
    build = nb["build"]
    assert build.verdict("Walker", build.altered("Walker", {})) is None
    assert "gives `15`" in build.verdict("double", build.altered("double", {"2 *": "3 *"}))
    with pytest.raises(InputError, match="does not contain '4'"):
        build.altered("double", {"4": "5"})


def test_with_no_step_done_the_script_is_the_example(nb):
    nb("def double(x):\n    return x" + CHECK)
    text, printed = script(nb)
    assert EXAMPLE.replace("examples/toy", "mine") in text and printed == "6"
    assert nb() == "Wrote mine.py. Still the reference's: `double`, `Walker`. It runs without rltutor."


def test_the_script_takes_what_the_answers_use_as_it_stands(nb):
    nb(
        "import functools, json, rltutor; from operator import add, sub\n"
        "UNUSED = 1\nTABLE = {}\nZERO = math.sin(0)",
        "for key in (3, 4, 5):\n    TABLE[key] = key",
        "def look(x):\n    return 'stale'",
        "%%time\nclass Base:\n    extra = ZERO",
        "@functools.cache\ndef look(x):\n    return TABLE[x] + Base.extra  # Mine.",
        "def double(x):\n    return add(look(x), x)" + CHECK,
        "class Walker(Base):\n    at = START\n    def walk(self):\n        return double(self.at)",
        "START = 5",
    )
    with pytest.raises(ZeroDivisionError):
        nb("1 / 0\ndef look(x):\n    return 'never ran'")
    text, printed = script(nb)
    assert printed == "10"
    assert "from operator import add\n" in text and "# Mine." in text and "math.sin(0)" in text
    assert [word for word in ("json", "UNUSED", "stale", "never ran", "2 * x") if word in text] == []
    assert "Your steps: `double`, `Walker`. Your versions of given parts: `START`." in nb()


def test_a_step_spoilt_after_its_check_is_left_out(nb):
    nb("TWO = 2\ndef double(x):\n    return TWO * x" + CHECK, "TWO = 3")
    text, printed = script(nb)
    assert "TWO" not in text and printed == "6" and "Your `double` does not pass" in nb()


def test_given_constants_are_written_as_the_reader_left_them(nb):
    nb('LOW, SETTINGS = build.given("LOW", "SETTINGS")', "SETTINGS['more'] = 10\nLOW += 100\nSTART = 3")
    assert script(nb)[1] == "116" and "given parts: `LOW`, `SETTINGS`. " in nb()


def test_a_helper_comes_after_the_step_that_it_extends(nb):
    nb(
        "def double(x):\n    return x + x",
        "class Walker:\n    at = 1\n    def walk(self):\n        return Fast.go(self)",
        "class Fast(Walker):\n    def go(self):\n        return double(self.at)",
    )
    assert script(nb)[1] == "2"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("def double(x):\n    return build.example.double(x)", "without rltutor"),
        ("def double(x):\n    import rltutor\n    return x + x", "without rltutor"),
        ("def run(x):\n    return x + x\ndef double(x):\n    return run(x)", "another `run`"),
        ("from operator import *\ndef double(x):\n    return add(x, x)", "uses `add`"),
    ],
)
def test_a_script_that_could_not_run_is_refused(nb, cell, message):
    nb(cell + CHECK)
    with pytest.raises(InputError, match=message):
        nb('build.write("mine.py")')
    assert not (nb.folder / "mine.py").exists()


def test_only_an_untouched_script_is_written_over(nb):
    mine, write = nb.folder / "mine.py", f"build.write({str(nb.folder / 'mine.py')!r})"
    said = nb(write, "def double(x):\n    return x + x" + CHECK, write)
    assert "x + x" in mine.read_text() and said.startswith("Wrote mine.py.")
    for work in (mine.read_text().replace("x + x", "x * 2"), mine.read_text() + "# Note.\n", "", "\udcff"):
        mine.write_text(work, errors="surrogateescape")
        said = nb(write)
        assert mine.read_text(errors="surrogateescape") == work
        assert said.startswith("Wrote mine_2.py. `mine.py` has other work") and str(nb.folder) not in said
