"""The exercises of lesson 08."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rltutor.inference import preprocessing
from rltutor.teaching.exercise import Exercise, Mistake, expect

Answer = Callable[..., Any]


def normalise(obs: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """What a frozen MeanStdFilter makes of `obs`."""
    return np.clip((obs - mean) / std, -10, 10).astype(obs.dtype)


def rescale(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """From the module's -1 to 1 to the env's `low` to `high`."""
    return np.clip(low + (action + 1) / 2 * (high - low), low, high)


def as_batch(obs: dict[str, np.ndarray], memory: dict[str, Any]) -> dict[str, Any]:
    """One step of one agent, as a recurrent RLModule reads it."""
    return {
        "obs": {name: torch.as_tensor(value)[None, None] for name, value in obs.items()},
        "prev_actions": torch.tensor([[memory["last_action"]]]),
        "state_in": {name: value[None] for name, value in memory["state"].items()},
    }


def new_memories(module: Any, agents: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A blank memory for each agent."""
    return {agent: {"state": module.get_initial_state(), "last_action": -1} for agent in agents}


def _test_normalise(answer: Answer) -> None:
    mean, std = np.array([290.0, 5.0, 0.0]), np.array([4.0, 0.5, 2.0])
    for values in ([292, 4, 1], [400, -20, 1]):
        obs = np.array(values, np.float32)
        given = obs.copy()
        got = answer(given, mean.copy(), std.copy())
        if not np.array_equal(given, obs):
            raise Mistake("You change `obs` in place, and it may be the env's own array. Return a new one.")
        mistakes = {
            "You subtract the mean, but do not divide by `std`.": obs - mean,
            "You divide by the variance. `std` is its square root already.": (obs - mean) / std**2,
            "Subtract first, then divide. Are brackets missing?": np.clip(obs - mean / std, -10, 10),
            "A value far from the mean must be clipped, to between -10 and 10.": (obs - mean) / std,
            "You clip on one side only.": np.minimum((obs - mean) / std, 10),
        }
        want = preprocessing.normalise(obs, mean, std)
        expect(got, want, mistakes=mistakes, case=f"For the observation {values}")
    if getattr(got, "dtype", None) != np.float32:
        raise Mistake("The values are right, but the network wants float32. End with `.astype(obs.dtype)`.")


def _test_rescale(answer: Answer) -> None:
    low, high = np.array([0.0, -2.0, 10.0]), np.array([4000.0, 6.0, 20.0])
    for values in ([0.5, -0.1, 0.3], [1.5, -3.0, 1.0]):
        action = np.array(values)
        mistakes = {
            "The range -1 to 1 must first be stretched over the env's.": action,
            "Multiplying by `high` works only where `low` is `-high`.": action * high,
            "You take the module's range for 0 to 1. It is -1 to 1.": low + action * (high - low),
            "The range has the right width, but must start at `low`.": (action + 1) / 2 * (high - low),
            "RLlib's PPO puts no tanh on its actions. It stretches, then clips.": rescale(
                np.tanh(action), low, high
            ),
            "A Gaussian's mean can lie beyond -1 or 1. Clip to the bounds.": low
            + (action + 1) / 2 * (high - low),
        }
        # A reader who makes one of these mistakes may still clip the result.
        clipped = {f"{text} Keep your clip.": x.clip(low, high) for text, x in mistakes.items()}
        got = answer(action.copy(), low, high)
        expect(got, rescale(action, low, high), mistakes=mistakes | clipped, case=f"For the action {values}")


def _test_as_batch(answer: Answer) -> None:
    obs: Any = {
        "observation": np.arange(6, dtype=np.float32).reshape(2, 3),
        "action_mask": np.array([1, 0, 1]),
    }
    memory = {"state": {"h": torch.arange(4.0), "c": -torch.arange(4.0)}, "last_action": 2}
    want, got = as_batch(obs, memory), answer(obs, memory)
    if not isinstance(got, dict) or not got.keys() >= want.keys():
        raise Mistake('Return a dict with the keys "obs", "prev_actions" and "state_in".')
    pairs = [("prev_actions", got["prev_actions"], want["prev_actions"])]
    for column in ("obs", "state_in"):
        if not isinstance(got[column], dict) or got[column].keys() != want[column].keys():
            raise Mistake(f'"{column}" stays a dict with all of its keys, and a tensor under each.')
        pairs += [(column, got[column][name], value) for name, value in want[column].items()]
    for column, tensor, right in pairs:
        if not isinstance(tensor, torch.Tensor):
            raise Mistake(f'"{column}" holds a {type(tensor).__name__}, but a module reads torch tensors.')
        if column == "state_in":
            mistakes = {
                "A state has no time axis: it is the one state before the first step.": right[None],
                "The state needs a batch axis too.": right[0],
            }
        else:
            mistakes = {f'"{column}" needs two new axes, batch and time, and has only one.': right[0]}
        expect(tensor, right, mistakes=mistakes, case=f'For "{column}"')


def _test_new_memories(answer: Answer) -> None:
    module = SimpleNamespace(get_initial_state=lambda: {"h": torch.full((2,), 0.5)})
    first = answer(module, ["a", "b"])
    if not isinstance(first, dict) or first.keys() != {"a", "b"}:
        raise Mistake("Return a dict with a memory for each agent.")

    def blank(memory: dict[str, Any]) -> bool:
        return bool(memory["last_action"] == -1 and (memory["state"]["h"] == 0.5).all())

    if not all(map(blank, first.values())):
        raise Mistake("A new memory holds `module.get_initial_state()`, and -1 for the last action.")
    first["a"].update(state={"h": torch.ones(2)}, last_action=3)
    if not blank(first["b"]):
        raise Mistake("The bug is still there. Let one drone act, and then look at what another remembers.")
    if not all(map(blank, answer(module, ["a", "b"]).values())):
        raise Mistake("A second call gives back memories of the first episode. Make new ones each time.")


filtering = Exercise(
    normalise,
    _test_normalise,
    [
        "NumPy does this for all three entries at once. `np.clip(x, -10, 10)` does the clipping.",
        "`mean` and `std` are float64, and so is anything computed from them.",
    ],
)
scaling = Exercise(
    rescale,
    _test_rescale,
    [
        "-1 must become `low`, 1 must become `high`, and 0 the point halfway.",
        "`(action + 1) / 2` runs from 0 to 1. Stretch that, shift it, and clip.",
    ],
)
batching = Exercise(
    as_batch,
    _test_as_batch,
    [
        "`x[None]` adds one axis in front, and `x[None, None]` adds two.",
        "`obs` and the state are dicts. Use a dict comprehension for each, with `torch.as_tensor` for `obs`.",
    ],
)
own_memory = Exercise(
    new_memories,
    _test_new_memories,
    [
        "`think` changes the memory that it is given. How many dicts does this function make?",
        "`dict.fromkeys` puts one and the same value under every key. Build a new one for each agent.",
    ],
)
