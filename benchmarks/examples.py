"""Each file of examples/ on ten seeds, on RLlib as it comes.

Name examples to run only those: python benchmarks/examples.py maml_cartpole
"""

import runpy
import sys
from functools import partial
from typing import Any

import pandas as pd
from study import run_study

import rltutor
from rltutor.files import COURSE_ROOT

# example: {arm: the options of its `run`}
ARMS: dict[str, dict[str, dict[str, Any]]] = {
    "maml_cartpole": {"MAML": {}},
    "rnnsac_mountaincar": {"velocity hidden": {"velocity": False}, "velocity visible": {"velocity": True}},
    "marwil_lstm": {"MARWIL": {}},
    "masked_marl": {"no memory": {"lstm": False}, "LSTM": {"lstm": True}},
    "r2d2_team": {"R2D2": {}},
}


def one_run(name: str, options: dict[str, Any], seed: int) -> pd.DataFrame:
    example = runpy.run_path(str(COURSE_ROOT / "examples" / f"{name}.py"))
    return pd.DataFrame([example["run"](seed, **options)])


if __name__ == "__main__":
    rltutor.start(repairs=False)
    for name in [word for word in sys.argv[1:] if word in ARMS] or ARMS:
        arms = {arm: (partial(one_run, name, options), range(10)) for arm, options in ARMS[name].items()}
        run_study(f"example_{name}", arms, about=f"What examples/{name}.py scores from its checkpoint.")
