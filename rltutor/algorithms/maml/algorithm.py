"""MAML as an RLlib Algorithm: draw tasks, play, adapt, play again, learn."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rltutor.algorithms.base import CourseAlgorithm, restore_rng, rng_state
from rltutor.algorithms.learner import learner_batch
from rltutor.algorithms.maml.config import MOST_EPISODES_AT_ONCE, MAMLConfig
from rltutor.algorithms.maml.rollouts import Played, task_steps
from rltutor.algorithms.maml.runner import split_tasks
from rltutor.errors import InputError, check_number, not_finite
from rltutor.inference.agent import Agent
from rltutor.losses.meta import TaskSteps, Weights, adapt_weights

Rates = float | Sequence[float] | None
TEST_EPISODES = 10


class MAML(CourseAlgorithm):
    """Learns weights from which a few policy-gradient steps solve a task. See `MAMLConfig`."""

    @classmethod
    def get_default_config(cls) -> MAMLConfig:
        return MAMLConfig()

    def setup(self, config: MAMLConfig) -> None:
        self.rng = np.random.default_rng(config.seed)
        super().setup(config)
        try:
            self.sample_tasks(1)  # An env that is no task family fails here, not in the first iteration.
        except Exception:
            self.cleanup()
            raise

    def training_step(self) -> None:
        config, group = self.config, self.env_runner_group
        tasks = self.sample_tasks(config.tasks_per_iteration, seed=_new_seed(self.rng))
        weights, played, rounds = self._meta_weights(len(tasks)), [], []
        for _ in range(config.inner_adaptation_steps):
            played.append(_play(group, tasks, weights, config.inner_episodes, self.rng))
            rounds.append(self._task_steps(played[-1]))
            weights = self._inner_step(weights, rounds[-1], config.inner_lr)
        played.append(_play(group, tasks, weights, config.outer_episodes, self.rng))
        rounds.append(self._task_steps(played[-1]))

        sampled = self._log_sampling(played)
        columns = {"rounds": {index: steps._asdict() for index, steps in enumerate(rounds)}}
        results = self.learner_group.update(
            batch=learner_batch({DEFAULT_MODULE_ID: columns}, _count_steps(played)),
            timesteps={keys.NUM_ENV_STEPS_SAMPLED_LIFETIME: sampled},
        )
        self.metrics.aggregate(results, key=keys.LEARNER_RESULTS)
        self.push_weights(group)

    def sample_tasks(self, n: int, *, seed: int = 0) -> list[Any]:
        """Draw `n` tasks from the env. A seed repeats them, if the env draws from its `np_random`."""
        check_number("n", n, 1, MOST_EPISODES_AT_ONCE, whole=True)
        check_number("seed", seed, 0, whole=True)
        return self.env_runner.sample_tasks(n, int(seed))

    def adapt(
        self, task: Any, steps: int = 1, *, episodes: int | None = None, lr: Rates = None, seed: int = 0
    ) -> Agent:
        """An agent that has taken `steps` inner steps on `task`. The meta-weights stay as they are.

        Args:
            task: Anything that the env's `set_task` takes.
            steps: Inner steps, each on fresh episodes.
            episodes: Episodes for each step. The default is the config's `inner_episodes`.
            lr: The step size, or a list of one for each step. The default is the config's `inner_lr`.
            seed: Seeds those episodes.
        """
        weights, _ = self._adapt(self.env_runner_group, [task], steps, episodes, lr, _rng(seed))
        module = copy.deepcopy(self.get_module())
        module.load_state_dict({name: weight[0] for name, weight in weights.items()})
        return Agent.from_module(module, normalize_actions=self.config.normalize_actions)

    def adaptation_returns(
        self,
        tasks: Sequence[Any],
        steps: int = 1,
        *,
        episodes: int | None = None,
        lr: Rates = None,
        seed: int = 0,
        explore: bool = True,
    ) -> np.ndarray:
        """`[tasks, steps + 1]`: each task's mean return, with sampled actions, after 0 to `steps` steps.

        The last column comes from ten fresh episodes, and the others from the episodes that the next
        step learns from. `explore=False` plays those ten greedily. For the other options see `adapt`.
        """
        if isinstance(tasks, Mapping | str) or not hasattr(tasks, "__len__") or not len(tasks):
            raise InputError(f"Expected a list of tasks, but got {tasks!r:.80}. For one task, pass [task].")
        group, rng = self.env_runner_group, _rng(seed)
        weights, played = self._adapt(group, tasks, steps, episodes, lr, rng)
        return _mean_returns([*played, _play(group, tasks, weights, TEST_EPISODES, rng, explore)])

    def greedy_return(self, n: int, seed: int) -> float:
        """What `rltutor.train` compares with a number in `until`: the return after adapting to `n` tasks."""
        tasks, steps = self.sample_tasks(n, seed=seed), self.config.inner_adaptation_steps
        return float(self.adaptation_returns(tasks, steps, seed=seed, explore=False)[:, -1].mean())

    def _adapt(
        self,
        group: EnvRunnerGroup,
        tasks: Sequence[Any],
        steps: int,
        episodes: int | None,
        lr: Rates,
        rng: Any,
    ) -> tuple[Weights, list[list[Played]]]:
        episodes = self.config.inner_episodes if episodes is None else episodes
        check_number("steps", steps, 0, whole=True)
        check_number("episodes", episodes, 1, whole=True)
        weights, played = self._meta_weights(len(tasks)), []
        for rate in _rates(self.config.inner_lr if lr is None else lr, steps):
            played.append(_play(group, tasks, weights, episodes, rng))
            weights = self._inner_step(weights, self._task_steps(played[-1]), rate)
        return weights, played

    def _meta_weights(self, tasks: int) -> Weights:
        return _detached(self.get_module().task_weights(tasks))

    def _task_steps(self, played: list[Played]) -> TaskSteps:
        return task_steps(self.get_module(), played, self.config.gamma, self.config.lambda_)

    @torch.enable_grad()
    def _inner_step(self, weights: Weights, steps: TaskSteps, lr: float) -> Weights:
        rule = self.config.meta_rule(self.get_module())._replace(inner_lr=lr)
        adapted, _ = adapt_weights(
            rule, {name: w.detach().requires_grad_() for name, w in weights.items()}, steps
        )
        for weight in adapted.values():
            if not weight.isfinite().all():
                raise not_finite("A weight after the inner step", weight.sum().item())
        return _detached(adapted)

    def _log_sampling(self, played: list[list[Played]]) -> int:
        """Log this iteration's episodes where RLlib's runners would. Returns the steps so far."""
        steps, episodes = _count_steps(played), sum(len(task.returns) for tasks in played for task in tasks)
        self.metrics.log_dict(_summary(played), key=keys.ENV_RUNNER_RESULTS, window=1)
        for reduce, counts in {
            "sum": {keys.NUM_ENV_STEPS_SAMPLED: steps, keys.NUM_EPISODES: episodes},
            "lifetime_sum": {
                keys.NUM_ENV_STEPS_SAMPLED_LIFETIME: steps,
                keys.NUM_EPISODES_LIFETIME: episodes,
            },
        }.items():
            self.metrics.log_dict(counts, key=keys.ENV_RUNNER_RESULTS, reduce=reduce)
        return self.metrics.peek((keys.ENV_RUNNER_RESULTS, keys.NUM_ENV_STEPS_SAMPLED_LIFETIME))

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state = super().get_state(components, not_components=not_components, **kwargs)
        return state | {"task_rng": rng_state(self.rng)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if "task_rng" in state:
            restore_rng(self.rng, state["task_rng"])
        self.push_weights(self.env_runner_group)


def evaluate_adaptation(algo: MAML, group: EnvRunnerGroup) -> tuple[dict[str, Any], int, int]:
    """What `algo.evaluate()` runs: adapt to `evaluation_duration` tasks that training never draws."""
    config, rng = algo.config, _rng(0)
    tasks = group.local_env_runner.sample_tasks(config.evaluation_duration, 0)
    weights, played = algo._adapt(group, tasks, config.inner_adaptation_steps, None, None, rng)
    explore = (config.evaluation_config or {}).get("explore", True)
    played.append(_play(group, tasks, weights, TEST_EPISODES, rng, explore))
    report = MetricsLogger(root=False)  # `evaluate` reads only what has been merged in from a runner.
    report.log_dict(_summary(played), window=1)
    algo.metrics.aggregate([report.reduce()], key=(keys.EVALUATION_RESULTS, keys.ENV_RUNNER_RESULTS))
    return {keys.ENV_RUNNER_RESULTS: _summary(played)}, _count_steps(played), _count_steps(played)


def _play(
    group: EnvRunnerGroup,
    tasks: Sequence[Any],
    weights: Weights,
    episodes: int,
    rng: np.random.Generator,
    explore: bool = True,
) -> list[Played]:
    """Deal the tasks out among the healthy runners, and gather their episodes in task order."""
    if len(tasks) * episodes > MOST_EPISODES_AT_ONCE:
        raise InputError(
            f"{len(tasks):,} tasks of {episodes:,} episodes are more than the {MOST_EPISODES_AT_ONCE:,} "
            "episodes that MAML plays at once. Use fewer of either."
        )
    seeds = [_new_seed(rng) for _ in tasks]

    def job(share: list[int]) -> Any:
        rows = {name: weight[share].numpy() for name, weight in weights.items()}
        arguments = [tasks[i] for i in share], rows, [seeds[i] for i in share], episodes, explore
        return lambda runner: dict(zip(share, runner.play_tasks(*arguments), strict=True))

    played: dict[int, Played] = {}
    if runners := group.healthy_worker_ids()[: len(tasks)]:
        jobs = [job(share) for share in split_tasks(len(tasks), len(runners))]
        for part in group.foreach_env_runner(jobs, remote_worker_ids=runners, local_env_runner=False):
            played |= part
    # The driver plays the rest: everything if there are no remote runners, or the share of one that died.
    if rest := [i for i in range(len(tasks)) if i not in played]:
        played |= job(rest)(group.local_env_runner)
    return [played[i] for i in range(len(tasks))]


def _rates(lr: Any, steps: int) -> list[float]:
    rates = list(lr) if np.ndim(lr) else [lr] * steps
    if len(rates) != steps:
        raise InputError(f"`lr` lists {len(rates)} rates for {steps} steps. Give one number, or one a step.")
    for rate in rates:
        check_number("lr", rate, 0)
    return [float(rate) for rate in rates]


def _rng(seed: int) -> np.random.Generator:
    check_number("seed", seed, 0, whole=True)
    return np.random.default_rng(seed)


def _new_seed(rng: np.random.Generator) -> int:
    # From the upper half of the 32-bit seeds, so that the small ones people type give unseen tasks.
    return int(rng.integers(2**31, 2**32))


def _detached(weights: Weights) -> Weights:
    return {name: weight.detach() for name, weight in weights.items()}


def _count_steps(played: list[list[Played]]) -> int:
    return sum(len(task.time) for tasks in played for task in tasks)


def _mean_returns(played: list[list[Played]]) -> np.ndarray:
    return np.array([[task.returns.mean() for task in tasks] for tasks in played]).T


def _summary(played: list[list[Played]]) -> dict[str, float]:
    means, last = _mean_returns(played).mean(axis=0), np.concatenate([task.returns for task in played[-1]])
    return {
        "return_before_adaptation": float(means[0]),
        keys.EPISODE_RETURN_MEAN: float(means[-1]),
        keys.EPISODE_RETURN_MIN: float(last.min()),
        keys.EPISODE_RETURN_MAX: float(last.max()),
        keys.EPISODE_LEN_MEAN: _count_steps(played[-1:]) / len(last),
    }
