"""Second-order MAML with discrete actions, on plain RLlib and on any number of runners.

    python examples/maml_cartpole.py --seed 0 [--runners 3] [--checkpoint DIR]

A cart of unknown mass has three strengths of push, and no one strength suits every mass. MAML (Finn et al.,
2017) learns weights from which one policy-gradient step, on ten episodes, finds the right one. The inner and
outer objectives are those of ProMP (Rothfuss et al., 2018), less its KL penalty.

For your own problem:
- Env: put yours in `make_config`, as a class (not an id) that takes RLlib's `env_config`. It is an ordinary
  Gymnasium env, wrapped or not, with `sample_tasks(n)`, which draws from `self.np_random`, and
  `set_task(task)`. It needs Discrete actions, flat observations of about unit size, and a time limit.
- Network: change `Policy`. `logits` must use only the weights that it is given. `torch.func.functional_call`
  does that for any feed-forward network, under `torch.vmap` when there is a task axis.
- Settings: the three constants below, and `MAMLConfig`. Tune `inner_lr` first.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.sample_batch import SampleBatch
from torch import Tensor, nn

# These limits belong to the cart. The marks are mean returns after one inner step.
PASS_MARK = 150
STOP_MARK = 165  # Training stops here, which leaves room for the test to be unlucky.
MAX_STEPS = 2_000_000

STEPS = "num_env_steps_sampled_lifetime"  # RLlib's name for the count of env steps so far.
Tensors = dict[str, Tensor]  # A network's weights, or the columns of some episodes, by name.


class GearedCart(gym.Env):
    """CartPole with six pushes, each held for three ticks. A task is the cart's mass, which is not shown."""

    FORCES = (-50.0, -5.0, -0.5, 0.5, 5.0, 50.0)  # Newtons.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(len(FORCES))

    def __init__(self, env_config: dict | None = None) -> None:
        self.mass = 1.0

    def sample_tasks(self, n: int) -> list[float]:
        """Log-uniform from 0.03 to 30 kg, with one from each nth of that range, so that batches are alike."""
        return (0.03 * 1000 ** ((np.arange(n) + self.np_random.random(n)) / n)).tolist()

    def set_task(self, task: float) -> None:
        self.mass = float(task)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-0.05, 0.05, 4).tolist(), 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        x, speed, angle, spin = self.state
        push = self.FORCES[action] / (1.1 * self.mass)  # The pole is 1 m long, and adds a tenth.
        for _ in range(3):  # Plain floats are faster than NumPy here, and MAML takes a million steps.
            sin, cos = math.sin(angle), math.cos(angle)
            pull = push + spin * spin * sin / 22
            turn = (9.8 * sin - cos * pull) / (2 / 3 - cos * cos / 22)
            x, speed = x + 0.02 * speed, speed + 0.02 * (pull - turn * cos / 22)
            angle, spin = angle + 0.02 * spin, spin + 0.02 * turn
        self.state, self.time = (x, speed, angle, spin), self.time + 1
        return self.observe(), 1.0, abs(x) > 2.4 or abs(angle) > math.pi / 15, self.time >= 200, {}

    def observe(self) -> np.ndarray:
        x, speed, angle, spin = self.state
        return np.array((x, speed, 10 * angle, 2 * spin), np.float32)  # Each of about unit size.


class Policy(TorchRLModule):
    """A policy network that can run with weights other than its own, and with many tasks' at once."""

    def setup(self) -> None:
        sizes = [*self.observation_space.shape, 32, 32, int(self.action_space.n)]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        for layer in self.layers:
            gain = 0.01 if layer is self.layers[-1] else 1  # The policy starts undecided.
            nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)
            nn.init.zeros_(layer.bias)

    def logits(self, weights: Tensors, obs: Tensor) -> Tensor:
        """`[n, size]` to `[n, actions]`. `obs` and all the weights may also lead with a task axis."""
        for i in range(len(self.layers)):
            matrix, bias = weights[f"layers.{i}.weight"], weights[f"layers.{i}.bias"]
            obs = (obs.tanh() if i else obs) @ matrix.mT + bias.unsqueeze(-2)
        return obs

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> Tensors:
        return {Columns.ACTION_DIST_INPUTS: self.logits(dict(self.named_parameters()), batch[Columns.OBS])}


