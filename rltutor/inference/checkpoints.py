"""Read RLlib's checkpoints without starting Ray. They are pickles: open only those you trust."""

import importlib
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgpack_numpy
from packaging.version import Version
from ray import __version__ as ray_version
from ray import cloudpickle

from rltutor.errors import InputError
from rltutor.runtime.checkpoint_files import CLASS_FILE, METADATA_FILE, read_seal

MODULES = "learner_group/learner/rl_module"


def check_checkpoint(folder: Path) -> None:
    """Refuse, with the reason, a folder that is not a whole checkpoint of an algorithm for this Ray."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the path that save_to_path returned.")
    if (folder / "algorithm_state.pkl").exists() and not (folder / CLASS_FILE).exists():
        raise InputError(
            f"{folder} comes from RLlib's old API stack, whose policies are not RLModules. Train again."
        )
    missing = [name for name in (METADATA_FILE, CLASS_FILE, "learner_group") if not (folder / name).exists()]
    if not any(folder.glob("algorithm_state.*")):  # RLlib writes this last.
        missing.append("algorithm_state.pkl")
    if missing:
        raise InputError(f"{folder} is no checkpoint, or is half written: it has no {' or '.join(missing)}.")
    read_seal(folder)
    if (written_by := _ray_of(folder)).release[:2] > Version(ray_version).release[:2]:
        raise InputError(
            f"{folder} was written by Ray {written_by}, newer than this {ray_version}. Update rltutor."
        )


def older_ray(folder: Path) -> Version | None:
    """The Ray that wrote the checkpoint in `folder`, if it is older than this one."""
    written_by = _ray_of(folder)
    return written_by if written_by.release[:2] < Version(ray_version).release[:2] else None


def _ray_of(folder: Path) -> Version:
    try:
        return Version(json.loads((folder / METADATA_FILE).read_bytes())["ray_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder / METADATA_FILE} is damaged ({error!r}). Use another checkpoint."
        ) from error


def read_pickle(path: Path, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
    """Unpickle one file of a checkpoint, or say why not."""
    with _reading(path), path.open("rb") as file:
        return unpickler(file).load()


def read_state(folder: Path) -> Any:
    """The state saved in one `folder` of a checkpoint, as a pickle or with `use_msgpack=True`."""
    found = [path for suffix in ("msgpack", "pkl") for path in folder.glob(f"*state.{suffix}")]
    if not (found := [path for path in found if path.stem in ("state", "module_state", "algorithm_state")]):
        raise InputError(f"{folder} is half written: it has no state file. Use another checkpoint.")
    if found[0].suffix == ".pkl":
        return read_pickle(found[0])
    with _reading(found[0]):
        return msgpack_numpy.loads(found[0].read_bytes(), strict_map_key=False)


def module_folders(folder: Path) -> list[Path]:
    """The folder of each policy in the checkpoint in `folder`."""
    found = sorted(path.parent for path in (folder / MODULES).glob(f"*/{CLASS_FILE}"))
    if not found:
        raise InputError(f"{folder} holds no RLModule, so it is half written. Use another checkpoint.")
    listed = read_component(folder / MODULES, lenient=True)[2].get("rl_module_specs") or ()
    if lost := sorted(set(listed) - {path.name for path in found}):
        raise InputError(f"{folder} is half written: it has no weights for {lost}. Use another checkpoint.")
    return found


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} names code that cannot be imported here ({error}). Put that module on the Python path."
        ) from error
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        if "on a CUDA device" in str(error):
            raise InputError(
                f"{path} holds tensors that are on a GPU, and there is none here. Resume on a machine that "
                "has one. To act here, give rltutor.load_agent the checkpoint or an export."
            ) from error
        raise InputError(
            f"{path} is missing, damaged or half written ({error!s:.200}). Use another checkpoint."
        ) from error


def read_component(folder: Path, *, lenient: bool = False) -> tuple[type, tuple[Any, ...], dict[str, Any]]:
    """The class saved in a checkpoint's `folder`, and the arguments it was made with.

    If `lenient`, a placeholder stands for any code that does not import.
    """
    saved = read_pickle(folder / CLASS_FILE, _Lenient if lenient else pickle.Unpickler)
    return saved["class"], *saved["ctor_args_and_kwargs"]


def read_settings(folder: Path) -> tuple[dict[str, Any], bool]:
    """The config of the checkpoint in `folder`, as a dict, and whether its policy_mapping_fn is whole.

    It also names the env and the callbacks, which acting does not need. So they need not import.
    """
    settings = read_component(folder, lenient=True)[1][0]
    return settings, _Absent.__name__.encode() not in cloudpickle.dumps(settings.get("policy_mapping_fn"))


class _Absent:
    """Stands for a class, a function or an object whose code is not on this machine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Lenient(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.endswith("cloudpickle") and name == "subimport":
            return _import_if_present
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type(name, (_Absent,), {})


def _import_if_present(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return _Absent()
