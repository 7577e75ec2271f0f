"""Checks and hints for build 10. The solutions are the definitions in examples/maml_cartpole.py."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.sample_batch import SampleBatch
from torch import Tensor

from rltutor.teaching.build import Build, Step
from rltutor.teaching.exercise import Mistake, expect

Tensors = dict[str, Tensor]
EPISODE_COLUMNS = ("obs", "actions", "logp", "rewards", "valid")
STEP_COLUMNS = ("obs", "actions", "logp", "advantages")


def _spaces(size: int = 2, actions: int = 3) -> dict[str, Any]:
    return {
        "observation_space": gym.spaces.Box(-np.inf, np.inf, (size,), np.float32),
        "action_space": gym.spaces.Discrete(actions),
    }


def _policy() -> Any:
    return build.example.Policy(**_spaces(), model_config={})


def _shaken(module: Any, size: float = 0.2) -> Tensors:
    """Weights for `module` that are not its own."""
    return {
        name: (w.detach() + size * torch.randn_like(w)).requires_grad_() for name, w in _own(module).items()
    }


def _own(module: Any) -> Tensors:
    return dict(module.named_parameters())


def _flat(tensors: Tensors, names: Any) -> Tensor:
    return torch.cat([tensors[name].flatten() for name in names])


def _gradient(value: Tensor, weights: Tensors) -> Tensor:
    """The gradient of `value` as one vector, with zeros for the weights that it does not reach."""
    if not value.requires_grad:
        return torch.zeros_like(_flat(weights, weights))
    parts = torch.autograd.grad(value, list(weights.values()), retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def _same(got: Tensor, want: Tensor, rtol: float = 1e-3) -> bool:
    return got.shape == want.shape and bool((got - want).norm() <= rtol * want.norm() + 1e-6)


def _need_tensors(got: Any, names: Any, what: str) -> None:
    if not isinstance(got, Mapping):
        raise Mistake(f"{what} should be a dict, but is of type `{type(got).__name__}`.")
    for name in names:
        if not isinstance(got.get(name), Tensor):
            raise Mistake(f"{what} should have a torch tensor under `{name}`.")


@torch.no_grad()
def _logp(module: Any, weights: Tensors, steps: Tensors) -> Tensor:
    logits = module.logits(weights, steps["obs"])
    return torch.distributions.Categorical(logits=logits).log_prob(steps["actions"])


def _steps(module: Any, played_with: Tensors, count: int) -> Tensors:
    steps = {"obs": torch.randn(count, 2), "actions": torch.randint(3, (count,))}
    return steps | {"logp": _logp(module, played_with, steps), "advantages": torch.randn(count)}


def _test_policy(answer: Any) -> None:
    for size, actions in ((3, 5), (7, 2)):
        module, twin = (answer(**_spaces(size, actions), model_config={}) for _ in range(2))
        if not _own(module):
            raise Mistake("The module has no parameters. Torch does not look inside a plain list of layers.")
        obs = torch.randn(4, size)
        try:
            logits = module.logits(_own(module), obs)
        except RuntimeError as error:
            raise Mistake(
                f"`logits` fails on observations of size {size}. Does the input size come from "
                f"`self.observation_space`, and is each matrix the right way round? Torch said: {error}"
            ) from None
        if logits.shape != (4, actions):
            raise Mistake(
                f"With {actions} actions, 4 observations gave logits of shape {list(logits.shape)}."
            )
        if any(w.ndim == 2 and w.square().mean() * min(w.shape) > 9 for w in module.parameters()):
            raise Mistake("The first weights are so large that tanh saturates. Divide them by √inputs.")
        if logits.softmax(-1).max() > 1.1 / actions:
            raise Mistake("The new policy already prefers some actions. Start the last layer near zero.")

        tasks = [_shaken(module) for _ in range(4)]
        twin.load_state_dict(tasks[0], strict=False)
        logits = module.logits(tasks[0], obs)
        if not _same(logits, twin.logits(_own(twin), obs)):
            raise Mistake("`logits` uses some of the module's own weights. Use only those that it is given.")
        if not _gradient(logits.square().sum(), tasks[0]).any():
            raise Mistake(
                "No gradient reaches the weights that `logits` is given. Do not copy or detach them."
            )
        if _same(logits.exp().sum(-1), torch.ones(4)) or _same(logits.sum(-1), torch.ones(4)):
            raise Mistake("Return the logits as they are, before any softmax.")
        if _same(logits + module.logits(tasks[0], -obs), 2 * module.logits(tasks[0], 0 * obs)):
            raise Mistake("The network is linear. Put a tanh between its layers.")
        first, second = (_gradient(row[0], _own(module)) for row in module.logits(_own(module), obs[:2]))
        if _same(first, second):
            raise Mistake(
                "The new policy's gradient is the same for every observation, so it could never tell them "
                "apart. The hidden layers must start with random weights, not zeros."
            )

        stacked = {name: torch.stack([weights[name] for weights in tasks]) for name in tasks[0]}
        for rows in (4, 1, 6):  # As many rows as tasks comes first: there a wrong broadcast raises nothing.
            many = torch.randn(4, rows, size)
            apart = torch.stack([module.logits(weights, x) for weights, x in zip(tasks, many, strict=True)])
            if not _same(module.logits(stacked, many), apart):
                raise Mistake("With a task axis, tasks get mixed up. Does each bias line up with its task?")

        out = twin.forward_inference({Columns.OBS: obs})
        _need_tensors(out, [Columns.ACTION_DIST_INPUTS], "What `_forward` returns")
        if not _same(out[Columns.ACTION_DIST_INPUTS], logits):
            raise Mistake("`_forward` should give the logits of the module's own weights.")


class _Countdown(gym.Env):
    """Ends after `length` steps, and keeps what it showed, was told and paid."""

    observation_space, action_space = _spaces().values()

    def __init__(self, length: int) -> None:
        self.length = length
        self.log: dict[str, list[Any]] = {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            raise Mistake("Reset without a seed. The runner has seeded each env, once.")
        self.log = {"obs": [np.array([self.length / 50, 0], np.float32)], "actions": [], "rewards": []}
        return self.log["obs"][0].copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.log:
            raise Mistake("An env was stepped before it was reset.")
        time = len(self.log["actions"]) + 1
        if time > self.length:
            how = "truncated" if self.length % 2 else "terminated"
            raise Mistake(f"An env was stepped again after it said `{how}`.")
        if isinstance(action, Tensor) or not self.action_space.contains(action):
            raise Mistake(f"An env wants its action as a plain integer, but got `{action!r}`.")
        self.log["obs"].append(np.array([self.length / 50, time / 50], np.float32))
        self.log["actions"].append(int(action))
        self.log["rewards"].append(time + int(action) / 4)
        over, odd = time == self.length, self.length % 2 == 1
        return self.log["obs"][-1].copy(), self.log["rewards"][-1], over and not odd, over and odd, {}


def _test_play(answer: Any) -> None:
    module, lengths = _policy(), [[1, 150, 41], [120, 2, 75]]
    weights, envs = [_shaken(module) for _ in lengths], [[_Countdown(n) for n in row] for row in lengths]
    played = answer(module, weights, envs)
    if not isinstance(played, Sequence) or len(played) != 2:
        raise Mistake("Return a list with one dict for each task.")
    greedy = []
    for episodes, own, row in zip(played, weights, envs, strict=True):
        _need_tensors(episodes, EPISODE_COLUMNS, "A task's result")
        valid = episodes["valid"]
        if valid.dtype != torch.bool or episodes["actions"].dtype != torch.int64:
            raise Mistake("`valid` should be bool, and `actions` int64.")
        if any(episodes[name].dtype != torch.float32 for name in ("obs", "logp", "rewards")):
            raise Mistake("`obs`, `logp` and `rewards` should be float32.")
        if (
            valid.ndim != 2
            or len(valid) != 3
            or any(episodes[n].shape[:2] != valid.shape for n in EPISODE_COLUMNS)
        ):
            raise Mistake("Every column of a task should start with the axes `[episodes, time]`.")
        if episodes["logp"].requires_grad:
            raise Mistake("`logp` is a record of the past, and must carry no gradient. Use `torch.no_grad`.")
        for index, env in enumerate(row):
            if len(env.log.get("actions", [])) != env.length:
                raise Mistake("An episode was left unfinished. Go on until the last one has ended.")
            if not torch.equal(valid[index], torch.arange(valid.shape[1]) < env.length):
                raise Mistake(
                    "`valid` should be True on each real step, the last included, and False on padding."
                )
            steps = {name: episodes[name][index, : env.length] for name in EPISODE_COLUMNS}
            if not _same(steps["obs"], torch.tensor(np.array(env.log["obs"][:-1])), 1e-5):
                raise Mistake(
                    "`obs` should be what the policy saw before each action. Did you store the next "
                    "observation, or an array that you later wrote over?"
                )
            for name in ("actions", "rewards"):
                expect(steps[name], env.log[name], case=f"Under `{name}`")
            if not _same(steps["logp"], _logp(module, own, steps)):
                raise Mistake(
                    "`logp` should be the log-probability of the action, under that task's weights."
                )
            with torch.no_grad():  # Autograd refuses what was made under `torch.inference_mode`.
                greedy.append(steps["actions"] == module.logits(own, steps["obs"]).argmax(-1))
    if torch.cat(greedy).all():
        raise Mistake("The actions are greedy. A policy gradient needs them drawn from the softmax.")

    lopsided = {name: torch.zeros_like(w) for name, w in _own(module).items()}
    odds = torch.tensor([0.7, 0.25, 0.05])
    lopsided[list(lopsided)[-1]] = odds.log()  # The last bias.
    (episodes,) = answer(module, [lopsided], [[_Countdown(30) for _ in range(60)]])
    if (episodes["actions"][episodes["valid"]].bincount(minlength=3) / 1800 - odds).abs().max() > 0.05:
        raise Mistake(
            "The actions do not come up as often as the softmax of the logits says that they should."
        )


def _padded(lengths: Sequence[int], width: int) -> Tensors:
    shape = (len(lengths), width)
    return {
        "obs": torch.randn(*shape, 2),
        "actions": torch.randint(3, shape),
        "logp": -torch.rand(shape),
        "rewards": 1 + torch.rand(shape),
        "valid": torch.arange(width) < torch.tensor(lengths)[:, None],
    }


def _test_to_steps(answer: Any) -> None:
    def in_order(function: Any, episodes: Tensors, gamma: float = 0.9) -> Tensors:
        steps = function({name: column.clone() for name, column in episodes.items()}, gamma)
        _need_tensors(steps, STEP_COLUMNS, "The result")
        rows = int(episodes["valid"].sum())
        if steps["obs"].shape != (rows, 2) or any(steps[name].shape != (rows,) for name in STEP_COLUMNS[1:]):
            raise Mistake(
                f"There are {rows} real steps, so every column should have {rows} rows, and no padding."
            )
        return {name: steps[name][steps["obs"][:, 0].argsort()] for name in STEP_COLUMNS}

    episodes, reference = _padded([30, 1, 12, 21], 32), build.example.to_steps
    got, want = in_order(answer, episodes), in_order(reference, episodes)
    if not all(torch.equal(got[name], want[name]) for name in STEP_COLUMNS[:3]):
        raise Mistake("`obs`, `actions` and `logp` should be those of the real steps, row for row.")
    advantages, valid = got["advantages"].float(), episodes["valid"]
    repadded = episodes | {"rewards": episodes["rewards"].where(valid, 50)}
    if not _same(in_order(answer, repadded)["advantages"].float(), advantages):
        raise Mistake("Rewards on the padding change the advantages. Set them to 0 before you add them up.")
    narrower = {name: column[:, :30] for name, column in episodes.items()}
    if not _same(in_order(answer, narrower)["advantages"].float(), advantages):
        raise Mistake("The amount of padding changes the advantages. Fit and scale over the real steps only.")
    if abs(advantages.mean()) > 1e-3 or abs(advantages.std() - 1) > 0.02:
        raise Mistake("Scale the advantages to mean 0 and standard deviation 1, over the task's real steps.")
    if not _same(advantages, want["advantages"], 0.02):
        for gamma, message in (
            (1, "The returns are not discounted."),
            (0, "A return needs the later rewards too."),
        ):
            if _same(advantages, in_order(reference, episodes, gamma)["advantages"], 0.02):
                raise Mistake(message)
        raise Mistake(
            "The advantages are not the returns less the baseline. Does each return run from its step to the "
            "end of its episode, and does `time` start again at 0 in each episode?"
        )
    kept = {name: column.clone() for name, column in episodes.items()}
    answer(episodes, 0.9)
    if episodes.keys() != kept.keys() or not all(torch.equal(episodes[name], kept[name]) for name in kept):
        raise Mistake("Your function changes `episodes`, which are used again. Work on a copy.")
    alike = _padded([1, 1], 1) | {"rewards": torch.ones(2, 1)}
    if not in_order(answer, alike)["advantages"].isfinite().all():
        raise Mistake("When all returns are equal, the advantages are NaN. Add 1e-6 to the divisor.")


def _test_ratios(answer: Any) -> None:
    module = _policy()
    weights, steps = _shaken(module), _steps(module, _shaken(module), 6)
    got, want = answer(module, weights, steps), build.example.ratios(module, weights, steps)
    mistakes = {
        "That is the logarithm of the ratio.": want.log(),
        "That is the log-probability, not the ratio.": _logp(module, weights, steps),
        "The ratio is upside down.": 1 / want,
        "Divide by the probability that the action had when it was played.": want * steps["logp"].exp(),
        "Compare with the recorded `logp`, not with a detached copy of the new one.": torch.ones(6),
        "Use the weights that you are given.": build.example.ratios(module, _own(module), steps),
    }
    expect(got, want, mistakes=mistakes)
    if not _same(_gradient(got.sum(), weights), _gradient(want.sum(), weights)):
        raise Mistake("The values are right, but their gradient is not. Is something detached?")


def _test_inner_step(answer: Any) -> None:
    module, lr, reference = _policy(), 0.7, build.example.inner_step
    weights = _shaken(module)
    start, fresh = _flat(weights, weights).detach(), _steps(module, weights, 20)

    def change(function: Any, steps: Tensors) -> Tensor:
        adapted = function(module, weights, steps, lr)
        if not torch.equal(_flat(weights, weights), start):
            raise Mistake("The step writes over `weights`, which the next task needs. Return new tensors.")
        _need_tensors(adapted, weights, "The result")
        return _flat(adapted, weights) - start

    got, want = change(answer, fresh), change(reference, fresh)
    if any(w.grad is not None for w in [*weights.values(), *module.parameters()]):
        raise Mistake("`backward` leaves the inner gradient in `.grad`. Use `torch.autograd.grad`.")
    if not _same(got, want):
        for factor, message in (
            (-1, "The step goes downhill. The objective is a return, so go up."),
            (20, "Take the mean over the steps, not the sum."),
            (1 / lr, "The step does not use `lr`."),
        ):
            if _same(got, factor * want):
                raise Mistake(message)
        raise Mistake("The new weights are not one step up the mean of ratio times advantage.")

    direction = torch.randn_like(start)
    slope = _gradient(got @ direction, weights)
    if not slope.any():
        raise Mistake("The new weights are cut off from the old ones, so the outer step could learn nothing.")
    if _same(slope, direction):
        raise Mistake(
            "The new weights are right, but autograd takes the inner gradient for a constant. That is "
            "first-order MAML. Ask for the gradient with `create_graph=True`."
        )
    stale = fresh | {"logp": fresh["logp"] + 0.3 * torch.randn(20)}
    if _same(change(answer, stale), want):
        raise Mistake(
            "The step ignores the recorded `logp`. Is the log-probability in place of the ratio? It has the "
            "same slope at the weights that played, but another curvature, and MAML differentiates twice."
        )
    if not _same(slope, _gradient(want @ direction, weights)):
        raise Mistake("The new weights are right, but their derivative is not. Is something detached?")


def _test_learner(answer: Any) -> None:
    example = build.example
    config = example.MAMLConfig().update_from_dict(
        {"inner_lr": 0.4, "clip_param": 0.2, "tasks_per_iteration": 3, "seed": None}
    )
    spec = RLModuleSpec(example.Policy, **_spaces(), model_config={})
    learner = answer(config=config, module_spec=spec.as_multi_rl_module_spec())
    learner.build()
    module = learner.module[DEFAULT_MODULE_ID]
    module.load_state_dict(_shaken(module))
    parts = [
        _steps(module, _shaken(module, 0.05), count)
        | {"task": torch.full((count,), task), "adapted": torch.full((count,), adapted)}
        for adapted, counts in ((False, (9, 30, 14)), (True, (25, 6, 12)))
        for task, count in enumerate(counts)
    ]
    rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def loss(owner: Any, columns: Tensors = rows, **settings: float) -> Tensor:
        return owner.compute_loss_for_module(
            learner,
            module_id=DEFAULT_MODULE_ID,
            config=config.copy(copy_frozen=False).update_from_dict(settings),
            batch=SampleBatch(dict(columns)),
            fwd_out={},
        )

    got, reference = loss(answer), partial(loss, example.MAMLLearner)
    want = reference()
    each = [reference({name: column[rows["task"] == i] for name, column in rows.items()}) for i in range(3)]
    clamped = []
    for before, after in zip(parts[:3], parts[3:], strict=True):
        ratio = example.ratios(module, example.inner_step(module, _own(module), before, 0.4), after)
        clamped.append((ratio.clamp(0.8, 1.2) * after["advantages"]).mean())
    mistakes = {
        "RLlib minimises the loss, so return minus the objective.": -want,
        "Take the mean over the tasks, not the sum.": 3 * want,
        "The outer objective is taken at the module's own weights. Adapt them first.": reference(inner_lr=0),
        "The ratio is not clipped.": reference(clip_param=1e9),
        "Each row earns the lesser of two terms, not always the clamped one.": -torch.stack(clamped).mean(),
        "The two rounds are swapped.": reference(rows | {"adapted": ~rows["adapted"]}),
        "All tasks share one inner step. Each needs its own.": reference(rows | {"task": 0 * rows["task"]}),
        "Long tasks count for more. Take each task's mean first.": (25 * each[0] + 6 * each[1] + 12 * each[2])
        / 43,
    }
    expect(got, want, mistakes=mistakes, case="On a batch of three tasks")
    if not isinstance(got, Tensor) or not got.requires_grad:
        raise Mistake(
            "The loss has no gradient. Keep it a tensor all the way, with `torch.stack` for a list."
        )
    if not _same(_gradient(got, _own(module)), _gradient(want, _own(module))):
        raise Mistake(
            "The loss is right, but its gradient is not the second-order one. Start the inner step from the "
            "module's own parameters, and detach nothing."
        )


class _Runner:
    def __init__(self) -> None:
        self.tasks: list[Any] = []

    def play_tasks(self, tasks: Sequence[Any], weights: Sequence[Tensors], episodes: int) -> list[Any]:
        if not len(tasks):
            raise Mistake("A runner was sent no tasks. With more runners than tasks, leave some out.")
        if [each["w"].item() for each in weights] != [task["id"] for task in tasks]:
            raise Mistake("A runner was sent tasks with weights that belong to other tasks.")
        self.tasks += list(tasks)
        return [{"task": task["id"], "episodes": episodes} for task in tasks]


class _Group:
    """What a reader may use of an EnvRunnerGroup, without its processes."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.local_env_runner, self.remote = _Runner(), {i: _Runner() for i in ids}

    def healthy_worker_ids(self) -> list[int]:
        return list(self.remote)

    def num_healthy_remote_workers(self) -> int:
        return len(self.remote)

    healthy_env_runner_ids = healthy_worker_ids
    num_healthy_remote_env_runners = num_healthy_remote_workers

    def foreach_env_runner(
        self, func: Any, *, kwargs: Any = None, local_env_runner: bool = True, remote_worker_ids: Any = None
    ) -> list[Any]:
        if local_env_runner and self.remote:
            raise Mistake("Pass `local_env_runner=False`, or RLlib calls the driver's runner too.")
        if local_env_runner:
            return [func(self.local_env_runner)]
        ids = list(remote_worker_ids or self.remote)
        if not isinstance(func, list):
            func = [func] * len(ids)
        if len(func) != len(ids) or not set(ids) <= set(self.remote):
            raise Mistake("Pass one function for each of `remote_worker_ids`, and only ids that are healthy.")
        if not isinstance(kwargs, list):
            kwargs = [kwargs or {}] * len(ids)
        calls = [getattr(_Runner, f) if isinstance(f, str) else f for f in func]
        return [f(self.remote[i], **options) for f, i, options in zip(calls, ids, kwargs, strict=True)]


