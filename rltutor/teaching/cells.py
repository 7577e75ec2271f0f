"""What a notebook has run so far. IPython's history will not do: it may be off, and keeps what failed."""

import ast
import traceback
from typing import Any

from IPython import get_ipython

from rltutor.teaching.source import Statement, statements


class Cells:
    """Listens to the running IPython shell, if there is one."""

    def __init__(self) -> None:
        self._shell = get_ipython()
        self._done: list[Statement] = []
        self._running: list[Statement] = []
        if self._shell is not None:
            for cell in self._shell.history_manager.input_hist_raw[:-1]:
                self._done += self._parse(cell)
            self._shell.events.register("pre_run_cell", self._before)
            self._shell.events.register("post_run_cell", self._after)

    @property
    def statements(self) -> list[Statement]:
        """Every top-level statement that ran, in order, and then those of the running cell."""
        return self._done + self._running

    def _before(self, info: Any) -> None:
        self._running = self._parse(info.raw_cell)

    def _after(self, result: Any) -> None:
        self._running = []
        if result is None or result.error_before_exec:
            return
        ran = self._parse(result.info.raw_cell)
        if result.error_in_exec:
            frames = traceback.walk_tb(result.error_in_exec.__traceback__)
            stop = next((line for frame, line in frames if frame.f_code.co_name == "<module>"), 0)
            ran = [statement for statement in ran if statement.lines.stop < stop]
        self._done += ran

    def _parse(self, cell: str) -> list[Statement]:
        if cell.split(maxsplit=1)[:1] == ["%%time"]:  # It runs the rest as an ordinary cell.
            cell = cell.lstrip().partition("\n")[2]
        try:
            source = self._shell.transform_cell(cell)
            compile(source, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)  # Some errors get past the parser.
            return statements(source)
        except (SyntaxError, ValueError):
            return []
