"""The score of each track's starter and worked solution, from the capstone's own cells."""

import contextlib
import functools
import io
import sys
import types

import nbformat
import pandas as pd
from study import run_study, seeds

from rltutor.files import COURSE_ROOT
from rltutor.teaching.capstone import MARKS

SEEDS = seeds(10)


def play(track: str, seed: int, **parameters: object) -> pd.DataFrame:
    """Run the notebook's code in this process, less the cell that draws this study."""
    notebook = sys.modules["capstone_cells"] = types.ModuleType("capstone_cells")
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in nbformat.read(COURSE_ROOT / "notebooks/15_capstone.ipynb", 4).cells:
            if cell.cell_type == "code" and "load_study(" not in cell.source:
                exec(cell.source, vars(notebook))
            if "parameters" in cell.metadata.get("tags", []):
                vars(notebook).update(track=track, seed=seed, **parameters)
    return pd.DataFrame([{"starter": notebook.starter_score, "solution": notebook.solution_score}])


if __name__ == "__main__":
    run_study("capstone", {track: (functools.partial(play, track), SEEDS) for track in MARKS}, about=__doc__)
