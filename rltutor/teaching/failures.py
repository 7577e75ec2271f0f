"""Read an exception that came out of a reader's answer, through whatever RLlib wrapped round it."""

import inspect
import linecache
import re
import traceback
from typing import Any, NamedTuple

from rltutor.teaching.source import REFERENCE, notebook


class _Frame(NamedTuple):
    file: str
    line: int
    function: str
    readers: bool


def causes(error: BaseException | None) -> list[BaseException]:
    """`error` and those that led to it, the earliest first."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.insert(0, error)
        error = error.__cause__ or error.__context__
    return chain


def unwritten(error: BaseException, answer: Any) -> str | None:
    """The name of the reader's function that raised NotImplementedError, if one did."""
    for cause in causes(error):
        frames = _frames(cause, answer)
        if frames and frames[-1].readers and _headline(cause).startswith("NotImplementedError"):
            return frames[-1].function
    return None


def explain(error: BaseException, answer: Any) -> str:
    """What was raised, and on which of the reader's lines."""
    for cause in causes(error):
        if own := [frame for frame in _frames(cause, answer) if frame.readers]:
            file, line, function, _ = own[-1]
            text = linecache.getline(file, line).strip()
            where = f"Line {line}" + (f" of the cell with `{function}`" if function.isidentifier() else "")
            return f"{where}{f', `{text}`,' if text else ''} raised {_headline(cause)}"
    kind = "class" if inspect.isclass(answer) else "function"
    if isinstance(error, NotImplementedError) and not str(error):
        return f"Your {kind} needs a `{_frames(error, answer)[-1].function}` of its own."
    return f"Calling your {kind}, or using what it gave, raised {_headline(error)}"


def type_name(value: Any) -> str:
    """The name of `value`'s class, or of its nearest public base."""
    return next(base.__name__ for base in type(value).__mro__ if not base.__name__.startswith("_"))


def _frames(error: BaseException, answer: Any) -> list[_Frame]:
    homes = {"__main__", getattr(answer, "__module__", None)}
    frames = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        readers = frame.f_globals.get("__name__") in homes and not file.startswith(f"<{REFERENCE} ")
        frames.append(_Frame(file, line, frame.f_code.co_name, readers))
    # Ray brings another process's traceback as text.
    parts = vars(answer).values() if inspect.isclass(answer) else [answer]
    files = {inspect.unwrap(part).__code__.co_filename for part in parts if inspect.isfunction(part)}
    remote = re.findall(r'File "(.+)", line (\d+), in (\S+)', str(error))
    return frames + [_Frame(file, int(line), function, file in files) for file, line, function in remote]


def _headline(error: BaseException) -> str:
    """The error's type and message, without the names of a check's own props."""
    text = f"{type_name(error)}: {error}".strip().removesuffix(":")
    if remote := re.search(r'.*File "[^\n]+", line \d+[^\n]*\n(?: [^\n]*\n)*(.+)', text, re.DOTALL):
        text = remote[1]
    text = re.sub(r"[\w.]+\.<locals>\.", "", text).replace("shape []", "no axes")

    def public(match: re.Match[str]) -> str:
        return match[0] if match[1] in notebook() else "" if match[2] else "stand-in"

    return re.sub(r"(?:\b\w+\.)*\b(_[A-Z][a-z]\w*|SimpleNamespace)\b(\.(?=\w))?", public, text)
