"""The exercises of lesson 08."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import tree

from rltutor.inference import preprocessing
from rltutor.teaching.exercise import Exercise, Mistake, expect

Answer = Callable[..., Any]


def normalise(obs: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """What a frozen MeanStdFilter makes of `obs`."""
    return np.clip((obs - mean) / std, -10, 10).astype(obs.dtype)


def rescale(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """From the module's -1 to 1 to the env's `low` to `high`."""
    return np.clip(low + (action + 1) / 2 * (high - low), low, high)


def as_batch(obs: Any, memory: dict[str, Any]) -> dict[str, Any]:
    """One step of one agent, as a recurrent RLModule reads it."""
    return {
        "obs": tree.map_structure(lambda part: torch.as_tensor(part)[None, None], obs),
        "prev_actions": torch.tensor([[memory["last_action"]]]),
        "state_in": tree.map_structure(lambda part: part[None], memory["state"]),
    }


def new_memories(module: Any, agents: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A blank memory for each agent."""
    return {agent: {"state": module.get_initial_state(), "last_action": -1} for agent in agents}


def _call(answer: Answer, **arrays: np.ndarray) -> Any:
    """What `answer` gives for `arrays`, which it must leave as they are."""
    given = {name: array.copy() for name, array in arrays.items()}
    got = answer(*given.values())
    for name, array in arrays.items():
        if not np.array_equal(given[name], array):
            raise Mistake(f"You change `{name}` in place, and its owner still needs it. Make a new array.")
    return got


def _test_normalise(answer: Answer) -> None:
    mean, std = np.array([290.0, 5.0, 0.0]), np.array([4.0, 0.5, 2.0])
    for values in ([292, 4, 1], [400, -20, 1]):
        obs = np.array(values, np.float32)
        got = _call(answer, obs=obs, mean=mean, std=std)
        mistakes = {
            "You subtract the mean, but do not divide by `std`.": obs - mean,
            "You divide by the variance. `std` is its square root already.": (obs - mean) / std**2,
            "Subtract first, then divide. Are brackets missing?": np.clip(obs - mean / std, -10, 10),
            "A value far from the mean must be clipped, to between -10 and 10.": (obs - mean) / std,
            "You clip on one side only.": np.minimum((obs - mean) / std, 10),
            "You clip from below, but not from above.": np.maximum((obs - mean) / std, -10),
            "Clip last, after dividing by `std`.": np.clip(obs - mean, -10, 10) / std,
            "Use the `mean` and `std` of training, not those of this one observation.": (obs - obs.mean())
            / obs.std(),
        }
        want = preprocessing.normalise(obs, mean, std)
        expect(got, want, mistakes=mistakes, case=f"For the observation {values}")
    if not isinstance(got, np.ndarray):
        raise Mistake("The values are right. Return them as a NumPy array: `network` makes the tensor.")
    if got.dtype != np.float32:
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
            "From -1 to 1 is a width of 2, so your range is twice too wide.": low
            + (action + 1) * (high - low),
            "From the middle of the range, a bound is only half the width away.": (low + high) / 2
            + action * (high - low),
            "RLlib's PPO puts no tanh on its actions. It stretches, then clips.": rescale(
                np.tanh(action), low, high
            ),
            "A Gaussian's mean can lie beyond -1 or 1. Clip to the bounds.": low
            + (action + 1) / 2 * (high - low),
        }
        # A reader who makes one of these mistakes may still clip the result.
        clipped = {f"{text} Keep your clip.": x.clip(low, high) for text, x in mistakes.items()}
        got = _call(answer, action=action, low=low, high=high)
        expect(got, rescale(action, low, high), mistakes=mistakes | clipped, case=f"For the action {values}")


def _test_drone_batch(answer: Answer) -> None:
    obs = {"observation": np.arange(6, dtype=np.float32).reshape(2, 3), "action_mask": np.array([1, 0, 1])}
    _expect_batch(answer, obs, {"h": torch.arange(4.0), "c": -torch.arange(4.0)}, last_action=2)


def _test_any_batch(answer: Answer) -> None:
    _test_drone_batch(answer)
    lstm = {"h": torch.arange(4.0)[None], "c": -torch.arange(4.0)[None]}
    nested = {"actor": lstm, "critic": {name: part + 5 for name, part in lstm.items()}}
    for obs, state, news in (
        (np.array([1, 2, 3], np.float32), lstm, "an observation that is one array, and no dict"),
        ({"seen": np.array([1, 2, 3], np.float32)}, nested, "a state that is a dict of dicts"),
    ):
        try:
            _expect_batch(answer, obs, state, last_action=-1)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            raise Mistake(f"You handle flat dicts, but not {news}, as stock PPO has.") from error


def _expect_batch(answer: Answer, obs: Any, state: dict[str, Any], last_action: int) -> None:
    want = as_batch(obs, {"state": state, "last_action": last_action})
    memory = {"state": tree.map_structure(torch.clone, state), "last_action": last_action}
    got = answer(tree.map_structure(np.copy, obs), memory)
    if not isinstance(got, dict) or not got.keys() >= want.keys():
        raise Mistake('Return a dict with the keys "obs", "prev_actions" and "state_in".')
    if not all(map(torch.equal, tree.flatten(memory["state"]), tree.flatten(state))):
        raise Mistake("You change the state inside `memory`. Leave it as it is, and return new tensors.")
    for column, wanted in want.items():
        parts, rights = (dict(tree.flatten_with_path(x)) for x in (got[column], wanted))
        if parts.keys() != rights.keys():
            kept = "stays a dict with all of its keys, and a tensor under each"
            raise Mistake(f'"{column}" {kept if isinstance(wanted, dict) else "must be one tensor here"}.')
        for path, right in rights.items():
            _expect_part(column, parts[path], right)


def _expect_part(column: str, got: Any, right: torch.Tensor) -> None:
    if not isinstance(got, torch.Tensor):
        raise Mistake(f'"{column}" holds a {type(got).__name__}, but a module reads torch tensors.')
    if column == "state_in":
        mistakes = {
            "A state has no time axis: it is the one state before the first step.": right[None],
            "The state needs a batch axis too, even if its first axis has length 1.": right[0],
        }
    else:
        mistakes = {
            f'"{column}" needs two new axes, batch and time, and has only one.': right[0],
            f'"{column}" needs a batch axis and a time axis in front.': right[0, 0],
        }
    expect(got, right, mistakes=mistakes, case=f'For "{column}"')
    if got.dtype == torch.float64:
        raise Mistake(f'"{column}" has become float64, but the weights are float32. Keep its dtype.')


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
        raise Mistake("The bug is still there. Let one agent act, and then look at what another remembers.")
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
_BATCH_HINTS = [
    "`x[None]` adds one axis in front, and `x[None, None]` adds two.",
    "Call `tree.map_structure` once for `obs`, whose parts also need `torch.as_tensor`, and once for the "
    "state.",
]
any_batch = Exercise(as_batch, _test_any_batch, _BATCH_HINTS)
own_memory = Exercise(
    new_memories,
    _test_new_memories,
    [
        "`think` changes the memory that it is given. How many dicts does this function make?",
        "`dict.fromkeys` puts one and the same value under every key. Build a new one for each agent.",
    ],
)


def __getattr__(name: str) -> Exercise:
    """`batching` is for released copies of the lesson, which ask only for the drones' batch."""
    if name != "batching":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return Exercise(as_batch, _test_drone_batch, _BATCH_HINTS)