@torch.no_grad()
def play(module: Policy, weights: Sequence[Tensors], envs: Sequence[Sequence[gym.Env]]) -> list[Tensors]:
    """Play one episode in every env, `envs[i]` with `weights[i]`. A task's columns are `[episodes, time]`."""
    stacked = {name: torch.stack([each[name] for each in weights]) for name in weights[0]}
    obs = np.array([[env.reset()[0] for env in row] for row in envs], np.float32)
    live, history = np.ones(obs.shape[:2], bool), []
    while live.any():
        seen, valid, rewards = obs.copy(), live.copy(), np.zeros(live.shape, np.float32)
        logits = module.logits(stacked, torch.from_numpy(seen)).numpy()  # One call serves every env.
        actions = (logits + np.random.gumbel(size=logits.shape)).argmax(-1)  # A draw from the softmax.
        for (i, j), action in zip(np.argwhere(live).tolist(), actions[live].tolist(), strict=True):
            obs[i, j], rewards[i, j], terminated, truncated, _ = envs[i][j].step(action)
            live[i, j] = not (terminated or truncated)
        history.append((seen, actions, logits, rewards, valid))
    seen, actions, logits, rewards, valid = (torch.tensor(np.stack(c, 2)) for c in zip(*history, strict=True))
    logp = logits.log_softmax(-1).gather(-1, actions[..., None])[..., 0]
    columns = {"obs": seen, "actions": actions, "logp": logp, "rewards": rewards, "valid": valid}
    return [{name: column[i].clone() for name, column in columns.items()} for i in range(len(envs))]


class TaskRunner(SingleAgentEnvRunner):
    """RLlib's runner, able to play given tasks with given weights.

    Its own `sample` has one set of weights for all its envs, and runs connectors and builds episode objects
    at every step. Asked for whole episodes, it keeps the first to finish, which are the short ones.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool: list[gym.Env] = []

    def task_envs(self, count: int) -> list[gym.Env]:
        while len(self.pool) < count:
            self.pool.append(self.config.env(self.config.env_config))
            self.pool[-1].reset(seed=np.random.randint(2**31))  # RLlib seeds NumPy and torch in each runner.
        return self.pool[:count]

    def draw_tasks(self, count: int, seed: int) -> list[Any]:
        (env,) = self.task_envs(1)
        env.reset(seed=seed)
        return list(env.get_wrapper_attr("sample_tasks")(count))

    def play_tasks(self, tasks: Sequence[Any], weights: Sequence[Tensors], episodes: int) -> list[Tensors]:
        envs = self.task_envs(len(tasks) * episodes)
        for index, env in enumerate(envs):
            env.get_wrapper_attr("set_task")(tasks[index // episodes])
        return play(self.module, weights, [envs[i : i + episodes] for i in range(0, len(envs), episodes)])

    def stop(self) -> None:
        for env in self.pool:
            env.close()
        super().stop()


def linear_baseline(obs: Tensor, time: Tensor, returns: Tensor) -> Tensor:
    """The fit of `returns`, `[steps]`, to powers of `obs`, `[steps, size]`, and of `time`, `[steps]`."""
    features = torch.column_stack([obs, obs**2, time, time**2, time**3]).double()
    features = (features - features.mean(0)) / (features.std(0, correction=0) + 1e-6)
    ridge = 10 * torch.eye(features.shape[1])  # Or a fit to few steps would explain the signal away.
    fit = torch.linalg.solve(features.T @ features + ridge, features.T @ returns.double())
    return returns.mean() + (features @ fit).float()


def to_steps(episodes: Tensors, gamma: float) -> Tensors:
    """One task's padded episodes as a row for each real step, with an advantage in place of the reward."""
    valid = episodes["valid"]
    returns = np.where(valid, episodes["rewards"], 0)
    for t in reversed(range(int(valid.sum(1).max()) - 1)):
        returns[:, t] += gamma * returns[:, t + 1]
    steps = {name: episodes[name][valid] for name in ("obs", "actions", "logp")}
    targets, time = torch.from_numpy(returns)[valid], valid.nonzero()[:, 1]
    advantages = targets - linear_baseline(steps["obs"], time, targets)
    return steps | {"advantages": (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-6)}


