"""The checks and hints of build 11, recurrent SAC. Its solutions are in examples/rnnsac_mountaincar.py."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import Tensor, nn

from rltutor.teaching.build import Build, Step
from rltutor.teaching.exercise import Mistake, expect

# Not the car's sizes, so that a size written into an answer shows.
_OBS, _ACTIONS = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(-1, 1, (2,))
_SPACES = {"observation_space": _OBS, "action_space": _ACTIONS}


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise Mistake(message)


def _close(a: Any, b: Any, atol: float = 1e-4) -> bool:
    a, b = (torch.as_tensor(x).detach().double() for x in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=atol)


def _shaped(value: Any, shape: tuple[int, ...], what: str) -> None:
    found = list(getattr(value, "shape", ()))
    _require(found == list(shape), f"{what} should have shape {list(shape)}, not {found or 'one number'}.")


def _parts(result: Any, *names: str) -> Any:
    _require(isinstance(result, tuple | list) and len(result) == len(names), f"Return `{', '.join(names)}`.")
    return result


def _keyed(result: Any, keys: Any, what: str) -> None:
    _require(isinstance(result, Mapping), f"{what} should be a dict.")
    missing = [key for key in keys if key not in result]
    _require(not missing, f"{what} lacks `{'`, `'.join(missing)}`.")


def _gradient(loss: Tensor, weights: Any) -> Tensor:
    """The gradient as one vector, with zeros for what `loss` does not reach."""
    weights = list(weights)
    if not loss.requires_grad:
        return torch.cat([torch.zeros(weight.numel()) for weight in weights])
    grads = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return nn.utils.parameters_to_vector(grad.contiguous() for grad in grads)


@torch.no_grad()
def _stir(network: nn.Module, by: float = 0.1) -> None:
    """Stands in for some training."""
    for weight in network.parameters():
        weight.add_(by * torch.randn_like(weight))


def _test_squash(answer: Any) -> None:
    mean, log_std = ((0.4 * torch.randn(4, 3, 2)).requires_grad_() for _ in range(2))
    noise = torch.randn(4, 3, 2).clamp(-1.5, 1.5)
    action, log_prob = _parts(answer(mean, log_std, noise), "action", "log_prob")
    want_action, want = build.example.squash(mean, log_std, noise)
    raw = want_action.atanh()
    mistakes = {
        "The action is not squashed. Pass the Gaussian sample through tanh.": raw,
        "You scale the noise by `log_std`, not by the standard deviation.": (mean + log_std * noise).tanh(),
        "The action does not use `noise`.": mean.tanh(),
    }
    expect(action, want_action, mistakes=mistakes)
    _require(log_prob.shape != mean.shape, "Sum the log-density over the last axis: one number an action.")
    gaussian = torch.distributions.Normal(mean, log_std.exp()).log_prob(raw).sum(-1)
    mistakes = {
        "That is the density before tanh. Correct it for how tanh squeezes the sample.": gaussian,
        "The correction has the wrong sign. Squeezing raises a density.": 2 * gaussian - want,
        "You average over the action's dimensions. Their log-densities add up.": want / 2,
    }
    expect(log_prob, want, mistakes=mistakes, atol=2e-3)
    for name, got, right in (("action", action, want_action), ("log-density", log_prob, want)):
        _require(
            _close(_gradient(got.sum(), [mean, log_std]), _gradient(right.sum(), [mean, log_std]), 1e-2),
            f"The {name} has the right value but the wrong gradient. Detach nothing: the actor learns by it.",
        )
    far = answer(torch.tensor([[60.0], [-60.0]]), torch.zeros(2, 1), torch.zeros(2, 1))[1]
    _require(far.isfinite().all(), "The log-density is not finite where tanh rounds to 1 or -1.")


def _test_memory(answer: Any) -> None:
    memory, obs, actions = answer(_OBS, _ACTIONS), torch.randn(4, 6, 3), torch.randn(4, 6, 2)
    _require(hasattr(memory, "size"), "Set `self.size` to the number of features.")
    features, state = _parts(memory(obs, actions), "features", "state")
    _shaped(features, (4, 6, memory.size), "For 4 windows of 6 steps, the features")
    _require(
        _close(memory(obs[1:], actions[1:])[0], features[1:]),
        "One window's features depend on the other windows. Does the LSTM have `batch_first=True`?",
    )
    _keyed(state, "hc", "The state")
    _require(
        all(state[name].ndim == 2 and len(state[name]) == 4 for name in "hc"),
        "`h` and `c` should be `[B, HIDDEN]`. Take off the axis that torch keeps for the layer.",
    )
    _require(
        all(memory(obs[:1], actions[:1])[1][name].ndim == 2 for name in "hc"),
        "With one window, the state loses its batch axis. A bare `squeeze()` drops every axis of length 1.",
    )
    try:
        memory(obs.double(), actions)
    except (RuntimeError, ValueError) as error:
        raise Mistake("It fails on `float64` observations, which many envs give. Use `.float()`.") from error
    nudge = (torch.arange(6) == 3).float()[:, None]
    for name, inputs in (("observation", (obs + nudge, actions)), ("action", (obs, actions + nudge))):
        other = memory(*inputs)[0]
        _require(_close(other[:, :3], features[:, :3]), "The features of a step depend on later steps.")
        _require(not _close(other[:, 4], features[:, 4]), f"The memory keeps nothing of an earlier {name}.")
    state = {name: torch.zeros_like(state[name]) for name in "hc"}
    for t in range(6):
        one, state = memory(obs[:, t : t + 1], actions[:, t : t + 1], state | {"other": obs[:, 0]})
        _require(
            _close(one[:, 0], features[:, t]),
            "A step at a time gives other features than the whole window. Start from `state` if there is "
            "one and from zeros if not, and keep `h` and `c` in their order.",
        )
    _require(
        all(any(_close(x, y) for y in features.unbind(-1)) for x in (*obs.unbind(-1), *actions.unbind(-1))),
        "The features should hold the step's own observation and last action, beside the LSTM's output.",
    )
    _require(
        all(weight.std() > 0.25 for name, weight in memory.named_parameters() if "weight_ih_l0" in name),
        "The LSTM's input weights are as small as torch made them. Draw them again, larger.",
    )


def _roll(module: Any, obs: Tensor, explore: list[bool]) -> Tensor:
    """Plays as a runner does, and returns the actions `[B, T, A]`."""
    first = module.get_initial_state()
    state, actions = {name: torch.stack([value] * len(obs)) for name, value in first.items()}, []
    for t, exploring in enumerate(explore):
        forward = module.forward_exploration if exploring else module.forward_inference
        out = forward({Columns.OBS: obs[:, t : t + 1], Columns.STATE_IN: state})
        _keyed(out, [Columns.ACTIONS, Columns.STATE_OUT], f"The result of `_{forward.__name__}`")
        _shaped(out[Columns.ACTIONS], (len(obs), 1, 2), "With its time axis, a step's actions")
        state = out[Columns.STATE_OUT]
        _keyed(state, first, f"The state out of `_{forward.__name__}`")
        for name, value in first.items():
            _shaped(state[name], (len(obs), *value.shape), f"With a batch axis and no time axis, `{name}`")
        actions.append(out[Columns.ACTIONS].detach().clone())
    return torch.cat(actions, dim=1)


def _test_module(answer: Any) -> None:
    module, obs = answer(**_SPACES, inference_only=False), torch.randn(200, 5, 3)
    for name in ("critic", "target", "log_alpha"):
        _require(hasattr(module, name), f"The learner's module needs `self.{name}`.")
    pairs = list(zip(module.target.parameters(), module.critic.parameters(), strict=True))
    _require(all(a is not b for a, b in pairs), "`target` shares the critic's weights. Make a deep copy.")
    _require(all(_close(a, b) for a, b in pairs), "`target` should start with the same weights as `critic`.")
    _require(all(b.requires_grad > a.requires_grad for a, b in pairs), "Freeze `target`, and only `target`.")
    _require(isinstance(module.log_alpha, nn.Parameter), "`log_alpha` is learned: make it an `nn.Parameter`.")
    _require(_close(module.log_alpha.exp().sum(), 0.01), "`log_alpha` should start at the log of 0.01.")
    _require(module.get_initial_state(), "The initial state is empty, so RLlib would carry none.")
    _require(
        all(torch.is_tensor(x) and x.dtype == torch.float32 for x in module.get_initial_state().values()),
        "Make the initial state with `torch.zeros`. RLlib would take arrays too, but `play` stacks tensors.",
    )

    runner = answer(**_SPACES, inference_only=True)
    mean, log_std, _ = _parts(runner.policy(obs, torch.zeros(200, 5, 2)), "mean", "log_std", "state")
    _require(not (mean.any() or log_std.any()), "Zero the head's last layer, weights and bias, to start.")
    _require(not _roll(runner, obs, [False] * 2).any(), "`_forward_inference` should add no noise.")
    _roll(runner, obs[:1], [True, False])  # A lone env keeps its batch axis too.
    explored = _roll(runner, obs, [True] * 5)
    _require(explored.abs().max() <= 1, "An exploring action leaves [-1, 1]. Use `squash`.")
    noise = explored.atanh()
    _require(0.8 < noise.std() < 1.2, "`_forward_exploration` should act with the noise of `pink_noise`.")
    _require(
        (noise[:, 1:] * noise[:, :-1]).mean() > 0.5,
        "The noise is drawn afresh at each step. Put the new bands of `pink_noise` in the state.",
    )
    _require(not _close(noise[:, 1], noise[:, 0]), "The noise never moves. Call `pink_noise` at every step.")

    _stir(module)
    actions = _roll(module, obs, [True, False, True, False, False])
    batch = {"obs": obs, "prev_actions": nn.functional.pad(actions[:, :-1], (0, 0, 1, 0))}
    mean, log_std, _ = module.policy(*batch.values())
    _require(not _close(actions[:, 1], mean[:, 1]), "The greedy action is not squashed. Take its tanh.")
    _require(
        _close(actions[:, [1, 3, 4]], mean[:, [1, 3, 4]].tanh()),
        "The policy that acts is not the policy that is trained. The state must start at zeros, and carry "
        "the new `h`, `c` and the squashed action just taken.",
    )
    out = module.forward_train(batch)
    _keyed(out, ["actions", "log_prob"], "The result of `_forward_train`")
    _shaped(out["actions"], (200, 5, 2), "In `_forward_train`, the actions")
    _require(out["actions"].requires_grad and out["log_prob"].requires_grad, "Training needs the gradients.")
    noise, inside = (out["actions"].atanh() - mean) / log_std.exp(), (out["actions"].abs() < 0.99).all(-1)
    _require(
        0.6 < noise[inside].std() < 1.3,
        "`_forward_train` should draw fresh actions from the policy, with standard normal noise.",
    )
    _shaped(out["log_prob"], (200, 5), "`log_prob`")
    _require(
        _close(out["log_prob"][inside], build.example.squash(mean, log_std, noise)[1][inside], 1e-2),
        "`log_prob` is not the log-density of `actions`.",
    )
    _stir(module, by=3)
    log_std = module.policy(*batch.values())[1]
    _require(log_std.min() >= -5 and log_std.max() <= 2, "Keep `log_std` between -5 and 2.")


def _episode(steps: int, terminated: bool) -> dict[str, Any]:
    return {
        "obs": np.random.randn(steps + 1, 3).astype(np.float32),
        "prev_actions": np.random.uniform(-1, 1, (steps + 1, 2)).astype(np.float32),
        "rewards": 5 * np.random.randn(steps).astype(np.float32),
        "terminated": (np.arange(steps) == steps - 1) & terminated,
    }


def _test_cut_window(answer: Any) -> None:
    # Steps in the episode, start, burn-in; then the first step of the row and the number of real steps in it.
    for steps, start, burn_in, first, real in (
        (12, 5, 2, 3, 6),
        (12, 10, 2, 8, 4),
        (12, 1, 2, 0, 5),
        (12, -2, 2, 0, 2),
        (12, 3, 0, 3, 4),
        (1, 0, 3, 0, 1),
    ):
        episode = _episode(steps, terminated=True)
        want, row = build.example.cut_window(episode, start, 4, burn_in), answer(episode, start, 4, burn_in)
        case = f"With {steps} steps, `start={start}`, `window=4` and `burn_in={burn_in}`,"
        _keyed(row, want, "A row")
        for name, column in want.items():
            _shaped(row[name], column.shape, f"{case} `{name}`")
            _require(row[name].dtype == column.dtype, f"`{name}` should have the dtype {column.dtype}.")
            _require(np.isfinite(row[name]).all(), "Pad with zeros. A NaN spoils gradients, masked or not.")
        _require(_close(row["obs"][0], want["obs"][0]), f"{case} the row should begin at step {first}.")
        _require(
            _close(row["obs"][real], want["obs"][real]),
            f"{case} the observation after the last step is missing. A target needs it.",
        )
        for name in episode:
            kept = real + (len(episode[name]) > steps)
            _require(_close(row[name][:kept], want[name][:kept]), f"{case} `{name}` holds the wrong steps.")
        _require(not row["mask"][real:].any(), f"{case} the mask is True beyond the steps to train on.")
        _require(not (row["mask"] & ~want["mask"]).any(), f"{case} the mask is True on the burn-in.")
        _require(_close(row["mask"], want["mask"]), f"{case} the mask leaves out a step to train on.")


def _pieces(number: int, steps: int, end: str | None) -> list[SingleAgentEpisode]:
    """An episode as a runner gives it, 3 steps a piece. Each value is 100 * `number` plus its step."""
    piece, pieces = SingleAgentEpisode(), []
    piece.add_env_reset(np.full(3, 100.0 * number))
    for t in range(steps):
        if len(piece) == 3:
            pieces.append(piece)
            piece = piece.cut(len_lookback_buffer=1)
        code, ending = 100.0 * number + t, {end: True} if end and t == steps - 1 else {}
        piece.add_env_step(np.full(3, code + 1), np.full(2, code, np.float32), code, **ending)
    return [*pieces, piece]


def _test_replay(answer: Any) -> None:
    episodes = [_pieces(1, 14, "terminated"), _pieces(2, 5, "truncated"), _pieces(3, 2, None)]
    replay, twin = answer(1000, 0), answer(1000, 0)
    for turn in range(5):
        for piece in (pieces[turn] for pieces in episodes if turn < len(pieces)):
            replay.add(piece)
            twin.add(piece)
    _require(replay.steps == 21, f"After pieces of 21 steps in all, `steps` is {replay.steps}.")
    some = replay.sample(50, 4, 2)
    _require(_close(some["obs"], twin.sample(50, 4, 2)["obs"]), "The same seed should draw the same windows.")
    batch = replay.sample(3000, 4, 2)
    for name, like in build.example.cut_window(_episode(9, True), 3, 4, 2).items():
        _keyed(batch, [name], "A batch")
        _shaped(batch[name], (3000, *like.shape), f"For 3000 windows of 4 steps after 2, `{name}`")
        _require(batch[name].dtype == like.dtype, f"`{name}` should have the dtype {like.dtype}.")
    mask, obs, actions = batch["mask"], batch["obs"][..., 0], batch["prev_actions"][..., 0]
    here = obs[:, :-1]
    _require(mask.any(1).all(), "Some windows have no step to train on. They start too early or too late.")
    _require(
        (here // 100 == here[:, :1] // 100)[mask].all() and (obs[:, 1:] // 100 == here // 100)[mask].all(),
        "A window runs from one episode into another. Keep episodes apart, by `piece.id_`.",
    )
    _require(
        (obs[:, 1:] == here + 1)[mask].all(),
        "An observation comes twice. A piece's first observation is the last one of the piece before.",
    )
    _require((batch["rewards"] == here)[mask].all(), "`rewards[t]` should be the reward of step `t`.")
    _require(
        (actions[:, 1:] == here)[mask].all() and not actions[:, 0][obs[:, 0] % 100 == 0].any(),
        "`prev_actions[t]` should be the action that led to `obs[t]`, and zeros at an episode's start.",
    )
    ended = set(here[mask & batch["terminated"]].tolist())
    _require(204 not in ended, "A time limit is stored as a termination. Read `piece.is_terminated`.")
    _require(ended == {113}, "`terminated` should be True on the last step of a terminated episode alone.")
    _require((mask.sum(1) == 4).any(), "No window spans two pieces. Join the pieces that share an `id_`.")
    _require((mask.argmax(1) == 2)[here[:, 0] % 100 > 0].all(), "A window lacks its steps of burn-in.")
    counts = Counter(here[mask].tolist())
    middle = np.mean([counts[code] for code in range(104, 109)])
    for name, code in (("first", 100), ("last", 113)):
        _require(
            counts[code] > 0.75 * middle,
            f"An episode's {name} step is trained on too rarely. Let windows hang over that end.",
        )
    _require(
        len(counts) == 21 and all(0.75 < count / middle < 1.25 for count in counts.values()),
        "Some steps are trained on more than others. Make every window of every episode as likely.",
    )

    replay = answer(12, 0)
    for number in range(1, 6):
        for piece in _pieces(number, 5, "terminated"):
            replay.add(piece)
    batch = replay.sample(100, 4, 2)
    kept = set((batch["rewards"][batch["mask"]] // 100).tolist())
    _require(kept == {4, 5}, "With room for 12 steps, only the newest two episodes of 5 steps should stay.")
    _require(replay.steps == 10, "`steps` should go down when an episode is dropped.")
    replay = answer(4, 0)
    for number, steps in enumerate((1, 1, 1, 1, 3), 1):
        replay.add(_pieces(number, steps, "terminated")[0])
    _require(replay.steps == 4, "One piece can push out several short episodes. Drop until the rest fit.")


def _test_n_step_targets(answer: Any) -> None:
    # Rows: a full window; a termination; a time limit; burn-in and then a full window.
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]).bool()
    rewards, values, terminated = torch.randn(4, 5), 5 + torch.randn(4, 5), torch.zeros_like(mask)
    terminated[1, 2] = True
    last = mask & ~nn.functional.pad(mask[:, 1:], (0, 1))
    for n in (1, 3, 2, 8):
        given: dict[str, Any] = {"rewards": rewards, "next_values": values, "terminated": terminated}
        given |= {"mask": mask, "gamma": 0.5, "n": n}
        slips: dict[str, dict[str, Any]] = {
            "Your target bootstraps past a termination.": {"terminated": torch.zeros_like(mask)},
            "A time limit or a window's end is no termination: bootstrap there.": {"terminated": last},
            "Your target runs on into the padding. Stop where the mask ends.": {"mask": mask | True},
            "Your target holds one reward too many.": {"n": n + 1},
            "Your target holds one reward too few.": {"n": n - 1},
            "Your target is not discounted.": {"gamma": 1.0},
        }
        got, right = answer(*copy.deepcopy(given).values()), build.example.n_step_targets
        _shaped(got, (4, 5), "For 4 windows of 5 steps, the targets")
        mistakes = {message: right(**given | slip)[mask] for message, slip in slips.items()}
        expect(got[mask], right(**given)[mask], mistakes=mistakes, case=f"With n={n}, on the unmasked steps")


def _windows() -> dict[str, np.ndarray]:
    """Four rows with 2 steps of burn-in: a full one, a termination, a time limit, and an episode's start."""
    cuts = ((12, False, 4), (8, True, 6), (8, False, 5), (12, False, -1))
    rows = [build.example.cut_window(_episode(steps, ends), at, 4, 2) for steps, ends, at in cuts]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _test_losses(answer: Any) -> None:
    module = build.example.SACModule(**_SPACES)
    _stir(module)
    nn.init.constant_(module.log_alpha, math.log(0.3))
    with torch.no_grad():  # Bring the twins together, so that each is sometimes the lower.
        for critic in (module.critic, module.target):
            critic.heads[1].load_state_dict(critic.heads[0].state_dict())
            _stir(critic.heads[1], by=0.02)
    config = build.example.Settings().update_from_dict({"gamma": 0.8, "n_step": 2, "reward_scale": 0.5})
    batch = {name: torch.tensor(column) for name, column in _windows().items()}
    mask, out = batch["mask"], module.forward_train(batch)
    weights = {
        "critic": list(module.critic.parameters()),
        "actor": [*module.memory.parameters(), *module.head.parameters()],
        "alpha": [module.log_alpha],
    }
    losses = answer(module, batch, out, config)
    _keyed(losses, weights, "Your result")
    _require(all(w.requires_grad for w in weights["critic"]), "The critic is left frozen. Unfreeze it again.")
    for name in weights:
        _require(losses[name].numel() == 1, f"The {name} loss should be one number.")
        for owner, own in weights.items():
            reaches = bool(_gradient(losses[name], own).any())
            _require(reaches or owner != name, f"The {name} loss does not reach the {name}'s own weights.")
            _require(owner == name or not reaches, f"The {name} loss reaches the {owner}'s weights.")

    def unchanged(new_batch: dict, new_out: dict, message: str) -> None:
        other = answer(module, batch | new_batch, out | new_out, config)
        for name in weights:
            _require(_close(other[name], losses[name]), message.format(name))

    burn_in = mask.cumsum(1) == 0
    unchanged(
        {"rewards": batch["rewards"] + 9 * burn_in},
        {"log_prob": out["log_prob"] + 9 * nn.functional.pad(burn_in, (0, 1))},
        "Steps of burn-in count in the {} loss. Average over the steps where `mask` is True.",
    )
    longer = [
        {
            name: torch.cat([x, x[:, :3] if name != "mask" else mask[:, :3] & False], 1)
            for name, x in d.items()
        }
        for d in (batch, out)
    ]
    unchanged(longer[0], longer[1], "Padding changes the {} loss. Keep it out of the sum and the divisor.")

    def right(name: str, network: Any = module, **changes: Any) -> Tensor:
        settings = copy.copy(config)
        vars(settings).update(changes)
        rows, drawn = ({key: changes.get(key, x) for key, x in d.items()} for d in (batch, out))
        return build.example.sac_losses(network, rows, drawn, settings)[name]

    def using(part: str, hook: Any) -> Any:
        other = copy.deepcopy(module)
        getattr(other, part).register_forward_hook(lambda _, __, q: hook(q).expand_as(q))
        return other

    own_target, one_memory = copy.deepcopy(module), copy.deepcopy(module)
    own_target.target = own_target.critic
    one_memory.target.memory = one_memory.critic.memory
    last, log_prob = mask & ~nn.functional.pad(mask[:, 1:], (0, 1)), out["log_prob"]
    mistakes = {
        "The critic's target bootstraps past a termination.": right("critic", terminated=mask & False),
        "The critic's target does not bootstrap at a time limit.": right("critic", terminated=last),
        "Multiply the rewards by `config.reward_scale`.": right("critic", reward_scale=1),
        "The target should hold `config.n_step` rewards.": right("critic", n_step=1),
        "The target's values should come from `module.target`.": right("critic", own_target),
        "The target's features should come from `module.target.memory`.": right("critic", one_memory),
        "The target's values lack the entropy bonus.": right("critic", log_prob=0 * log_prob),
        "The target's entropy bonus has the wrong sign.": right("critic", log_prob=-log_prob),
        "The target should take the lower twin.": right("critic", using("target", lambda q: q.mean(0))),
        "Average the twins' squared errors, rather than add them.": 2 * right("critic"),
    }
    case = "Does step `t` go with `prev_actions[:, t + 1]` and the value at `t + 1`? For the critic loss"
    expect(losses["critic"].sum(), right("critic"), mistakes=mistakes, case=case)
    _require(
        _close(_gradient(losses["critic"], weights["critic"]), _gradient(right("critic"), weights["critic"])),
        "The critic loss has the wrong gradient. It should train the critic's memory as well as its heads.",
    )
    mistakes = {
        "The actor loss has the wrong sign. The actor should raise the soft value.": -right("actor"),
        "The actor loss lacks the entropy bonus.": right("actor", log_prob=0 * log_prob),
        "The actor's entropy bonus has the wrong sign.": right("actor", log_prob=-log_prob),
        "The actor should go by the lower twin.": right("actor", using("critic", lambda q: q.mean(0))),
    }
    expect(losses["actor"].sum(), right("actor"), mistakes=mistakes, case="For the actor loss")
    _require(
        _close(_gradient(losses["actor"], weights["actor"]), _gradient(right("actor"), weights["actor"])),
        "The actor loss has the wrong gradient. It must flow through the critic into the actions, and "
        "through `log_prob`. Freeze the critic's weights, and leave its output attached.",
    )
    for entropy in (-1.8, -2.2):
        loss = answer(module, batch, out | {"log_prob": 0 * log_prob - entropy}, config)["alpha"]
        _require(
            _gradient(loss, weights["alpha"]) * (entropy + 2) > 0,
            "With 2 action dimensions, alpha should fall while the entropy is above -2, and rise below it.",
        )