def _test_play_on_runners(answer: Any) -> None:
    for count, ids in ((4, []), (4, [1, 2]), (7, [1, 2, 3]), (2, [1, 2, 3]), (5, [1, 3, 4, 6])):
        group, case = _Group(ids), f"With {count} tasks and {len(ids)} remote runners"
        weights = [{"w": torch.tensor(float(i), requires_grad=True)} for i in range(count)]
        got = answer(group, [{"id": i} for i in range(count)], weights, 6)
        runners = [group.local_env_runner, *group.remote.values()]
        if sorted(task["id"] for runner in runners for task in runner.tasks) != list(range(count)):
            raise Mistake(
                f"{case}, not every task is played exactly once. Is a remainder dropped, or do lambdas made "
                "in a loop all see its last share?"
            )
        if got != [{"task": i, "episodes": 6} for i in range(count)]:
            raise Mistake(f"{case}, the result is not one flat list of what was played, in the tasks' order.")
        shares = [len(runner.tasks) for runner in group.remote.values()]
        if shares and (sum(shares) < count or max(shares) - min(shares) > 1):
            raise Mistake(
                f"{case}, their shares are {shares}. Give them all the tasks, as evenly as you can."
            )


def _test_maml(answer: Any) -> None:
    settings = {"tasks_per_iteration": 3, "inner_episodes": 8, "outer_episodes": 2, "num_epochs": 2}
    config = answer.get_default_config().environment(build.example.GearedCart)
    algo = config.update_from_dict(settings | {"inner_lr": 0.6, "gamma": 0.7}).build_algo()
    rounds: list[dict[str, Any]] = []
    play_tasks, group = algo.env_runner.play_tasks, algo.learner_group

    def watched(tasks: Sequence[Any], weights: Sequence[Tensors], episodes: int) -> list[Tensors]:
        copies = [{name: w.detach().clone() for name, w in each.items()} for each in weights]
        played = play_tasks(tasks, weights, episodes)
        rounds.append({"tasks": list(tasks), "weights": copies, "episodes": episodes, "played": played})
        return played

    algo.env_runner.play_tasks, group.update = watched, mock.Mock(wraps=group.update)
    try:
        _check_adapt(algo, rounds)
        _check_training(algo, rounds, group.update)
    finally:
        algo.stop()


