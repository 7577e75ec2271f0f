import base64
import io

import pandas as pd
import pytest
from PIL import Image

from rltutor import InputError
from rltutor.teaching import Exercise, animate, claim, data_path, expect, plot_seeds, show
from rltutor.teaching.claims import ClaimMissed


@pytest.fixture
def shown(monkeypatch):
    outputs = []
    for home in ("display", "exercise"):
        monkeypatch.setattr(f"rltutor.teaching.{home}.display", lambda data, **options: outputs.append(data))
    return outputs


def double(x):
    return 2 * x


DOUBLE = Exercise(
    double, lambda f: expect(f(3), 6, mistakes={"You squared it.": 9}, case="For 3"), ["Add <x>."]
)


def stub(x):
    raise NotImplementedError


def test_a_right_answer_is_what_the_lesson_runs(shown):
    def answer(x):
        return x + x

    assert DOUBLE.check(answer) is answer
    assert shown[0]["text/plain"].startswith("Correct.")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (stub, "Not started."),
        (lambda x: x**2, "You squared it."),
        (lambda x: x, "For 3, your function gives `3`, but the answer is `6`."),
        (lambda x: [6, 6], "shape [2]"),
        (lambda x: None, "`return` missing"),
        (lambda x: x / 0, "raised ZeroDivisionError"),
        (double, "This is the reference."),
    ],
)
def test_any_other_answer_is_explained_and_the_reference_stands_in(shown, answer, message):
    assert DOUBLE.check(answer) is double
    assert message in shown[0]["text/plain"]


def test_text_stays_text_in_html(shown):
    DOUBLE.help()
    DOUBLE.check(lambda x: int("<script>"))
    claim(True, "<script>")
    assert "Add &lt;x&gt;." in shown[0]["text/html"] and "double" in shown[0]["text/html"]
    assert all("&lt;script&gt;" in output["text/html"] for output in shown[1:])


def test_a_miss_is_a_note_for_a_reader_and_a_failure_for_a_test(shown, monkeypatch):
    with pytest.raises(ClaimMissed, match="It flies"):
        claim(False, "It flies.")
    monkeypatch.delenv("RLTUTOR_STRICT")
    claim(False, "It flies.")
    assert shown[-1]["text/plain"].startswith("Not on this run: It flies.")


@pytest.mark.parametrize("holds", ["It flies.", 0.3, [True, False], None])
def test_a_claim_that_could_not_fail_is_refused(holds):
    with pytest.raises(InputError):
        claim(holds, "It flies.")


def test_seeds_are_counted_by_their_last_value(shown):
    study = pd.DataFrame(
        {"arm": "a", "seed": [0, 0, 1, 1], "steps": [1, 2, 1, 2], "greedy_return": [0, 9, 9, 0]}
    )
    figure = plot_seeds(study, mark=5)
    assert figure.axes[0].get_title("left") == "a\n1 of 2 solved"
    show(figure, alt="Two seeds.")
    assert shown[0]["text/plain"] == "Two seeds."
    with pytest.raises(InputError, match=r"\['b'\]"):
        plot_seeds(study, arms=["b"])


def test_an_animation_has_its_frames(shown):
    animate(lambda axes, t: axes.plot([0, 1, 2], [0, t, 3]), range(3), alt="A line.")
    assert Image.open(io.BytesIO(base64.b64decode(shown[0]["image/gif"]))).n_frames == 3


def test_missing_data_is_named():
    with pytest.raises(InputError, match="no nothing.csv"):
        data_path("nothing.csv")
