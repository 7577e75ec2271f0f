"""The exercises of lesson 04."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rltutor.datasets.episode import Episode
from rltutor.losses.marwil import advantage_weights, discounted_returns, weighted_cloning_loss
from rltutor.modules.rebuild import cut_windows
from rltutor.teaching.exercise import Exercise, Mistake, expect


def rebuild_states(
    forward: Callable[..., Any], initial: dict[str, torch.Tensor], windows: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """The state before each window. The package's own advances all the episodes at once, which is faster."""
    fresh = {name: value[None] for name, value in initial.items()}  # A batch of one.
    state, before = fresh, []
    for row in range(len(windows["t"])):
        if windows["t"][row, 0] == 0:  # A new episode begins, and knows nothing of the last.
            state = fresh
        before.append(state)
        # A window holds one input more than it has steps: the observation that its last action led to.
        inputs = {name: windows[name][row : row + 1, :-1] for name in ("obs", "prev_actions", "prev_rewards")}
        state = forward(inputs | {"state_in": state})["state_out"]
    return {name: torch.cat([state[name] for state in before]) for name in initial}


def _test_loss(answer: Callable[..., Any]) -> None:
    logp = torch.tensor([[-0.1, -2.0, -0.7], [-1.2, -5.0, -5.0]], requires_grad=True)
    weights = torch.tensor([[1.0, 3.0, 0.5], [2.0, 4.0, 4.0]])
    valid = torch.tensor([[True, True, True], [True, False, False]])
    terms, loss = -weights * logp * valid, answer(logp, weights, valid)
    mistakes = {
        "The sign is wrong: minimising this makes the logged actions less likely.": -terms.sum() / 4,
        "The padding is in your mean. Keep only the steps where `valid` is True.": -(weights * logp).mean(),
        "You zero the padding but still divide by it. Divide by the number of real steps.": terms.mean(),
        "This is a sum, so it grows with the batch. Divide by the number of real steps.": terms.sum(),
        "The weights are not used.": -logp[valid].mean(),
        "You divide by the sum of the weights. Divide by the number of real steps.": terms.sum() / 6.5,
        "You average each window first, so steps of short windows count more.": (
            terms.sum(1) / valid.sum(1)
        ).mean(),
    }
    expect(loss, terms.sum() / 4, mistakes=mistakes)
    if not getattr(loss, "requires_grad", False):
        raise Mistake(
            "The number is right, but no gradient reaches `logp`. Return a tensor, without `.item()`."
        )


def _test_returns(answer: Callable[..., Any]) -> None:
    rewards, last_value = torch.tensor([1.0, 2.0, 8.0]), torch.tensor(16.0)
    mistakes = {
        "You add `last_value` after a terminal step, where there is no future.": [6, 10, 16],
        "The returns are in reverse order.": [8, 6, 4],
        "The rewards are not discounted.": [11, 10, 8],
        "You discount from the episode's start. Each return discounts from its own step.": [4, 3, 2],
        "A step's own reward is not discounted; only those after it are.": [2, 3, 4],
    }
    case = "For rewards [1, 2, 8], gamma 0.5 and a last value of 16"
    expect(answer(rewards, last_value, True, 0.5), [4, 6, 8], mistakes=mistakes, case=f"{case}, terminated")
    mistakes = {
        "You treat a time limit as the end of the world. If not terminated, start from `last_value`.": [
            4,
            6,
            8,
        ],
        "`last_value` lies one step beyond the last reward, so it is discounted once more.": [8, 14, 24],
    }
    returns = answer(rewards, last_value, False, 0.5)
    expect(returns, [6, 10, 16], mistakes=mistakes, case=f"{case}, cut short")
    if not isinstance(returns, torch.Tensor):
        raise Mistake("The numbers are right. Return them as one tensor.")


def _test_weights(answer: Callable[..., Any]) -> None:
    advantages = torch.tensor([[-4.0, 0.0, 2.0, 12.0]])
    weights, exponent = answer(advantages, torch.tensor(4.0), 2.0, 20.0), advantages / 2
    mistakes = {
        "Your weights are not capped at `max_weight`, so one step can outweigh all.": exponent.exp(),
        "Divide the advantages by `scale`, or beta depends on the reward's units.": (2 * advantages)
        .exp()
        .clamp(max=20),
        "Multiply by `beta`. Dividing by it would make it a temperature.": (advantages / 8).exp(),
        "`beta` is not used.": (advantages / 4).exp().clamp(max=20),
    }
    expect(weights, [[math.exp(-2), 1, math.e, 20]], mistakes=mistakes, case="For advantages [-4, 0, 2, 12]")
    if not isinstance(weights, torch.Tensor):
        raise Mistake("The numbers are right. Return them as a tensor.")


def _test_states(answer: Callable[..., Any]) -> None:
    def add_up(batch: dict[str, Any]) -> dict[str, Any]:
        return {"state_out": {"h": batch["state_in"]["h"] + batch["obs"].sum(1)}}

    observations = ([1, 2, 4, 8, 16, 0], [100, 200, 400, 0])
    episodes = [
        Episode(
            np.array(o, np.float32)[:, None], np.zeros(len(o) - 1, int), np.ones(len(o) - 1), terminated=True
        )
        for o in observations
    ]
    states = answer(add_up, {"h": torch.zeros(1)}, cut_windows(episodes, 2))
    if not isinstance(states, dict) or "h" not in states:
        raise Mistake("Return a dict with the keys of `initial`, and a row for each window.")
    mistakes = {
        "The bug is still there. Your states are right for the first episode only.": [0, 3, 15, 31, 331],
        "Every window starts from the initial state, so it remembers nothing.": [0, 0, 0, 0, 0],
        "Each window's last input is also the next one's first, and you feed it twice.": [0, 7, 35, 0, 700],
        "These are the states after each window. A window needs the state before it.": [3, 15, 31, 300, 700],
        "You reset the state after storing it, one window too late.": [0, 3, 15, 31, 300],
    }
    case = "For a network that adds up what it sees, and episodes [1, 2, 4, 8, 16] and [100, 200, 400]"
    expect(states["h"].flatten(), [0, 3, 15, 0, 300], mistakes=mistakes, case=case)

    first = Episode(episodes[0].observations[:5], np.zeros(4, int), np.ones(4), truncated=True)
    states = answer(add_up, {"h": torch.zeros(1)}, cut_windows([first, episodes[1]], 2))
    mistakes = {
        "An episode can fill its last window and end by a time limit. Reset where t is 0.": [0, 3, 15, 315]
    }
    expect(
        states["h"].flatten(), [0, 3, 0, 300], mistakes=mistakes, case="When the first episode is cut short"
    )


loss = Exercise(
    weighted_cloning_loss,
    _test_loss,
    [
        "An optimiser minimises, and you want the logged actions to become more likely.",
        "Indexing with a boolean tensor, `x[valid]`, keeps only the real steps.",
    ],
)
returns = Exercise(
    discounted_returns,
    _test_returns,
    [
        "Work backwards: a step's return is its reward plus `gamma` times the next step's return.",
        "Begin with 0 if `terminated` and with `last_value` if not. Reverse your list at the end.",
    ],
)
weights = Exercise(
    advantage_weights,
    _test_weights,
    ["Scale, multiply by `beta`, exponentiate, clip.", "`tensor.clamp(max=...)` clips from above."],
)
states = Exercise(
    rebuild_states,
    _test_states,
    [
        "All the episodes' windows lie end to end. What should the network know at an episode's start?",
        'Before the append, add `if windows["t"][row, 0] == 0: state = fresh`.',
    ],
)
