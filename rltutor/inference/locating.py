"""From a path, or from what Tune returns, to the one export or checkpoint that it means."""

import re
from pathlib import Path
from typing import Any

from ray.tune import Checkpoint, Result, ResultGrid

from rltutor.errors import InputError
from rltutor.files import absolute
from rltutor.runtime.checkpoint_files import EXPORT_NAME, finish_save

_NUMBERED = re.compile(r"checkpoint_(\d+)")
_KEEP_ONE = "Give Tune's RunConfig a CheckpointConfig(checkpoint_frequency=1), or checkpoint_at_end=True."


def locate(source: Any) -> Path:
    """The file or checkpoint folder that `source` stands for. A Tune trial stands for its last checkpoint."""
    path = absolute(_path_of(source))
    finish_save(path.parent if path.name == EXPORT_NAME else path)
    if not path.exists():
        raise InputError(f"There is no {path}. Give a checkpoint's folder, or a file from agent.export.")
    if (path / "rllib_checkpoint.json").exists() or (path / EXPORT_NAME).exists():
        return path
    whole = next((folder for folder in path.parents if (folder / "rllib_checkpoint.json").exists()), None)
    part = path.suffix in (".pkl", ".json") or (path / "class_and_ctor_args.pkl").exists()
    if whole and part:
        raise InputError(f"{path.name} is one part of a checkpoint. Give its folder, {whole}.")
    if path.is_file():
        return path
    if last := _last_checkpoint(path):
        return last
    trials = sorted(params.parent for params in path.glob("*/params.json"))
    saved = [last for trial in trials if (last := _last_checkpoint(trial))]
    if len(trials) > 1 and saved:
        raise InputError(
            f"{path} is a Tune experiment with {len(trials)} trials, and which is best is yours to say. Give "
            f"one trial's folder, such as {saved[0].parent.name}, or results.get_best_result(metric, mode)."
        )
    if not saved and (trials or (path / "params.json").exists()):
        raise InputError(f"Tune saved no checkpoint in {path}. {_KEEP_ONE}")
    return saved[0] if saved else path


def _path_of(source: Any) -> Any:
    if isinstance(source, ResultGrid):
        raise InputError("These are all of Tune's trials. Choose one: results.get_best_result(metric, mode).")
    if isinstance(source, Result):
        if source.checkpoint is None:
            raise InputError(f"This trial saved no checkpoint. {_KEEP_ONE}")
        source = source.checkpoint
    if isinstance(source, Checkpoint) and source.filesystem.type_name == "local":
        return source.path
    if isinstance(source, Checkpoint) or isinstance(source, str) and "://" in source:
        raise InputError(
            "That checkpoint is in remote storage. Download it first: "
            "load_agent(ray.tune.Checkpoint(uri).to_directory())."
        )
    return source


def _last_checkpoint(trial: Path) -> Path | None:
    numbered = {
        int(match[1]): folder
        for folder in trial.glob("checkpoint_*/")
        if (match := _NUMBERED.fullmatch(folder.name))
    }
    if not numbered:
        return None
    finish_save(last := numbered[max(numbered)])
    return last
