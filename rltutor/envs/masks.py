"""Where an env keeps its action mask, and how the mask lines up with the actions.

A masked observation is a dict. Its `action_mask` has one entry an action, 1 if legal and 0 if not,
and all its other entries are features. A MultiDiscrete action has one mask a part, either
joined end to end or as a tuple.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rltutor.errors import InputError

MASK = "action_mask"


def has_mask(value: Any) -> bool:
    """Whether an observation, an observation space or an info holds a mask."""
    return isinstance(value, Mapping) and MASK in value.keys()  # noqa: SIM118 (`in` samples a space)


def check_start(action_space: spaces.Space) -> None:
    """Raise if the choices of `action_space` are not counted from 0."""
    if isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete) and np.any(action_space.start):
        raise InputError(
            f"The actions of {action_space} do not start at 0, and RLlib's always do. "
            "Drop `start`, and add the offset inside step()."
        )


def part_sizes(action_space: spaces.Space) -> list[int]:
    """The number of choices in each part of an action that can be masked."""
    check_start(action_space)
    if isinstance(action_space, spaces.Discrete):
        return [int(action_space.n)]
    if isinstance(action_space, spaces.MultiDiscrete) and action_space.nvec.ndim == 1:
        return action_space.nvec.tolist()
    raise InputError(
        f"A mask cannot apply to the action space {action_space}. Use Discrete, or a "
        "one-dimensional MultiDiscrete for an action with several parts."
    )


def check_mask_shape(mask: Any, action_space: spaces.Space) -> None:
    """Raise unless `mask`, which is a mask or a mask's space, has one entry an action."""
    sizes = part_sizes(action_space)
    in_parts = isinstance(mask, spaces.Tuple) or _in_parts(mask)
    shapes = [np.shape(part) for part in (mask if in_parts else [mask])]
    if shapes in ([(sum(sizes),)], [(size,) for size in sizes]):
        return
    if all(shape and len(shape) == 1 for shape in shapes):
        found = f"has {' + '.join(str(shape[0]) for shape in shapes)} entries"
    else:
        found = f"is {mask}" if isinstance(mask, spaces.Space) else f"has shape {shapes[0]}"
    raise InputError(
        f"The action mask {found}, but there are {' + '.join(map(str, sizes))} actions. "
        f"Give it one entry an action: spaces.MultiBinary({sum(sizes)})."
    )


def check_mask_values(mask: Any) -> None:
    """Raise unless every entry of `mask` is 0 or 1."""
    values = _joined(mask)
    odd = values[(values != 0) & (values != 1)]
    if odd.size:
        shown = ", ".join(f"{v:.2g}" if isinstance(v, float) else repr(v) for v in odd[:3].tolist())
        raise InputError(
            f"The action mask holds values other than 0 and 1, such as {shown}. Write 1 for a legal "
            "action and 0 for an illegal one: a mask is not a list of probabilities or of action numbers."
        )


def legal_actions(mask: Any, action_space: spaces.Space) -> list[np.ndarray]:
    """The legal choices in each part of the action, for an agent that is about to act."""
    check_mask_shape(mask, action_space)
    check_mask_values(mask)
    parts = np.split(_joined(mask), np.cumsum(part_sizes(action_space))[:-1])
    for index, part in enumerate(parts):
        if not part.any():
            where = f" in part {index}" if len(parts) > 1 else ""
            raise InputError(
                f"The action mask allows no action{where}, yet the agent has to act. Add a 'pass' "
                "action that is always legal, skip the agent's turn, or end its episode."
            )
    return [np.flatnonzero(part) for part in parts]


def random_legal_action(mask: Any, action_space: spaces.Space, rng: np.random.Generator) -> Any:
    """One of the legal actions, each as likely as any other."""
    choices = [rng.choice(legal) for legal in legal_actions(mask, action_space)]
    return int(choices[0]) if isinstance(action_space, spaces.Discrete) else np.array(choices)


def can_act(mask: Any) -> bool:
    """Whether `mask` allows anything at all. That of an agent whose episode is over may not."""
    return bool(_joined(mask).any())


def with_mask(obs: Any, mask: Any) -> dict[str, Any]:
    """Join an observation and a mask that came apart from it, as PettingZoo's may in `info`."""
    return {"observation": obs, MASK: _joined(mask)}


def _in_parts(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and any(isinstance(p, tuple | list) or np.ndim(p) for p in mask)


def _joined(mask: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in mask]) if _in_parts(mask) else np.array(mask, ndmin=1)