def ratios(module: Policy, weights: Tensors, steps: Tensors) -> Tensor:
    """Each action's probability under `weights`, over its probability when it was played."""
    log_probs = module.logits(weights, steps["obs"]).log_softmax(-1)
    return (log_probs.gather(-1, steps["actions"][:, None])[:, 0] - steps["logp"]).exp()


def inner_step(module: Policy, weights: Tensors, steps: Tensors, lr: float) -> Tensors:
    """The weights after one policy-gradient step, as a differentiable function of `weights`."""
    # The log-probability has the same slope as the ratio, but not the same curvature, which MAML uses.
    objective = (ratios(module, weights, steps) * steps["advantages"]).mean()
    gradients = torch.autograd.grad(objective, list(weights.values()), create_graph=True)
    return {name: w + lr * g for (name, w), g in zip(weights.items(), gradients, strict=True)}


class MAMLLearner(TorchLearner):
    """The outer step: PPO's clipped objective at each task's adapted weights, through the inner step."""

    def compute_loss_for_module(
        self, *, module_id: str, config: AlgorithmConfig, batch: dict[str, Any], fwd_out: dict[str, Any]
    ) -> Tensor:
        module = self.module[module_id]
        start, objectives = dict(module.named_parameters()), []
        for task in batch["task"].unique():
            rows = (batch["task"] == task).nonzero()[:, 0]
            before, after = (
                {name: batch[name][part] for name in ("obs", "actions", "logp", "advantages")}
                for part in (rows[~batch["adapted"][rows]], rows[batch["adapted"][rows]])
            )
            ratio = ratios(module, inner_step(module, start, before, config.inner_lr), after)
            clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
            objectives.append(torch.min(ratio * after["advantages"], clipped * after["advantages"]).mean())
        return -torch.stack(objectives).mean()


def play_on_runners(
    group: EnvRunnerGroup, tasks: Sequence[Any], weights: Sequence[Tensors], episodes: int
) -> list[Tensors]:
    """Share the tasks out among however many runners there are, and gather their episodes in task order."""
    # Each task travels with its weights, so it never matters which ones a remote runner holds.
    weights = [{name: w.detach() for name, w in each.items()} for each in weights]
    ids = group.healthy_worker_ids()[: len(tasks)]
    if not ids:
        return group.local_env_runner.play_tasks(tasks, weights, episodes)
    jobs = [
        {"tasks": [tasks[i] for i in share], "weights": [weights[i] for i in share], "episodes": episodes}
        for share in np.array_split(range(len(tasks)), len(ids))
    ]
    parts = group.foreach_env_runner(
        ["play_tasks"] * len(ids), kwargs=jobs, remote_worker_ids=ids, local_env_runner=False
    )
    return [played for part in parts for played in part]


def mean_return(played: Sequence[Tensors]) -> float:
    """The mean return of some tasks' episodes."""
    return torch.cat([task["rewards"].where(task["valid"], 0).sum(1) for task in played]).mean().item()