def _check_adapt(algo: Any, rounds: list[dict[str, Any]]) -> None:
    example, module = build.example, algo.get_module()
    start = _flat(_own(module), _own(module)).detach()
    try:
        result = algo.adapt([20.0, 9.0])
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise Mistake(
            "`inner_step` needs gradients. Give it `dict(module.named_parameters())`, not a `state_dict` or "
            "a detached copy, and do not call it under `torch.no_grad`."
        ) from None
    if [(each["tasks"], each["episodes"]) for each in rounds] != [([20.0, 9.0], 8), ([20.0, 9.0], 2)]:
        raise Mistake("`adapt` should play its tasks twice: for `inner_episodes`, then for `outer_episodes`.")
    if not isinstance(result, Sequence) or len(result) != 3:
        raise Mistake("`adapt` should return three lists: the weights, and the episodes before and after.")
    moved = partial(_moved, start, _own(module))
    if moved(_own(module)).any() or any(moved(weights).any() for weights in rounds[0]["weights"]):
        raise Mistake(
            "The first round is played with the module's own weights, which `adapt` must not change."
        )
    for task, episodes in enumerate(rounds[0]["played"]):
        want = moved(example.inner_step(module, _own(module), example.to_steps(episodes, 0.7), 0.6))
        if not _same(moved(rounds[1]["weights"][task]), want, 0.05):
            raise Mistake(
                "Each task's second round needs the weights after an inner step on that task's first round, "
                "with the config's `gamma` and `inner_lr`."
            )
        if "valid" in result[0][task] or not _same(moved(result[0][task]), want, 0.05):
            raise Mistake("`adapt` should return the adapted weights first.")
    if [len(played[0].get("valid", ())) for played in result[1:]] != [8, 2]:
        raise Mistake("After the weights, `adapt` should return the episodes as played: before, then after.")