def _test_learner(answer: Any) -> None:
    config = build.example.Settings().update_from_dict({"lr": 0.01, "tau": 0.25})
    learner = answer(config=config, module_spec=RLModuleSpec(build.example.SACModule, **_SPACES))
    learner.build()
    module = learner.module[DEFAULT_MODULE_ID]
    _stir(module)
    optimizers = [optimizer for _, optimizer in learner.get_optimizers_for_module(DEFAULT_MODULE_ID)]
    trained = [weight for one in optimizers for group in one.param_groups for weight in group["params"]]
    _require(trained, "No optimizer is registered. Call `self.register_optimizer`.")
    before = copy.deepcopy(module.state_dict())
    results = learner.update(batch=MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(_windows())}, 12))
    after = module.state_dict()
    for name in (name for name in after if not name.startswith("target.")):
        moved = (after[name] - before[name]).abs().max()
        _require(moved > 0, f"`{name}` did not move. Optimize all that is trainable, on all three losses.")
        _require(_close(moved, 0.01, 1e-3), "The step is not that of Adam at the rate `config.lr`.")
    names = list(module.critic.state_dict())
    old, new, critic = (
        torch.cat([state[f"{part}.{name}"].flatten() for name in names])
        for state, part in ((before, "target"), (after, "target"), (after, "critic"))
    )
    _require(not _close(new, old), "The target critic did not move after the update.")
    _require(not _close(new, critic.lerp(old, 0.25)), "`tau` is the critic's share, not the target's.")
    _require(_close(new, old.lerp(critic, 0.25)), "Move every target weight `config.tau` of the way.")
    _keyed(results[DEFAULT_MODULE_ID], ["critic", "actor", "alpha"], "What you log under `key=module_id`")


