"""Put a reader's definitions into an example, with whatever they need from the notebook."""

import ast
import builtins
import hashlib
import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rltutor.errors import InputError
from rltutor.files import atomic_file
from rltutor.teaching.source import Statement, statements

_SEAL = "# The notebook writes this file again only while it matches this digest: "
_CHANGING_METHODS = {"add", "append", "extend", "insert", "pop", "remove", "setdefault", "sort", "update"}


class Script:
    """An example's source, in which the notebook's version of a name can take the example's place.

    Args:
        source: The example.
        ran: The notebook's statements in the order they ran, without the calls of the kit.
        values: The notebook's namespace.
        unchanged: The names that mean in the notebook what they mean in the example.
        shared: The example's names that the notebook is meant to have: its steps and given parts.
    """

    def __init__(
        self,
        source: str,
        ran: Sequence[Statement],
        values: Mapping[str, Any],
        unchanged: Collection[str],
        shared: Collection[str],
    ) -> None:
        self._lines, self._example = source.split("\n"), statements(source)
        self._homes = {name: statement for statement in self._example for name in statement.binds}
        self._ran, self._values, self._shared = ran, values, shared
        self._seen = set(unchanged)
        self._imports: list[str] = []
        self._order = list(self._example)

    def take(self, name: str) -> None:
        """Use the notebook's `name` in place of the example's."""
        self._take(name, self._homes[name])

    def text(self) -> str:
        """The script. What comes from the example keeps its comments and spacing."""
        imports = [statement for statement in self._example if statement.is_import]
        present = {s.importing([name]) for s in imports for name in s.binds}
        neighbours = set(itertools.pairwise(self._example))
        parts: list[str] = []
        last: Statement | None = None
        for statement in self._sorted():
            if last is not None and (last, statement) in neighbours:
                parts += self._lines[last.lines.stop : statement.lines.start]
            elif last is not None:
                parts += [""] * (1 + (last.is_definition or statement.is_definition))
            parts.append(statement.text)
            if statement in imports[-1:]:
                parts += sorted(set(self._imports) - present)
            last = statement
        return "\n".join(parts) + "\n"

    def _take(self, name: str, before: Statement) -> None:
        if name in self._seen or name not in self._values:
            return
        self._seen.add(name)
        home, origin = self._homes.get(name), self._origin(name)
        if home and [ast.dump(statement.node) for statement in origin] == [ast.dump(home.node)]:
            origin = [home]
        elif home and name not in self._shared and (home.is_definition or home.is_import):
            raise InputError(f"The example has another `{name}`. Rename yours, and run its cells again.")
        for statement in origin:
            source = statement.importing([name]) if statement.is_import else statement.text
            _refuse_course(source)
            if statement.is_import:
                self._imports.append(source)
                continue
            for used in statement.uses:
                self._take(used, home or before)
            if statement not in self._order:
                # A constant that shares its line with others is set again, after that line.
                after = home is not None and len(home.binds) > 1
                self._order.insert(self._order.index(home or before) + after, statement)
        if home and home not in origin and len(home.binds) == 1:
            self._order.remove(home)

    def _origin(self, name: str) -> list[Statement]:
        """The statements that make `name` what it is in the notebook."""
        chain: list[Statement] = []
        for statement in self._ran:
            if name in statement.binds and (statement.is_definition or name not in statement.uses_at_once):
                # `import a.b` and `import a.c` both bind `a`.
                chain = [s for s in chain if s.is_import and statement.is_import] + [statement]
            elif chain and not chain[0].is_import and name in (*statement.binds, *_changed(statement)):
                chain.append(statement)
        if chain and chain[0].is_import:
            return [s for s in chain if isinstance(s.node, ast.Import)] if _dotted(chain) else chain[-1:]
        plain = len(chain) == 1 and isinstance(chain[0].node, ast.Assign | ast.AnnAssign)
        plain = plain and len(chain[0].binds) == 1 and all(map(self._is_library, chain[0].uses))
        # Its value is safer than its history, which may hold a whole training run.
        if not plain and is_literal(value := self._values[name]):
            return statements(f"{name} = {value!r}")
        if not chain and not hasattr(builtins, name):  # IPython has an `open` of its own.
            raise InputError(
                f"Your code uses `{name}`, which no cell defines or imports by that name. "
                "Do so in an ordinary cell, and run this one again."
            )
        return chain

    def _is_library(self, name: str) -> bool:
        return inspect.ismodule(self._values[name]) if name in self._values else hasattr(builtins, name)

    def _sorted(self) -> list[Statement]:
        """The statements in their order, except that none comes before what it needs at once."""
        done: list[Statement] = []
        seen = set()

        def place(statement: Statement) -> None:
            if statement not in seen:
                seen.add(statement)
                if statement.binds:  # The call of `main` at the end needs nothing moved.
                    for other in self._order:
                        if set(other.binds) & (set(statement.uses_at_once) - set(statement.binds)):
                            place(other)
                done.append(statement)

        for statement in self._order:
            place(statement)
        return done


def free_name(path: Path) -> Path:
    """`path`, or a numbered name if the file there is not one that `save` wrote and nobody has changed."""
    others = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    return next(one for one in itertools.chain([path], others) if _replaceable(one))


def save(text: str, path: Path) -> None:
    """Write `text` with its digest, by which `free_name` knows the file again."""
    with atomic_file(path) as partial:
        partial.write_text(_sealed(text), encoding="utf-8")


def _sealed(text: str) -> str:
    return f"{text}\n{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n"


def _replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.exists():
        return not path.is_symlink()
    try:
        found = path.read_text(encoding="utf-8")
    except (OSError, ValueError):
        return False
    return found == _sealed(found.rpartition(f"\n{_SEAL}")[0])


def _refuse_course(source: str) -> None:
    for node in ast.walk(ast.parse(source)):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        if any(module.split(".")[0] == "rltutor" for module in modules):
            raise InputError(
                f"Your code relies on `{ast.unparse(node)}`, but the script is to run without rltutor. "
                "Write that part yourself, and run its cells again."
            )


def _changed(statement: Statement) -> Iterator[str]:
    """The names whose contents a statement changes, as in `a[0] = 1` and `a.append(1)`."""
    for node in [] if statement.is_definition else ast.walk(statement.node):
        if isinstance(node, ast.Attribute | ast.Subscript):
            method = getattr(node, "attr", "")
            in_place = method in _CHANGING_METHODS or (method.endswith("_") and not method.endswith("__"))
            if in_place or not isinstance(node.ctx, ast.Load):
                yield from (part.id for part in ast.walk(node.value) if isinstance(part, ast.Name))


def _dotted(imports: Sequence[Statement]) -> bool:
    last = imports[-1].node
    return isinstance(last, ast.Import) and not any(alias.asname for alias in last.names)


def is_literal(value: Any) -> bool:
    """Whether `repr` gives source code for `value`."""
    try:
        copy = ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return False
    return type(copy) is type(value) and copy == value