class MAMLConfig(AlgorithmConfig):
    """The settings, and the classes that RLlib is to build. Change a setting with `update_from_dict`."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or MAML)
        self.tasks_per_iteration = 16
        self.inner_episodes = 10  # For each task, before the inner step.
        self.outer_episodes = 5  # And after it.
        self.inner_lr = 2.0
        self.lr = 5e-3  # Adam's, for the outer step.
        self.num_epochs = 3  # Outer steps on each batch.
        self.clip_param = 0.3
        self.gamma = 0.99
        self.seed = 1
        self.learners(learner_class=MAMLLearner).env_runners(env_runner_cls=TaskRunner)
        self.num_cpus_per_env_runner = 0  # With 1, more runners than free cores wait for ever, in silence.
        self.restart_failed_env_runners = False  # Or an error in a remote env only restarts its runner.

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=Policy)


class MAML(Algorithm):
    """Draw tasks, play, adapt, play again, and learn from both rounds."""

    @classmethod
    def get_default_config(cls) -> MAMLConfig:
        return MAMLConfig(cls)

    def adapt(self, tasks: Sequence[Any]) -> tuple[list[Tensors], list[Tensors], list[Tensors]]:
        """For each task: its adapted weights, its episodes before the inner step, and those after it."""
        config, group, module = self.config, self.env_runner_group, self.get_module()
        start = dict(module.named_parameters())
        before = play_on_runners(group, tasks, [start] * len(tasks), config.inner_episodes)
        weights = [inner_step(module, start, to_steps(e, config.gamma), config.inner_lr) for e in before]
        return weights, before, play_on_runners(group, tasks, weights, config.outer_episodes)

    def training_step(self) -> None:
        config, parts = self.config, []
        tasks = self.env_runner.draw_tasks(config.tasks_per_iteration, config.seed + self.iteration)
        _, before, after = self.adapt(tasks)
        for adapted, played in ((False, before), (True, after)):
            for task, episodes in enumerate(played):
                steps = to_steps(episodes, config.gamma)
                size = steps["actions"].shape
                parts.append(steps | {"task": torch.full(size, task), "adapted": torch.full(size, adapted)})
        batch = SampleBatch({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        results = self.learner_group.update(batch=batch.as_multi_agent(), num_epochs=config.num_epochs)
        self.env_runner_group.sync_weights(from_worker_or_learner_group=self.learner_group)

        self.metrics.aggregate(results, key="learners")
        returns = {"return_before": mean_return(before), "episode_return_mean": mean_return(after)}
        self.metrics.log_dict(returns, key="env_runners", window=1)
        self.metrics.log_value(("env_runners", STEPS), len(batch), reduce="lifetime_sum")


def make_config(seed: int, runners: int = 0) -> MAMLConfig:
    """Iteration i draws its tasks with `config.seed + i`, so the runs' seeds are spaced out."""
    config = MAMLConfig().environment(GearedCart)
    return config.env_runners(num_env_runners=runners).debugging(seed=1000 * seed + 1)


def train(algo: MAML, mark: float, max_steps: int) -> list[dict[str, float]]:
    """Train until the last eight iterations average `mark` after the inner step. Returns their metrics."""
    history: list[dict[str, float]] = []
    while True:
        history.append(now := algo.train()["env_runners"])
        steps, recent = now[STEPS], [each["episode_return_mean"] for each in history[-8:]]
        done = steps >= max_steps or (len(recent) == 8 and np.mean(recent) >= mark)
        if done or len(history) % 10 == 0:
            print(f"{steps:>9,.0f} steps: return {now['return_before']:.1f}, then {recent[-1]:.1f} adapted")
        if done:
            return history


def run(seed: int, runners: int = 0, checkpoint: str | None = None) -> dict[str, Any]:
    """Train, save, load, and adapt the loaded weights to 100 tasks that training never drew."""
    algo = make_config(seed, runners).build_algo()
    steps = int(train(algo, STOP_MARK, MAX_STEPS)[-1][STEPS])
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(checkpoint or scratch).resolve()  # RLlib reads a path as a URI, so a relative one fails.
        algo.save_to_path(path)
        algo.stop()
        loaded = Algorithm.from_checkpoint(str(path))
    _, before, after = loaded.adapt(loaded.env_runner.draw_tasks(100, seed=1000 * seed))
    loaded.stop()
    start, score = mean_return(before), mean_return(after)
    print(f"From the checkpoint, on unseen tasks: {start:.1f}, then {score:.1f} adapted (mark {PASS_MARK})")
    return {"steps": steps, "before": start, "score": score, "passed": score >= PASS_MARK}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train second-order MAML, and test its checkpoint.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runners", type=int, default=0, help="remote env runners; any number will do")
    parser.add_argument("--checkpoint", metavar="DIR", help="keep the checkpoint in this folder")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The network is too small to gain from more.
    if not ray.is_initialized():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(include_dashboard=False)
    raise SystemExit(0 if run(args.seed, args.runners, args.checkpoint)["passed"] else 1)


if __name__ == "__main__":
    main()