def _moved(start: Tensor, names: Any, weights: Tensors) -> Tensor:
    return _flat(weights, names).detach() - start


def _check_training(algo: Any, rounds: list[dict[str, Any]], update: mock.Mock) -> None:
    example, drawn, total = build.example, [], 0
    for _ in range(2):
        rounds.clear()
        update.reset_mock()
        metrics = algo.train().get("env_runners", {})
        if [len(each["tasks"]) for each in rounds] != [3, 3]:
            raise Mistake("`training_step` should adapt once, to `tasks_per_iteration` tasks.")
        if rounds[0]["tasks"] in drawn:
            raise Mistake("Every iteration draws the same tasks. Add `self.iteration` to the seed.")
        drawn.append(rounds[0]["tasks"])
        if sum(call.kwargs.get("num_epochs", 1) for call in update.call_args_list) != 2:
            raise Mistake("The learner should take `config.num_epochs` steps on the batch.")
        batch = update.call_args.kwargs["batch"]
        _check_batch(batch if isinstance(batch, SampleBatch) else batch[DEFAULT_MODULE_ID], rounds)
        learned = algo.learner_group.get_weights()[DEFAULT_MODULE_ID]
        if not all(np.array_equal(w.detach(), learned[name]) for name, w in _own(algo.get_module()).items()):
            raise Mistake("The runner still has the old weights. Call `sync_weights` after the update.")
        total += sum(int(task["valid"].sum()) for each in rounds for task in each["played"])
        for name, want, meaning in (
            ("return_before", example.mean_return(rounds[0]["played"]), "first round's mean return"),
            ("episode_return_mean", example.mean_return(rounds[1]["played"]), "second round's mean return"),
            (example.STEPS, total, "real steps of both rounds, summed over all iterations"),
        ):
            if not np.isclose(metrics.get(name, np.nan), want):
                raise Mistake(f'`train()["env_runners"]["{name}"]` should be the {meaning}.')


