"""Builds: the reader writes a file of examples/ step by step, and takes their own version away."""

import ast
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from IPython.display import display
from ray import cloudpickle

from rltutor.drawing import GREEN, GREY
from rltutor.errors import InputError, check_choice
from rltutor.files import COURSE_ROOT, PathLike
from rltutor.teaching.cells import Cells
from rltutor.teaching.display import code_html, note
from rltutor.teaching.exercise import Exercise
from rltutor.teaching.script import Script, free_name, is_literal, save
from rltutor.teaching.source import Statement, notebook, paste, statements

# The package's own, which its checks were written for. A reader is free to change the copies in their folder.
EXAMPLES = COURSE_ROOT / "examples"


@dataclass(frozen=True)
class Step:
    """One top-level function or class of the example, for the reader to write.

    Attributes:
        name: Its name in the example.
        test: Calls an answer, and raises `Mistake` if it is wrong.
        hints: From gentlest to plainest.
    """

    name: str
    test: Callable[[Any], None]
    hints: Sequence[str] = ()


class Build:
    """The steps that lead to `examples/<name>.py`, whose definitions are their solutions."""

    def __init__(self, name: str, steps: Sequence[Step]) -> None:
        self.name, self.steps = name, tuple(steps)
        self.path = EXAMPLES / f"{name}.py"
        self._cells = Cells()
        self._pasted: dict[str, Any] = {}  # What the kit last put into the notebook under each name.

    @cached_property
    def example(self) -> Any:
        """The example as a module. No other process can import it, so it pickles by value."""
        module = ModuleType(f"example_{self.name}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        exec(compile(self._source, self.path, "exec"), vars(module))
        cloudpickle.register_pickle_by_value(module)
        return module

    def solution(self, name: str) -> str:
        """The source of a top-level part of the example."""
        return self._part(name).text + "\n"

    def verdict(self, name: str, answer: Any) -> str | None:
        """What is wrong with `answer` to the step `name`, or None if nothing is."""
        return self._exercise(name).verdict(answer)

    def altered(self, name: str, replacements: Mapping[str, str]) -> Any:
        """The solution with these replacements in its text, each of which must match. For tests."""
        source = self.solution(name)
        for old, new in replacements.items():
            if old not in source:
                raise InputError(f"The solution for `{name}` does not contain {old!r}.")
            source = source.replace(old, new)
        namespace = vars(self.example) | {"__name__": "__main__"}
        paste(source, namespace, "altered")
        return namespace[name]

    def given(self, *names: str) -> Any:
        """Show these top-level parts of the example, and run them in the notebook.

        Returns them as a tuple, or the part itself if there is one name.
        """
        if steps := [step.name for step in self.steps if step.name in names]:
            raise InputError(f"`{steps[0]}` is a step, for the reader to write. `help` shows its solution.")
        source, last = "", None
        for part in sorted(set(map(self._part, names)), key=lambda part: part.lines.start):
            if last is not None:
                source += "\n" * min(part.lines.start - last.lines.stop, 1 + part.is_definition)
            source, last = f"{source}{part.text}\n", part
        display({"text/html": code_html(source), "text/plain": source}, raw=True)
        values = self._paste(source, names)
        return values[0] if len(names) == 1 else values

    def check(self, answer: Any) -> Any:
        """Say whether `answer` is right for the step of its name, and return it if so.

        Otherwise returns the solution, run in the notebook so that it calls the reader's earlier steps.
        """
        return self._exercise(getattr(answer, "__name__", repr(answer))).check(answer)

    def help(self, name: str) -> None:
        """Display a step's hints and solution, each folded away."""
        self._exercise(name).help()

    def write(self, path: PathLike) -> None:
        """Write the example with the reader's passing steps in it, as a script that needs no rltutor.

        Helpers, constants and imports that those steps use come along, and so do given parts that the
        reader has redefined. A file that was edited, or came from elsewhere, is kept: the script then
        gets a numbered name.
        """
        wanted = Path(path).expanduser()
        if wanted.suffix != ".py":
            raise InputError(f"A script's name ends in .py, but got {wanted.name!r}.")
        values, steps = notebook(), [step.name for step in self.steps]
        unchanged = set(filter(self._is_unchanged, vars(self.example)))
        tried = [name for name in steps if name not in unchanged]
        own = [name for name in tried if self.verdict(name, values[name]) is None]
        others = [name for name in steps if name not in own]
        redefined = [name for name in self._pasted if name not in unchanged and name not in steps]
        ran = [statement for statement in self._cells.statements if not self._is_call_of_kit(statement)]
        script = Script(self._source, ran, values, {*unchanged, *others}, {*steps, *self._pasted})
        for name in (*own, *redefined):
            script.take(name)

        lists = {
            "Your steps": own,
            "Your versions of given parts": redefined,
            "Still the reference's": others,
        }
        whose = " ".join(f"{title}: `{'`, `'.join(names)}`." for title, names in lists.items() if names)
        header = textwrap.fill(whose, 110, initial_indent="# ", subsequent_indent="# ")
        written = free_name(wanted)
        command = f"python {written.name}" if written.stem.isidentifier() else "python THIS_FILE.py"
        save(f"{header}\n{script.text()}".replace(f"python examples/{self.name}.py", command), written)
        shown = written.name if written.is_absolute() else written.as_posix()
        kept = "" if written == wanted else f"`{wanted.name}` has other work in it, and stays as it is. "
        failing = "".join(f" Your `{name}` does not pass its check." for name in tried if name not in own)
        note(f"Wrote {shown}.", f"{kept}{whose}{failing} It runs without rltutor.", GREY if others else GREEN)

    @cached_property
    def _source(self) -> str:
        if not self.path.is_file():
            raise InputError(f"The course has no examples/{self.name}.py. Restore it from the repository.")
        return self.path.read_text(encoding="utf-8")

    @cached_property
    def _parts(self) -> dict[str, Statement]:
        return {name: part for part in statements(self._source) if not part.is_import for name in part.binds}

    def _part(self, name: str) -> Statement:
        check_choice("name", name, self._parts)
        return self._parts[name]

    def _exercise(self, name: str) -> Exercise:
        steps = {step.name: step for step in self.steps}
        if name not in steps:
            raise InputError(f"There is no step {name!r}. Keep the stub's name: {', '.join(steps)}.")
        self._part(name)
        reference = self._pasted.get(name, getattr(self.example, name))
        return _StepExercise(reference, steps[name].test, steps[name].hints, build=self)

    def _paste(self, source: str, names: Sequence[str]) -> tuple[Any, ...]:
        paste(source, notebook())
        self._pasted |= {name: notebook()[name] for part in statements(source) for name in part.binds}
        return tuple(self._pasted[name] for name in names)

    def _is_unchanged(self, name: str) -> bool:
        original = getattr(self.example, name)
        value = notebook().get(name, original)
        if is_literal(original):  # A dict may have been changed in place.
            return is_literal(value) and value == original
        return value is original or value is self._pasted.get(name, original)

    def _is_call_of_kit(self, statement: Statement) -> bool:
        match statement.node:
            case ast.Assign(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
                return notebook().get(name) is self
        return False


@dataclass(frozen=True)
class _StepExercise(Exercise):
    """An exercise whose solution leans on the notebook's earlier steps, and so stands in by being pasted."""

    build: Build = field(kw_only=True)

    _part_of = "build"

    @property
    def solution(self) -> str:
        return self.build.solution(self.reference.__name__)

    def _stand_in(self) -> Callable[..., Any]:
        return self.build._paste(self.solution, [self.reference.__name__])[0]
