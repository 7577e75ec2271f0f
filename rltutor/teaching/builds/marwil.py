"""The checks and hints of build 12. Its solutions are the definitions in examples/marwil_lstm.py."""

import csv
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from torch import Tensor

from rltutor.teaching.build import Build, Step
from rltutor.teaching.exercise import Mistake, expect

Table = dict[str, Any]


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Mistake(otherwise)


def _close(a: Any, b: Any) -> bool:
    a, b = (torch.as_tensor(x).detach().double() for x in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5)


def _log(*lengths: int) -> Table:
    """Part of a log like `read_log`'s: terminated episodes with these lengths, numbered 3, 7 and so on."""
    t = torch.cat([torch.arange(length) for length in lengths])
    rows, action = len(t), torch.randint(2, t.shape)
    return {
        "episode": 4 * (t == 0).cumsum(0) - 1,
        "t": t,
        "obs": torch.randn(rows, 2),
        "next_obs": torch.randn(rows, 2),
        "action": action,
        "prev_action": torch.where(t == 0, -1, action.roll(1)),
        "action_prob": 0.3 + 0.4 * torch.rand(rows),
        "reward": 1 + torch.rand(rows),
        "terminated": t.roll(-1) == 0,
        "truncated": torch.zeros(rows, dtype=torch.bool),
        "held_out": torch.zeros(rows, dtype=torch.bool),
    }


class _Adder(TorchRLModule):
    """Remembers the sum of its inputs, from a start that is not zero. Its value is `obs[..., 0]`."""

    def setup(self) -> None:
        self.gain = torch.nn.Parameter(torch.tensor(1.0))

    def get_initial_state(self) -> dict[str, Tensor]:
        return {"total": torch.tensor([1.0, -1.0])}

    def _forward(self, batch: Table, **kwargs: Any) -> Table:
        inputs = self.gain * batch["obs"][..., :2] + batch["prev_action"][..., None]
        totals = batch["state_in"]["total"][:, None] + inputs.cumsum(1)
        return {"action_dist_inputs": 0.5 * totals.sin(), "state_out": {"total": totals[:, -1]}}

    def compute_values(self, batch: Table, embeddings: Any = None) -> Tensor:
        return self.gain * batch["obs"][..., 0]