def _test_algorithm(answer: Any) -> None:
    batches, masks = [], []

    class Counting(build.example.SACLearner):  # type: ignore[name-defined]
        def compute_losses(self, *, fwd_out: Any, batch: Any) -> Any:
            batches.append(batch[DEFAULT_MODULE_ID]["obs"])
            masks.append(batch[DEFAULT_MODULE_ID]["mask"])
            _require(
                torch.is_tensor(batches[-1]), "The learner got arrays. Wrap them in a `MultiAgentBatch`."
            )
            return super().compute_losses(fwd_out=fwd_out, batch=batch)

    settings = {"warm_up": 30, "steps_per_update": 5, "windows_per_batch": 7, "window": 3, "burn_in": 2}
    config = build.example.Settings(answer).update_from_dict(settings).learners(learner_class=Counting)
    config.env_runners(num_envs_per_env_runner=2, rollout_fragment_length=10).environment("Pendulum-v1")
    algo = config.reporting(min_sample_timesteps_per_iteration=0).debugging(seed=1).build_algo()
    try:
        _require(hasattr(algo, "replay"), "`setup` should make `self.replay`.")
        _require(getattr(algo, "learner_group", None) is not None, "Call `super().setup(config)`.")
        result = algo.train()
        _require(
            algo.replay.steps == 20, "Sample once in a training step, and add every piece to the replay."
        )
        _require(
            result.get("env_runners", {}).get("num_env_steps_sampled_lifetime") == 20,
            "RLlib has not counted the steps. Aggregate the runners' metrics, or `train()` may never return.",
        )
        _require(not batches, "It learns before the replay holds `config.warm_up` steps.")
        result = algo.train()
        _require(len(batches) == 4, f"20 new steps at 5 an update pay for 4 updates, not {len(batches)}.")
        _shaped(batches[0], (7, 6, 3), "With 7 windows of 3 steps after 2 of burn-in, `obs`")
        _require(torch.cat(masks).sum(1).max() == 3, "Give `sample` the config's `window`, then `burn_in`.")
        _require(not _close(batches[0], batches[1]), "Draw a fresh batch for each update.")
        _require(result.get("learners"), "Aggregate the learner's results under `learners`.")
        learned = algo.learner_group.get_weights()[DEFAULT_MODULE_ID]
        _require(
            all(_close(value, learned[name]) for name, value in algo.get_module().state_dict().items()),
            "The runner still has old weights. Sync them after the updates.",
        )
    finally:
        algo.stop()


