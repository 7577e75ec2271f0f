"""Source code as top-level statements, each with the names that it defines and needs."""

import __future__

import ast
import dis
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from rltutor.teaching.display import source_of

REFERENCE = "reference"  # Labels the code that the kit pastes, so that an error in it is not the reader's.
_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}


@dataclass(frozen=True, eq=False)
class Statement:
    """One top-level statement. `text` has its comments, and `lines` is where that stands, from 0."""

    node: ast.stmt
    text: str
    lines: range = range(0)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, ast.FunctionDef | ast.ClassDef)

    @cached_property
    def binds(self) -> list[str]:
        return _names(self._code, {"STORE_NAME"})

    @cached_property
    def uses(self) -> list[str]:
        """The global names that it reads, at once or when a function in it is called."""
        return list(dict.fromkeys(_reads(self._code, in_functions=True)))

    @cached_property
    def uses_at_once(self) -> list[str]:
        """Those that must exist before it runs: bases, decorators, defaults and annotations."""
        return list(dict.fromkeys(_reads(self._code, in_functions=False)))

    @cached_property
    def _code(self) -> CodeType:
        return compile(ast.Module([self.node], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    def importing(self, names: Iterable[str]) -> str:
        """This import, cut down to `names`."""
        node: Any = self.node
        kept = [alias for alias in node.names if (alias.asname or alias.name.split(".")[0]) in names]
        return ast.unparse(type(node)(**vars(node) | {"names": kept}))


def statements(source: str) -> list[Statement]:
    """The top-level statements of `source`, in order."""
    lines, found, free = source.split("\n"), [], 0
    body = ast.parse(source).body
    for node in body:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        end = node.end_lineno or node.lineno
        while first > free and lines[first - 1].startswith("#"):
            first -= 1
        shares_a_line = node.col_offset or any(other.col_offset and other.lineno == end for other in body)
        text = ast.unparse(node) if shares_a_line else "\n".join(lines[first:end])
        found.append(Statement(node, text, range(first, end)))
        free = end
    return found


def standalone(thing: Any) -> str:
    """The source of a function or class, under the imports and constants that it takes from its module."""
    module = statements(inspect.getsource(sys.modules[thing.__module__]))
    (own,) = statements(source_of(thing))
    needed = list(own.uses)
    constants: list[str] = []
    for statement in reversed(module):  # A constant needs only what stands above it.
        if not (statement.is_import or statement.is_definition) and set(statement.binds) & set(needed):
            constants.insert(0, statement.text)
            needed += statement.uses
    imports = [s.importing(needed) for s in module if s.is_import and set(s.binds) & set(needed)]
    helpers = {s.binds[0] for s in module if s.is_definition} & set(needed) - set(own.binds)
    if helpers:
        imports.append(f"from {thing.__module__} import {', '.join(sorted(helpers))}")
    head = "\n\n".join("\n".join(part) for part in (imports, constants) if part)
    return f"{head}\n\n\n{own.text}\n".lstrip()


def notebook() -> dict[str, Any]:
    """The namespace of the running notebook."""
    return vars(sys.modules["__main__"])


def paste(source: str, namespace: dict[str, Any], label: str = REFERENCE) -> None:
    """Run `source` as a cell would be run, with its lines on hand for tracebacks."""
    name = f"<{label} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    postponed = namespace.get("annotations") is __future__.annotations
    exec(compile(source, name, "exec", __future__.annotations.compiler_flag * postponed), namespace)


def _names(code: CodeType, operations: set[str]) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname in operations]


def _reads(code: CodeType, *, in_functions: bool, top: bool = True) -> Iterator[str]:
    attributes = [] if top else _names(code, {"STORE_NAME"})  # What a class's body defines for itself.
    yield from (name for name in _names(code, _READS) if name not in attributes and name[:2] != "__")
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and (in_functions or not inner.co_flags & inspect.CO_OPTIMIZED):
            yield from _reads(inner, in_functions=in_functions, top=False)