class _Witness(gym.Env):
    """Keeps its own record of every step. Action 2 terminates, and the third step is the time limit."""

    observation_space = gym.spaces.Box(-9, 9, (3,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.episode, self.t, self.obs = -1, 0, np.zeros(3, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.episode, self.t, self.obs = self.episode + 1, 0, self.np_random.random(3, np.float32)
        return self.obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        over = self.t == 3 or (self.t > 0 and self.steps[-1]["terminated"])
        _require(not over, "You step an episode that is over. Stop when it is terminated or truncated.")
        step = {"episode": self.episode, "t": self.t, "action": int(action), "reward": self.t + action / 2}
        step |= {"terminated": action == 2, "truncated": self.t == 2, "obs": self.obs}
        self.t, self.obs = self.t + 1, self.obs + 1
        self.steps.append(step | {"next_obs": self.obs})
        return self.obs, float(step["reward"]), bool(step["terminated"]), step["truncated"], {}


def _test_write_log(write_log: Any) -> None:
    def chances(episode: int) -> np.ndarray:
        return np.array([0.7, 0.1, 0.2] if episode % 2 else [0.1, 0.75, 0.15])

    def write(seed: int) -> tuple[list[dict[str, Any]], list[dict[str, str]]]:
        env = _Witness()

        def logger(episode: int, seen: list[np.ndarray]) -> np.ndarray:
            so_far = [env.obs - (env.t - t) for t in range(env.t + 1)]
            _require(
                _close(np.array(seen), np.array(so_far)),
                "The logger should get a list of this episode's observations, from its first to the latest.",
            )
            return chances(episode)

        with tempfile.TemporaryDirectory() as folder:
            write_log(path := Path(folder) / "log.csv", env, logger, 60, seed)
            _require(path.exists(), "No file was written at `path`.")
            with open(path, newline="") as file:
                return env.steps, list(csv.DictReader(file))

    steps, rows = write(1)
    _require(len(rows) == len(steps) > 0, f"The env took {len(steps)} steps, but there are {len(rows)} rows.")

    def logged(name: str) -> np.ndarray:
        _require(name in rows[0], f"The file has no column `{name}`.")
        try:
            return np.array([row[name] for row in rows], float)
        except ValueError:
            raise Mistake(f"`{name}` should be a plain number, but is `{rows[0][name]}`.") from None

    true = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    _require(len(set(logged("episode"))) == 60, "The file should hold `episodes` episodes.")
    late = {"`obs` holds what the action led to. It should be what the logger saw.": true["next_obs"]}
    for name in ("obs", "next_obs"):
        entries = np.stack([logged(f"{name}_{i}") for i in range(3)], axis=1)
        expect(entries, true[name], mistakes=late, case=f"For `{name}`")
    done = {
        "Keep `terminated` and `truncated` apart, as the env gave them.": true["terminated"]
        | true["truncated"]
    }
    for name in ("t", "action", "reward", "terminated", "truncated"):
        expect(logged(name), true[name], mistakes=done, case=f"For `{name}`")
    probs = np.array([chances(int(episode)) for episode in logged("episode")])
    taken = probs[np.arange(len(rows)), true["action"]]
    _require(
        0.55 < np.mean(taken > 0.5) < 0.9,
        "Draw each action with the logger's probabilities. Otherwise `action_prob` is not the true one.",
    )
    other = "`action_prob` should be the probability of the action that was taken."
    wrong = {"That is a log-probability. `action_prob` is the probability itself.": np.log(taken)}
    expect(
        logged("action_prob"), taken, mistakes=wrong | {other: probs.max(axis=1)}, case="For `action_prob`"
    )
    _require(
        len(set(true["obs"][true["t"] == 0, 0])) > 50,
        "Your episodes all start alike. Do not reset with the same seed each time.",
    )
    _require(
        write(1)[1] == rows != write(2)[1],
        "`seed` should decide the file: both the env's starts and the draws of actions.",
    )


def _test_policy(policy_class: Any) -> None:
    def make(mean: list[float], std: list[float], value_scale: float) -> Any:
        return policy_class(
            observation_space=gym.spaces.Box(-np.inf, np.inf, (3,), np.float32),
            action_space=gym.spaces.Discrete(4),
            model_config={"obs_mean": mean, "obs_std": std, "value_scale": value_scale},
        )

    module = make([0.0] * 3, [1.0] * 3, 1.0)
    initial = module.get_initial_state()
    _require(
        isinstance(initial, dict) and initial and all(isinstance(x, Tensor) for x in initial.values()),
        "`get_initial_state` should return a dict of tensors.",
    )
    start = {name: torch.stack([x] * 5) for name, x in initial.items()}
    obs, prev = torch.randn(5, 6, 3), torch.randint(4, (5, 6))

    def forward(
        obs: Tensor, prev: Tensor, state: Table = start, module: Any = module
    ) -> tuple[Tensor, Table]:
        out = module.forward_train({"obs": obs, "prev_action": prev, "state_in": state})
        _require(
            isinstance(out, dict) and {"action_dist_inputs", "state_out"} <= set(out),
            "`_forward` should return a dict with `Columns.ACTION_DIST_INPUTS` and `Columns.STATE_OUT`.",
        )
        return out["action_dist_inputs"], out["state_out"]

    logits, state = forward(obs, prev)
    _require(logits.shape == (5, 6, 4), f"The logits should be [B, T, actions], not {list(logits.shape)}.")
    _require(
        not _close(logits.sum(2), torch.ones(5, 6)),
        "Those are probabilities. Logits come before the softmax.",
    )
    _require(
        {name: x.shape for name, x in state.items()} == {name: x.shape for name, x in start.items()},
        "The state that comes out should have the keys and shapes of the one that went in, with B first.",
    )
    first, middle = forward(obs[:, :2], prev[:, :2])
    _require(
        _close(torch.cat([first, forward(obs[:, 2:], prev[:, 2:], middle)[0]], 1), logits),
        "A sequence read in two parts gives other logits than when read whole. Start the LSTM from "
        "`Columns.STATE_IN`, and return the state after the last step.",
    )
    changed = obs.clone()
    changed[0, 0] += 3
    _require(
        not _close(forward(changed, prev)[0][0, 1], logits[0, 1]),
        "The logits do not depend on earlier observations, so the policy has no memory.",
    )
    after = [forward(obs, torch.full_like(prev, action))[0] for action in range(-1, 4)]
    _require(not _close(after[1], after[2]), "The logits do not depend on `prev_action`.")
    _require(
        not any(_close(after[0], other) for other in after[1:]),
        "A `prev_action` of -1 is read as a real action. It means that there was none.",
    )

    values, flat = module.compute_values({"obs": obs}), module.compute_values({"obs": obs[0]})
    _require(
        values.shape == (5, 6) and flat.shape == (6,),
        "`compute_values` should give one number for each observation: [B, T] or [N], with no last axis.",
    )
    single, end = forward(obs[:1, :1], prev[:1, :1], {name: x[:1] for name, x in start.items()})
    _require(
        single.shape == (1, 1, 4)
        and all(x.shape == start[name][:1].shape for name, x in end.items())
        and module.compute_values({"obs": obs[:1, :1]}).shape == (1, 1),
        "When B or T is 1, that axis is lost. If you use `squeeze`, tell it which axis to drop.",
    )
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    weights = list(trained.values())
    policy, critic = (torch.autograd.grad(x.sum(), weights, allow_unused=True) for x in (logits, values))
    _require(
        not any(p is not None and c is not None for p, c in zip(policy, critic, strict=True)),
        "The critic shares weights with the policy. Its loss is far larger, and would take them over.",
    )
    scaled = make([1.0, 2.0, 3.0], [2.0, 4.0, 0.5], 7.0)
    scaled.load_state_dict(trained, strict=False)
    raw = obs * torch.tensor([2.0, 4.0, 0.5]) + torch.tensor([1.0, 2.0, 3.0])
    _require(
        _close(forward(raw, prev, module=scaled)[0], logits),
        "The policy should see observations standardised by `obs_mean` and `obs_std`.",
    )
    _require(
        _close(scaled.compute_values({"obs": raw}), 7 * values),
        "The critic should see standardised observations, and multiply its output by `value_scale`.",
    )


def _test_returns(discounted_returns: Any) -> None:
    def returns(lengths: list[int], terminated: list[int], truncated: list[int]) -> Tensor:
        log = _log(*lengths) | {"reward": torch.tensor([1.0, 2.0, 4.0])}
        log |= {"terminated": torch.tensor(terminated).bool(), "truncated": torch.tensor(truncated).bool()}
        got = discounted_returns(log, torch.tensor([20.0, 40.0, 80.0]), 0.5)
        _require(isinstance(got, Tensor), "Return a tensor, with an entry for each row.")
        return got

    plain, bootstrapped = [3, 4, 4], [13, 24, 44]
    wrong = {
        "You bootstrap after a terminated step. Nothing follows one.": bootstrapped,
        "Your returns are not discounted.": [7, 6, 4],
        "Your returns are in reverse order.": plain[::-1],
    }
    case = "For rewards [1, 2, 4] with gamma 0.5"
    expect(returns([3], [0, 0, 1], [0, 0, 0]), plain, mistakes=wrong, case=f"{case}, then a termination")
    wrong = {
        "You treat a time limit as the end of the task. The future there is `next_values`.": plain,
        "`next_values` lies one step ahead, so it is discounted too.": [23, 44, 84],
    }
    case_cut = f"{case}, then a time limit with a next value of 80"
    expect(returns([3], [0, 0, 0], [0, 0, 1]), bootstrapped, mistakes=wrong, case=case_cut)
    wrong = {"A row with both flags is terminated: the task ended just as time ran out.": bootstrapped}
    expect(returns([3], [0, 0, 1], [0, 0, 1]), plain, mistakes=wrong, case=f"{case}, then both flags")
    crosses = "A return takes in the next episode's rewards. Start afresh at each episode's last row."
    case = f"{case}, in episodes of two steps and one"
    expect(returns([2, 1], [0, 1, 1], [0, 0, 0]), [2, 2, 4], mistakes={crosses: plain}, case=case)
    expect(
        returns([2, 1], [0, 0, 1], [0, 1, 0]),
        [12, 22, 4],
        mistakes={crosses: plain, f"{crosses} That goes for a truncated one too.": [13, 24, 4]},
        case=f"{case}, the first cut short with a next value of 40",
    )


def _test_windows(cut_windows: Any) -> None:
    log = {"t": _log(4, 1, 6)["t"], "row": torch.arange(1, 12), "wide": torch.randn(11, 2)}
    rows = torch.tensor([[1, 2, 3], [4, 0, 0], [5, 0, 0], [6, 7, 8], [9, 10, 11]])
    windows = cut_windows(dict(log), 3)
    _require(
        isinstance(windows, dict) and {*log, "valid"} <= set(windows),
        "Return a dict with every column of the log, whatever its name, and `valid`.",
    )
    got, valid = windows["row"], windows["valid"]
    _require(isinstance(valid, Tensor) and valid.dtype == torch.bool, "`valid` should be a tensor of bools.")
    _require(
        not any(5 in window and (4 in window or 6 in window) for window in got),
        "A window holds steps of two episodes. Each episode starts a new one.",
    )
    _require(4 in got and 5 in got, "Steps are lost. Pad an episode's last window instead of dropping it.")
    _require(valid.any(dim=1).all(), "A window holds only padding. Look at an episode that fits exactly.")
    expect(got, rows, case="For rows 1 to 11 in episodes of 4, 1 and 6 steps, with a `length` of 3")
    expect(valid, rows > 0, case="For `valid`")
    expect(windows["wide"], log["wide"][rows - 1] * (rows > 0)[..., None], case="For a column of vectors")
    _require(got.dtype == torch.int64, "Keep each column's dtype: actions must stay whole numbers.")


def _test_states(rebuild_states: Any) -> None:
    windows, module = build.example.cut_windows(_log(8, 2, 6, 10), 3), _Adder()
    got = rebuild_states(module, dict(windows))
    _require(
        isinstance(got, dict) and set(got) == {"total"},
        "Return a dict with the keys of `module.get_initial_state()`, whatever they are.",
    )
    initial, first = module.get_initial_state()["total"], windows["t"][:, :1] == 0
    gained = (windows["obs"] + windows["prev_action"][..., None]).sum(1)
    want = build.example.rebuild_states(module, windows)["total"]
    wrong = {
        "A state crosses from one episode to the next. Go back to the initial state where `t` is 0.": (
            initial + gained.cumsum(0) - gained
        ),
        "Those are the states after each window. A window needs the one before it.": want + gained,
        "Every window starts from the initial state. Hand on the state that each one ends with.": (
            initial.expand_as(want)
        ),
        "Each state has read only the window before. It should have read the episode from its start.": (
            torch.where(first, initial, initial + gained.roll(1, 0))
        ),
        "Start from `module.get_initial_state()`, which need not be zeros.": want - initial,
    }
    expect(got["total"], want, mistakes=wrong, case="For a module that adds up its inputs")
    _require(not got["total"].requires_grad, "The states carry a gradient. Use `forward_inference`.")
    short = build.example.cut_windows(_log(2, 3), 3)
    expect(rebuild_states(module, short)["total"], initial.expand(2, 2), case="For episodes of one window")


def _test_learner(learner_class: Any) -> None:
    config = build.example.OfflineConfig().rl_module(rl_module_spec=RLModuleSpec(_Adder))
    config.beta, config.max_weight = 1.5, 4.0
    spaces: dict[str, Any] = {DEFAULT_MODULE_ID: (gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2))}
    learner = config.learners(learner_class=learner_class).build_learner(spaces=spaces)

    def loss_of(batch: Table) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and its pull on each step's logit of the logged action and on its value."""
        logits, obs = (batch[name].clone().requires_grad_() for name in ("logits", "obs"))
        loss = learner.compute_loss_for_module(
            module_id=DEFAULT_MODULE_ID,
            config=config,
            batch=batch | {"obs": obs},
            fwd_out={"action_dist_inputs": logits},
        )
        _require(
            isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad,
            "Return the loss as a single number, in a tensor that carries a gradient.",
        )
        on_logits, on_obs = torch.autograd.grad(-loss, [logits, obs], materialize_grads=True)
        return loss, on_logits.gather(2, batch["action"][..., None])[..., 0], on_obs[..., 0]

    def along(a: Tensor, b: Tensor) -> bool:
        return _close(a / a.norm(), b / b.norm())

    batch = build.example.cut_windows(_log(4, 4), 4) | {"logits": torch.randn(2, 4, 2)}
    advantages = torch.tensor([[-3.0, 1.0, 0.5, 9.0], [2.0, -1.0, 4.0, 0.0]])
    batch["returns"] = batch["obs"][..., 0] + advantages
    loss, on_policy, on_critic = loss_of(batch)
    _require(
        _close(loss_of(batch | {"logits": torch.randn(2, 4, 2)})[2], on_critic),
        "The policy's loss reaches the critic through the weights, so the critic would learn to shrink "
        "them. Compute them, and their scale, without a gradient.",
    )
    _require(
        on_critic.any(), "No gradient reaches the critic. Add its loss, from values that are not detached."
    )
    _require(along(on_critic, advantages), "The critic's loss should be the squared error to `returns`.")

    weights = on_policy / (1 - batch["logits"].softmax(2).gather(2, batch["action"][..., None])[..., 0])
    scaled = advantages / advantages.square().mean().sqrt()
    for message, wrong in {
        "Your loss makes the logged actions less likely. Check its sign.": -(1.5 * scaled).exp().clamp(max=4),
        "Every step counts the same, which is plain cloning.": torch.ones(2, 4),
        "The weights have no cap. Hold them to `config.max_weight`.": (1.5 * scaled).exp(),
        "The advantages are in the reward's units. Divide by their root mean square.": (
            (1.5 * advantages).exp().clamp(max=4)
        ),
        "The weights leave out `config.beta`.": scaled.exp().clamp(max=4),
        "Steps that turned out badly count most. An advantage is return minus value.": (
            (-1.5 * scaled).exp().clamp(max=4)
        ),
    }.items():
        _require(not along(weights, wrong), message)
    _require(
        along(weights, (1.5 * scaled).exp().clamp(max=4)),
        "The steps have the wrong weights. Scale the advantages by their root mean square, multiply by "
        "`config.beta`, exponentiate, and then cap. Each weight multiplies its own step's log-probability.",
    )

    padded = {name: torch.cat([x, x.flip(0)], dim=1) for name, x in batch.items()}
    padded["valid"][:, 4:], padded["returns"][:, 4:] = False, 30.0
    padded_loss, padded_policy, _ = loss_of(padded)
    _require(
        _close(padded_loss, loss) and _close(padded_policy[:, :4], on_policy),
        "Padding changes your loss. Take each mean, the advantages' scale included, over `valid` steps.",
    )
    doubled = {name: torch.cat([x, x]) for name, x in batch.items()}
    _require(_close(loss_of(doubled)[0], loss), "Your loss grows with the batch. Take means, not sums.")
    _require(
        loss_of(batch | {"returns": batch["obs"][..., 0]})[0].isfinite(),
        "When every advantage is 0 you divide 0 by 0. Add 1e-8 to the scale.",
    )


class _Bench(Algorithm):
    """Goes between an answer and RLlib's Algorithm: it starts no Ray, and keeps the batches it is sent."""

    def __init__(self, config: Any) -> None:
        self.config, self.metrics, self._iteration = config, MetricsLogger(root=True), 0
        self.setup(config)

    def setup(self, config: Any) -> None:
        learner = SimpleNamespace(module={DEFAULT_MODULE_ID: _Adder()})
        self.learner_group = SimpleNamespace(_learner=learner, update=self._receive)
        self.sent: list[tuple[MultiAgentBatch, Any]] = []

    def _receive(self, *, batch: Any, timesteps: Any = None) -> list[Any]:
        _require(isinstance(batch, MultiAgentBatch), "`learner_group.update` takes a `MultiAgentBatch`.")
        self.sent.append((batch, timesteps))
        results = MetricsLogger()
        results.log_value("updates", 1, reduce="sum")
        return [results.reduce()]


def _test_algorithm(algorithm_class: Any) -> None:
    example = build.example
    _require(issubclass(algorithm_class, Algorithm), "`RecurrentMARWIL` should extend `Algorithm`.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        example.write_log(path, _Witness(), lambda *_: np.array([0.45, 0.45, 0.1]), 24, 0)
        log, config = example.read_log(path), example.OfflineConfig()
        config.log_path, config.seed, config.gamma, config.window_length = str(path), 0, 0.5, 2
        config.episodes_per_iteration, config.updates_per_iteration, config.windows_per_update = 8, 5, 12
        benched = type(algorithm_class.__name__, (algorithm_class, _Bench), {})
        algo = benched(config)
        _require(algo.learner_group is not None, "`setup` should begin with `super().setup(config)`.")
        for name in vars(algo).keys() - vars(_Bench(config)).keys():
            _require(not hasattr(Algorithm, name), f"`Algorithm` has a `{name}` of its own. Rename yours.")
        module, drawn = algo.learner_group._learner.module[DEFAULT_MODULE_ID], []
        for iteration in range(2):
            algo._iteration, algo.sent = iteration, []
            module.gain.data.fill_(1 + iteration)  # As if it had learned.
            _require(algo.training_step() is None, "`training_step` should return nothing.")
            drawn.append(_check_batches(algo.sent, log, module, iteration))
        _check_draws(benched, config, log)
    _require(drawn[0] != drawn[1], "Every iteration draws the same episodes.")
    _require(
        algo.metrics.peek(("learners", "updates"), default=0) == 10,
        'Pass the results of every update to `self.metrics.aggregate(results, key="learners")`.',
    )


def _check_draws(benched: type, config: Any, log: Table) -> None:
    """Start afresh at a later iteration, as after a restore, with batches so large that they miss nothing."""
    config.windows_per_update, usable = 200, len(log["episode"][~log["held_out"]].unique())
    for wanted in (usable - 2, 100):
        config.episodes_per_iteration = wanted
        algo = benched(config)
        algo._iteration = 3
        algo.training_step()
        _require(
            algo.sent[0][1] == {"num_env_steps_sampled_lifetime": 3 * config.updates_per_iteration},
            "After a checkpoint is restored your count of updates starts again, and the learning rate with "
            "it. Work the count out from `self.iteration`.",
        )
        obs = torch.cat([batch[DEFAULT_MODULE_ID]["obs"][:, 0] for batch, _ in algo.sent])
        used = len(log["episode"][(obs[:, None] - log["obs"]).abs().sum(2).argmin(1)].unique())
        _require(
            used == min(wanted, usable),
            f"With {usable} episodes to train on and an `episodes_per_iteration` of {wanted}, you used "
            f"{used}. Draw without replacement from the episode numbers that are left, which have gaps.",
        )


def _check_batches(sent: list[tuple[Any, Any]], log: Table, module: _Adder, iteration: int) -> set[int]:
    """Check one iteration's batches against the log, and return the episodes that they came from."""
    example = build.example
    _require(len(sent) == 5, f"With an `updates_per_iteration` of 5, you made {len(sent)} updates.")

    def prepare(module: _Adder, bootstrap_from: str = "next_obs") -> Table:
        values = module.compute_values({"obs": log[bootstrap_from]})
        windows = example.cut_windows(log | {"returns": example.discounted_returns(log, values, 0.5)}, 2)
        return windows | example.rebuild_states(module, windows)

    right, stale, early = prepare(module), prepare(_Adder()), prepare(module, "obs")
    old = "come from the network as it was. Work them out again in each iteration."
    seen = []
    for update, (wrapped, timesteps) in enumerate(sent):
        batch = dict(wrapped[DEFAULT_MODULE_ID])
        for name in ("obs", "prev_action", "action", "valid", "returns", "state_in"):
            _require(name in batch, f"The batch has no `{name}`.")
        _require(
            batch["valid"].shape == (12, 2),
            "A batch should hold `windows_per_update` windows of `window_length` steps.",
        )
        valid, state = batch["valid"], batch["state_in"]["total"]
        rows = (batch["obs"][:, None, 0] - right["obs"][None, :, 0]).abs().sum(2).argmin(1)
        _require(not right["held_out"][rows].any(), "You train on rows that are `held_out`.")
        _require(not batch["returns"].requires_grad, "The returns carry a gradient. Use `torch.no_grad()`.")
        for message, wrong in {
            f"The returns {old}": stale,
            "A time limit bootstraps from the value of `next_obs`, not of `obs`.": early,
        }.items():
            _require(
                _close(batch["returns"], right["returns"][rows])
                or not _close(batch["returns"], wrong["returns"][rows]),
                message,
            )
        _require(
            _close(batch["returns"], right["returns"][rows]),
            "The returns are wrong. Compute them over whole episodes, before cutting windows, with "
            "`config.gamma` and the critic's values of `next_obs`.",
        )
        if not _close(state, right["total"][rows]):
            _require(not _close(state, stale["total"][rows]), f"The states {old}")
            raise Mistake("The states do not fit their windows. Rebuild them before you draw any batch.")
        _require(wrapped.env_steps() == valid.sum(), "A batch's `env_steps` counts its `valid` steps only.")
        _require(
            timesteps == {"num_env_steps_sampled_lifetime": 5 * iteration + update},
            "`timesteps` should give the number of earlier updates, over all iterations, counted from 0.",
        )
        seen.append(rows)
    _require(not torch.equal(seen[0], seen[1]), "Every update gets the same batch. Draw a new one each time.")
    episodes = set(right["episode"][torch.cat(seen), 0].tolist())
    _require(len(episodes) <= 8, "An iteration should use only `episodes_per_iteration` episodes.")
    return episodes


def _test_estimate(estimate_value: Any) -> None:
    module, log = _Adder().requires_grad_(False), _log(3, 1, 45, 6)
    whole = build.example.cut_windows(log, 45)
    start = build.example.rebuild_states(module, whole)
    probs = module.forward_inference(whole | {"state_in": start})["action_dist_inputs"].softmax(2)
    valid, rewards = whole["valid"], whole["reward"]
    ratios = torch.where(valid, probs.gather(2, whole["action"][..., None])[..., 0] / whole["action_prob"], 1)
    weights = ratios.cumprod(1)

    def value(weights: Tensor, gamma: float = 0.97) -> Tensor:
        return (gamma ** torch.arange(45) * (weights * rewards).sum(0) / weights.sum(0)).sum()

    got = estimate_value(_Adder(), log | {"episode": log["episode"] // 4}, 0.97)
    _require(isinstance(got, tuple) and len(got) == 2, "Return two things: the value and the sample sizes.")
    earlier = weights / ratios
    wrong = {
        "That is the logger's own value. Weigh each episode by its ratios.": value(torch.ones(4, 45)),
        "Each step is weighed by its own ratio alone. It needs those of all earlier steps too.": value(
            ratios
        ),
        "A reward's weight should include the ratio of the action that earned it.": value(earlier),
        "A reward's weight should leave out the actions that came after it.": value(weights[:, -1:]),
        "The ratio is upside down. The policy's probability goes on top.": value(1 / weights),
        "Episodes that have ended drop out of your mean, as if the policy never failed. They keep their "
        "weight, and earn 0.": value(weights * valid),
        "The rewards are not discounted.": value(weights, 1.0),
        "Divide each step's weights by their sum, not by the number of episodes.": (
            (0.97 ** torch.arange(45) * (weights * rewards).mean(0)).sum()
        ),
    }
    case = "For episodes of 3, 1, 45 and 6 steps and a policy that remembers them from the start"
    expect(got[0], value(weights), mistakes=wrong, case=case)
    _require(isinstance(got[1], Tensor), "The sample sizes should be a tensor, with an entry for each step.")
    expect(got[1], weights.sum(0) ** 2 / weights.square().sum(0), case="For the sample sizes")
    _require(not got[1].requires_grad, "The sample sizes carry a gradient. Use `forward_inference`.")
    _require(
        _close(estimate_value(module, dict(log), 0.97)[0], got[0]),
        "Your value changes when the episodes are numbered 3, 7, 11 and 15, as held-out ones are. Do not "
        "use an episode's number as its row.",
    )
    long = _log(400, 400) | {"action_prob": torch.full((800,), 0.01)}
    _require(
        np.isfinite(float(estimate_value(module, long, 0.97)[0])),
        "On long episodes your products overflow. Add logarithms, and normalise them with a softmax.",
    )


build = Build(
    "marwil_lstm",
    [
        Step(
            "write_log",
            _test_write_log,
            hints=[
                "Keep a list `seen` for each episode. Build the row after `env.step`, but before you append "
                "the new observation: `seen[-1]` is then `obs`, and `len(seen) - 1` is `t`.",
                "One `np.random.default_rng(seed)` can give both a seed for each reset, as an `int`, and "
                "each action, with `rng.choice(len(probs), p=probs)`.",
            ],
        ),
        Step(
            "LSTMPolicy",
            _test_policy,
            hints=[
                "`nn.functional.one_hot(prev_action + 1, actions + 1)` gives -1 a place of its own.",
                "`nn.LSTM(..., batch_first=True)` takes `[B, T, inputs]`, but its `h` and `c` are still "
                "`[1, B, width]`. Add that axis on the way in, and drop it on the way out.",
            ],
        ),
        Step(
            "discounted_returns",
            _test_returns,
            hints=[
                "Go through the rows backwards, carrying the return of the row after.",
                "At a row with a flag, what you are carrying belongs to another episode. Replace it before "
                "you add the reward.",
            ],
        ),
        Step(
            "cut_windows",
            _test_windows,
            hints=[
                "Each row needs two numbers: its window, and its place in that window. Both follow from `t`.",
                "A window begins wherever `t % length` is 0, so `cumsum` can number them. Make each column's "
                "zeros with `column.new_zeros(...)`, and fill them with one indexed assignment.",
            ],
        ),
        Step(
            "rebuild_states",
            _test_states,
            hints=[
                "Give every window the initial state, then correct those whose first `t` is not 0.",
                "The window before row `i` is row `i - 1`. Correct all the second windows in one forward "
                "call, then all the third ones. `take` picks their rows, states included.",
            ],
        ),
        Step(
            "MARWILLearner",
            _test_learner,
            hints=[
                'Index the log-probabilities and the advantages with `batch["valid"]` first. Plain means '
                "then leave the padding out.",
                "You need the advantages twice: with a gradient for the critic, and without for the weights.",
            ],
        ),
        Step(
            "RecurrentMARWIL",
            _test_algorithm,
            hints=[
                "Follow the pseudocode at the top. Shuffle the episode numbers, keep the first few, and "
                "pick their rows with `take` and `np.isin`.",
                "Add `returns` to the flat table, so that `cut_windows` cuts it too. Add the states to the "
                "windows, so that `take` picks them too.",
            ],
        ),
        Step(
            "estimate_value",
            _test_estimate,
            hints=[
                "Get the log-probabilities as in training: windows, their states, one forward call. "
                "Indexing with `valid` puts them back in the log's order.",
                "`cut_windows` with the longest episode's length gives a row for each episode. A log ratio "
                "and a reward of 0 are just what an ended episode needs. Sum along time, and take a "
                "softmax across episodes.",
            ],
        ),
    ],
)