build = Build(
    "rnnsac_mountaincar",
    [
        Step(
            "squash",
            _test_squash,
            [
                "`torch.distributions.Normal(mean, std).log_prob(raw)` is the density before tanh, "
                "a dimension at a time.",
                "The slope of tanh is `1 - tanh(raw) ** 2`. Subtract its log, then sum over the last axis.",
                "That log equals `2 * (log(2) - raw - softplus(-2 * raw))`, which is finite everywhere.",
            ],
        ),
        Step(
            "Memory",
            _test_memory,
            [
                "Concatenate twice on the last axis: for the LSTM's input, and to put it beside the output.",
                "`nn.LSTM` takes and gives `(h, c)`, each `[1, B, HIDDEN]`. `x[None]` adds that axis and "
                "`x[0]` takes it off. Given None, it starts from zeros.",
            ],
        ),
        Step(
            "SACModule",
            _test_module,
            [
                "The head has `2 * A` outputs, which `.chunk(2, dim=-1)` splits. Its last layer is `[-1]`.",
                "Keep four things in the state: `h`, `c`, the last action `[A]` and the bands "
                "`[A, len(NOISE_TIMES)]`. Both ways of acting must return all four.",
                "Observations and actions have a time axis of length 1, and states and noise have none. "
                "`x[:, None]` adds it and `x[:, 0]` takes it off.",
            ],
        ),
        Step(
            "cut_window",
            _test_cut_window,
            [
                "Work out two numbers, both clipped to the episode: the first step in the row, and the step "
                "after its last. A negative index would count from the end.",
                "For each column, make zeros of the full length and copy a slice to the front. For the mask, "
                "number the row's places by their steps in the episode, and compare.",
            ],
        ),
        Step(
            "Replay",
            _test_replay,
            [
                "Keep a dict from `piece.id_` to an episode's four arrays. A new episode starts as its first "
                "observation and a row of zeros for the action, and every piece then adds "
                "`len(piece)` rows to each.",
                "A dict keeps its order, so `next(iter(episodes))` is the oldest key.",
                "An episode of `n` steps has `n + window - 1` starts. Choose episodes in proportion to that "
                "with `rng.choice(..., p=...)`, then a start within each.",
            ],
        ),
        Step(
            "n_step_targets",
            _test_n_step_targets,
            [
                "Begin with `n = 1`. The discount is zero at a termination.",
                "A step's target with `n` rewards is its own reward plus the discounted target, with `n - 1` "
                "rewards, of the next step. Where that step is masked or missing, use `next_values` instead.",
            ],
        ),
        Step(
            "sac_losses",
            _test_losses,
            [
                "Features, `actions` and `log_prob` cover `T + 1` observations. `[:, :-1]` is where each "
                "step began, and `[:, 1:]` is where it led. `x[mask].mean()` averages a `[B, T]` tensor.",
                "Compute the whole target under `torch.no_grad()`, with the target's own memory. Detach "
                "alpha everywhere but in its own loss, and detach the entropy there.",
                "For the actor, call `module.critic.requires_grad_(False)`, judge the fresh actions on "
                "detached features, and then switch the gradients back on.",
            ],
        ),
        Step(
            "SACLearner",
            _test_learner,
            [
                "Filter `parameters()` by `requires_grad`, into a list that both Adam and RLlib get.",
                "Under `torch.no_grad()`, `slow.lerp_(fast, tau)` moves one weight in place.",
            ],
        ),
        Step(
            "RecurrentSAC",
            _test_algorithm,
            [
                "In order: sample, aggregate, store, return if still warming up, update in a loop, sync.",
                "`sum(map(len, pieces))` is the number of new env steps.",
            ],
        ),
    ],
)
