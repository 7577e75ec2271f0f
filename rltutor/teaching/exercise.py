"""Exercises: check a reader's function or class by what it does, and carry on whatever the outcome."""

import inspect
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from IPython.display import display

from rltutor.drawing import GREEN, GREY, ORANGE
from rltutor.errors import STRICT_VARIABLE
from rltutor.runtime.randomness import same_random_numbers
from rltutor.teaching.display import code_html, note, text_html
from rltutor.teaching.failures import causes, explain, type_name, unwritten
from rltutor.teaching.source import notebook, paste, standalone

NOT_STARTED = "Not started."


class Mistake(Exception):
    """Raised by a check, with the likely cause in words that the reader can act on."""


class SolutionFails(AssertionError):
    """The solution shown would not pass if the reader pasted it over the stub."""


@dataclass(frozen=True)
class Exercise:
    """A function or class for the reader to write.

    Attributes:
        reference: The package's own. It is the solution shown, and the stand-in.
        test: Calls an answer, and raises `Mistake` if it is wrong.
        hints: From gentlest to plainest.
    """

    reference: Callable[..., Any]
    test: Callable[[Any], None]
    hints: Sequence[str] = ()

    _part_of: ClassVar[str] = "lesson"

    @property
    def solution(self) -> str:
        """The source to paste over the stub."""
        return standalone(self.reference)

    def verdict(self, answer: Callable[..., Any]) -> str | None:
        """What is wrong with `answer`, or None if nothing is."""
        return _problem(self._failure(answer), answer)

    def check(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        """Say whether `answer` is right. Returns it if so, and otherwise the reference.

        Under the tests and `rltutor run`, it also raises unless the solution would pass in this notebook.
        """
        if answer is self.reference:
            note("This is the reference.", f"Run the cell that defines your own {_kind(answer)}.", GREY)
            return answer
        failure, goes_on = self._failure(answer), f"{self._part_of} goes on with the reference."
        if failure is None:
            note("Correct.", f"The rest of the {self._part_of} runs your {_kind(answer)}.", GREEN)
            return answer
        if stub := unwritten(failure, answer):
            which = "" if stub == getattr(answer, "__name__", stub) else f"`{stub}` is still to write. "
            note(NOT_STARTED, f"{which}The {goes_on}", GREY)
        else:
            note("Not yet.", f"{_problem(failure, answer)} For now the {goes_on}", ORANGE)
        if os.environ.get(STRICT_VARIABLE) == "1":
            self._try_solution()
        return self._stand_in()

    def help(self) -> None:
        """Display the hints and the solution, each folded away."""
        parts = {f"Hint {number}": f"<p>{text_html(hint)}</p>" for number, hint in enumerate(self.hints, 1)}
        parts["Solution"] = code_html(self.solution)
        folded = "".join(
            f'<details><summary style="cursor: pointer; display: list-item">{title}</summary>{body}</details>'
            for title, body in parts.items()
        )
        display({"text/html": folded, "text/plain": "Hints and a solution fold out here."}, raw=True)

    def _stand_in(self) -> Callable[..., Any]:
        return self.reference

    def _failure(self, answer: Callable[..., Any]) -> Exception | None:
        try:
            with _own_random_numbers():
                self.test(answer)
        except Exception as error:
            return error
        return None

    def _try_solution(self) -> None:
        name, namespace = self.reference.__name__, dict(notebook())
        try:
            paste(self.solution, namespace, "solution")
        except Exception as error:
            raise SolutionFails(f"The solution for `{name}` cannot be pasted here: {error!r}") from error
        if problem := self.verdict(namespace[name]):
            raise SolutionFails(f"The solution for `{name}` fails when pasted here. {problem}")


def _kind(answer: Any) -> str:
    return "class" if inspect.isclass(answer) else "function"


def _problem(failure: Exception | None, answer: Any) -> str | None:
    if failure is None:
        return None
    if unwritten(failure, answer):
        return NOT_STARTED
    mistakes = [str(cause) for cause in causes(failure) if isinstance(cause, Mistake)]
    text = (mistakes[-1] if mistakes else explain(failure, answer)).strip()
    return text if text.endswith((".", "?", "!")) else f"{text}."


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Every check draws the same numbers, and none changes those that the notebook draws next."""
    with same_random_numbers():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        yield


def expect(
    got: Any, want: Any, *, mistakes: Mapping[str, Any] | None = None, case: str = "", atol: float = 1e-4
) -> None:
    """Raise `Mistake` unless the numbers `got` are those wanted.

    Args:
        got, want: Numbers, arrays or tensors.
        mistakes: For each likely mistake, its message and the numbers it would give.
        case: The input in words, such as "For rewards [1, 2]", for an answer that is wrong in another way.
        atol: The tolerance, beside a relative one of 1e-4.
    """
    if got is None or got is Ellipsis:
        raise Mistake("Your function returns nothing. Is a `return` missing?")
    want = _numbers(want)
    try:
        got = _numbers(got)
    except (RuntimeError, TypeError, ValueError):
        raise Mistake(f"Your result should {_shape(want)}, but is of type `{type_name(got)}`.") from None

    def matches(other: np.ndarray) -> bool:
        return got.shape == other.shape and np.allclose(got, other, rtol=1e-4, atol=atol, equal_nan=True)

    if matches(want):
        return
    for message, wrong in (mistakes or {}).items():
        if matches(_numbers(wrong)):
            raise Mistake(message)
    if got.shape != want.shape:
        found = f"has shape {list(got.shape)}" if got.ndim else "is a single number"
        raise Mistake(f"Your result {found}, but should {_shape(want)}.")
    yours, right = (
        np.array2string(x, threshold=16, separator=", ", formatter={"all": "{:.5g}".format})
        for x in (got, want)
    )
    raise Mistake(
        f"{case + ', your' if case else 'Your'} function gives `{yours}`, but the answer is `{right}`."
    )


def _numbers(value: Any) -> np.ndarray:
    return np.asarray(value.detach() if isinstance(value, torch.Tensor) else value).astype(float)


def _shape(want: np.ndarray) -> str:
    return f"have shape {list(want.shape)}" if want.ndim else "be a single number"