def _check_batch(batch: SampleBatch, rounds: list[dict[str, Any]]) -> None:
    _need_tensors(batch, [*STEP_COLUMNS, "task", "adapted"], "The learner's batch")
    if batch["adapted"].dtype != torch.bool:
        raise Mistake("The batch's `adapted` should be bool.")
    for adapted, each in zip((False, True), rounds, strict=True):
        for task, episodes in enumerate(each["played"]):
            rows = (batch["task"] == task) & (batch["adapted"] == adapted)
            want = build.example.to_steps(episodes, 0.7)
            if not torch.equal(batch["obs"][rows][:, 0].sort().values, want["obs"][:, 0].sort().values):
                raise Mistake(
                    "The batch should hold each real step once, under its own `task` and `adapted`."
                )
            scale = batch["advantages"][rows].std() / want["advantages"].std().clamp(min=1e-6)
            if not _same(
                batch["advantages"][rows].sort().values, scale * want["advantages"].sort().values, 0.02
            ):
                raise Mistake("The advantages should come from `to_steps`, for each task and round apart.")


build = Build(
    "maml_cartpole",
    [
        Step(
            "Policy",
            _test_policy,
            [
                "Keep the layers in an `nn.ModuleList` called `layers`. Their weights are then named "
                "`layers.0.weight`, `layers.0.bias`, and so on. `logits` looks them up, and never calls a "
                "layer.",
                "A layer's matrix is `[out, in]`. `.mT` swaps the last two axes, and `@` treats any axes "
                "before those as a batch. A stacked bias is `[tasks, out]`, and needs an axis for the rows "
                "in between.",
            ],
        ),
        Step(
            "play",
            _test_play,
            [
                "Keep two arrays, the latest observations `[tasks, episodes, size]` and a bool `live` "
                "`[tasks, episodes]`. Loop while any env is live. Run the network on all, and step the live "
                "ones.",
                "At each time step, append copies of what you need to a list, with `live` as it was before "
                "the step. At the end, stack along axis 2, and take row `i` of each column for task `i`.",
            ],
        ),
        Step(
            "to_steps",
            _test_to_steps,
            [
                "Do the returns first, while the shape is still `[episodes, time]`: zero the padding, then "
                "walk backwards through time, all episodes at once.",
                "`column[valid]` keeps the real steps. `valid.nonzero()` lists their episode and time, in "
                "the same order.",
            ],
        ),
        Step(
            "ratios",
            _test_ratios,
            [
                "A ratio of probabilities is the exponential of a difference of log-probabilities.",
                "`torch.distributions.Categorical(logits=...).log_prob(actions)` gives the new ones.",
            ],
        ),
        Step(
            "inner_step",
            _test_inner_step,
            [
                "`torch.autograd.grad(objective, tensors)` returns a gradient for each tensor, and leaves "
                "`.grad` alone. No optimiser is needed.",
                "By default those gradients are constants. One argument makes them part of the graph.",
            ],
        ),
        Step(
            "MAMLLearner",
            _test_learner,
            [
                "Loop over `batch['task'].unique()`. Two masks pick out the task's rows before and after "
                "adapting, and each gives a dict like those from `to_steps`.",
                "For each row, take the smaller of ratio times advantage and clamped ratio times advantage. "
                "Average over the task's rows, then over the tasks, and change the sign.",
            ],
        ),
        Step(
            "play_on_runners",
            _test_play_on_runners,
            [
                "`np.array_split(range(7), 3)` gives runs of 3, 2 and 2 neighbours. Joining the runners' "
                "results then keeps the tasks in order.",
                "Use at most `len(tasks)` of the ids, and treat the case of no ids first.",
            ],
        ),
        Step(
            "MAML",
            _test_maml,
            [
                "`adapt` is `play_on_runners`, then `to_steps` and `inner_step` for each task, then "
                "`play_on_runners` again. In the first round every task has the same weights.",
                "For the batch, call `to_steps` on each task of each round, add the two columns with "
                "`torch.full`, and `torch.cat` each column over all those parts.",
            ],
        ),
    ],
)
