"""The exercises of lesson 04."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from rltutor.datasets.episode import Episode
from rltutor.losses.marwil import advantage_weights, discounted_returns, weighted_cloning_loss
from rltutor.modules.rebuild import cut_windows
from rltutor.teaching.exercise import Exercise, Mistake, expect
from rltutor.teaching.unchanged import leaving_arguments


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


class Memory(nn.Module):
    """An LSTM that reads each observation, and how it has changed since the step before."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.inputs, self.output_size = inputs, 64
        self.lstm = nn.LSTM(2 * inputs, self.output_size, batch_first=True)

    def initial_state(self, *batch: int) -> dict[str, torch.Tensor]:
        sizes = {"h": self.output_size, "c": self.output_size, "last_obs": self.inputs}
        return {name: torch.zeros(*batch, size) for name, size in sizes.items()}

    def forward(
        self, batch: dict[str, torch.Tensor], state: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        obs = batch["obs"]
        before = torch.cat([state["last_obs"][:, None], obs[:, :-1]], dim=1)
        started = batch["prev_actions"][..., None] >= 0  # An episode's first step has no step before it.
        change = 5 * (obs - before) * started  # One step's change is small beside the observation.
        # Torch puts an axis for the LSTM's layers in front of the state's batch axis.
        out, (h, c) = self.lstm(torch.cat([obs, change], dim=-1), (state["h"][None], state["c"][None]))
        return out, {"h": h[0], "c": c[0], "last_obs": obs[:, -1]}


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
    returns = answer(torch.tensor([0.0, -1.0]), torch.tensor(-5.0), False, 0.9)
    expect(returns, [-4.95, -5.5], case="For rewards [0, -1], gamma 0.9 and a last value of -5, cut short")
    returns = answer(torch.ones(200), torch.tensor(2.0), False, 0.5)
    if not returns.isfinite().all():
        raise Mistake("`gamma**t` rounds to 0 in a long episode, and you divide by it. Work backwards.")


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
    advantages, case = torch.tensor([[-6.0, 0.5], [1.0, 20.0]]), "For advantages [[-6, 0.5], [1, 20]]"
    weights = answer(advantages, torch.tensor(0.5), 1.0, 5.0)
    mistakes = {"The cap is `max_weight`, which is not always 20.": (2 * advantages).exp().clamp(max=20)}
    expect(weights, [[0, math.e], [5, 5]], mistakes=mistakes, case=f"{case}, scale 0.5, beta 1 and cap 5")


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

    states = answer(add_up, {"h": torch.zeros(1)}, cut_windows([episodes[1], *episodes], 3))
    mistakes = {
        "After an episode of one window, t does not fall: it is 0 twice. Reset where t is 0.": [
            0,
            700,
            707,
            0,
        ]
    }
    case = "When the first episode fits in one window"
    expect(states["h"].flatten(), [0, 0, 7, 0], mistakes=mistakes, case=case)

    def count_too(batch: dict[str, Any]) -> dict[str, Any]:
        return {"state_out": add_up(batch)["state_out"] | {"c": batch["state_in"]["c"] + 1}}

    states = answer(count_too, {"h": torch.zeros(1), "c": torch.full((1,), 10.0)}, cut_windows(episodes, 2))
    mistakes = {
        "An episode starts from `initial`, which need not be zeros.": [0, 1, 2, 0, 1],
        "A later episode starts from `initial` too, which need not be zeros.": [10, 11, 12, 0, 1],
        "You reset only `h`. Reset every part of the state.": [10, 11, 12, 13, 14],
    }
    case = "For a state whose part `c` counts windows from 10"
    expect(states["c"].flatten(), [10, 11, 12, 10, 11], mistakes=mistakes, case=case)


def _test_memory(answer: Callable[..., Any]) -> None:
    core = answer(3)
    first = core.initial_state()
    if not isinstance(first, dict) or not all(isinstance(part, torch.Tensor) for part in first.values()):
        raise Mistake("`initial_state` must return a dict of tensors.")
    if not hasattr(core, "output_size"):
        raise Mistake("Set `self.output_size`, so that the module knows how wide to make its head.")
    if any(core.initial_state(4)[name].shape != (4, *part.shape) for name, part in first.items()):
        raise Mistake("`initial_state(4)` must put an axis of 4 in front of each part of `initial_state()`.")
    core.eval()

    def run(obs: torch.Tensor, start: int = 0, state: Any = None) -> tuple[torch.Tensor, Any]:
        rows, steps = obs.shape[:2]
        actions = (torch.arange(start, start + steps) > 0).long().expand(rows, -1) * 2 - 1  # -1, then 1.
        batch = {"obs": obs.clone(), "prev_actions": actions, "prev_rewards": actions.clamp(min=0).float()}
        result = core(batch, core.initial_state(rows) if state is None else state)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
            raise Mistake("`forward` must return the features, and then the next state as a dict.")
        if result[0].shape != (rows, steps, core.output_size):
            raise Mistake(
                f"For {rows} windows of {steps} steps, the features must be `[B, T, output_size]`, but are "
                f"{list(result[0].shape)}. The head needs the output at every step."
            )
        for name, part in first.items():
            if getattr(result[1].get(name), "shape", None) != (rows, *part.shape):
                raise Mistake(
                    f"The next state's `{name}` must have the shape that it came in with, "
                    f"{[rows, *part.shape]}. An LSTM's own state has an axis for its layers in front: take "
                    "that off, and no other."
                )
        return result[0], result[1]

    obs = torch.randn(4, 4, 3)
    nudged = obs.clone()
    nudged[0, 0] += 3
    whole = run(obs)[0]
    moved = (run(nudged)[0] - whole).abs()
    if moved[1:].max() > 1e-5:
        raise Mistake("One window's input changes another's output. Is `batch_first=True` missing?")
    if moved[0, 2:].max() < 1e-6:
        raise Mistake("The output ignores what was seen two steps ago, so there is little or no memory.")
    state = None
    for t in range(4):
        out, state = run(obs[:2, t : t + 1], t, state)
        if not torch.allclose(out[:, 0], whole[:2, t], atol=1e-4):
            raise Mistake(
                "Your core gives one result on a whole window and another a step at a time, so it would not "
                "act as it trained. Start from `state`, and return a state with all that the next step needs."
            )
    run(obs[:1, :1])  # An agent acts on a batch of one, whose axis `squeeze()` would drop.
    if not (whole.requires_grad and list(core.parameters())):
        raise Mistake("No gradient reaches your weights. Make the layers in `__init__`, and detach nothing.")


loss = Exercise(
    weighted_cloning_loss,
    leaving_arguments(weighted_cloning_loss, _test_loss),
    [
        "An optimiser minimises, and you want the logged actions to become more likely.",
        "Indexing with a boolean tensor, `x[valid]`, keeps only the real steps.",
    ],
)
returns = Exercise(
    discounted_returns,
    leaving_arguments(discounted_returns, _test_returns),
    [
        "Work backwards: a step's return is its reward plus `gamma` times the next step's return.",
        "Begin with 0 if `terminated` and with `last_value` if not. Reverse your list at the end.",
    ],
)
weights = Exercise(
    advantage_weights,
    leaving_arguments(advantage_weights, _test_weights),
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
memory = Exercise(
    Memory,
    _test_memory,
    [
        "`nn.LSTM(..., batch_first=True)` still wants its `h` and `c` as `[layers, B, size]`. Add that axis "
        "with `[None]` on the way in, and remove it with `[0]` on the way out.",
        "To show it the change in the observation, keep the last observation in the state too. On an "
        'episode\'s first step, where `batch["prev_actions"]` is -1, make the change 0.',
    ],
)
