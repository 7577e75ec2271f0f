"""Recurrent soft actor-critic on RLlib, for MountainCarContinuous with its velocity hidden.

    python examples/rnnsac_mountaincar.py --seed 0 [--velocity] [--checkpoint DIR]

It trains, saves a checkpoint, loads it, and passes if that scores 90 on fresh episodes. RLlib's own SAC
takes no LSTM, so the module, the replay, the learner and the training step are here. The runner is RLlib's.

For your own env, replace `Task`, `MARK`, `STOP_AT` and `MAX_STEPS`. It needs flat Boxes, observations of
about unit size, bounded actions and episodes that end. In `Settings`, choose a `reward_scale` that brings
values to about 10 and a `window` as long as what must be remembered. With dense rewards, lower `n_step` and
`warm_up`. For your own network, change `Memory`.
"""

import argparse
import copy
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module import RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.spaces.space_utils import unsquash_action
from torch import Tensor, nn

MARK, STOP_AT, MAX_STEPS = 90.0, 92.0, 60_000  # Training stops with room above the mark, or at the cap.
HIDDEN = 64  # Units in each LSTM and each hidden layer.
NOISE_TIMES = (1.0, 4.0, 16.0, 64.0, 256.0)  # The steps over which each band of noise forgets its past.


class Task(gym.wrappers.TransformObservation):
    """MountainCarContinuous, scaled to [-1, 1]. It shows only the position, unless `config["velocity"]`."""

    def __init__(self, config: dict[str, Any]) -> None:
        env = gym.wrappers.RescaleObservation(gym.make("MountainCarContinuous-v0"), *np.float32([-1, 1]))
        shown = 2 if config["velocity"] else 1
        super().__init__(env, lambda obs: obs[:shown], gym.spaces.Box(-1, 1, (shown,)))


class Settings(AlgorithmConfig):
    """RLlib's config, with the settings of recurrent SAC added."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.env_runners(num_envs_per_env_runner=16, rollout_fragment_length=16, episodes_to_numpy=False)
        self.reporting(min_sample_timesteps_per_iteration=2000)
        self.training(gamma=0.99, lr=3e-3)
        self.tau = 0.05  # How far the target critic moves towards the critic at each update.
        self.n_step = 8  # Real rewards in a target. Many suit a rare reward.
        self.reward_scale = 0.1  # Multiplies the rewards in targets.
        self.window = 12  # Steps of a window that are trained on.
        self.burn_in = 4  # Steps before those, which only warm up the memory.
        self.windows_per_batch = 32
        self.steps_per_update = 16  # Env steps sampled for each gradient step.
        self.warm_up = 8000  # Env steps of pure noise before the first one.
        self.capacity = 200_000  # Env steps kept in replay.

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(SACModule)  # RLlib calls this even if `rl_module()` was given a spec.


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(HIDDEN, outputs))


def pink_noise(bands: Tensor) -> tuple[Tensor, Tensor]:
    """From `bands` [B, A, 5], standard normal noise [B, A] that drifts from step to step, and new bands."""
    keep = torch.exp(-1 / bands.new_tensor(NOISE_TIMES)) * (bands != 0)  # Zeros start a fresh episode.
    bands = keep * bands + torch.sqrt(1 - keep**2) * torch.randn_like(bands)
    return bands.sum(-1) / math.sqrt(len(NOISE_TIMES)), bands


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action [..., A] in [-1, 1] that standard normal `noise` picks, and its log-density [...]."""
    raw = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # log(1 - tanh^2), kept finite.
    return raw.tanh(), (gaussian - log_slope).sum(-1)


class Memory(nn.Module):
    """Features [B, T, size] of the history up to each step: an LSTM's output beside its input."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box) -> None:
        super().__init__()
        inputs = observation_space.shape[0] + action_space.shape[0]
        self.size = HIDDEN + inputs
        self.lstm = nn.LSTM(inputs, HIDDEN, batch_first=True)
        # Torch scales these weights by the hidden size, so a few inputs would barely stir the memory.
        nn.init.uniform_(self.lstm.weight_ih_l0, -2 / math.sqrt(inputs), 2 / math.sqrt(inputs))

    def forward(self, obs: Tensor, prev_actions: Tensor, state: dict | None = None) -> tuple[Tensor, dict]:
        inputs = torch.cat([obs.float(), prev_actions], dim=-1)
        # RLlib's states are [B, HIDDEN]. Torch wants an axis for the layer in front, even with batch_first.
        outputs, (h, c) = self.lstm(inputs, None if state is None else (state["h"][None], state["c"][None]))
        return torch.cat([outputs, inputs], dim=-1), {"h": h[0], "c": c[0]}


class Critic(nn.Module):
    """Two Q-functions on one memory. The action to be judged joins after the memory."""

    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box) -> None:
        super().__init__()
        self.memory = Memory(observation_space, action_space)
        self.heads = nn.ModuleList(mlp(self.memory.size + action_space.shape[0], 1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Both values [2, B, T] of `actions` [B, T, A], given `features` from `self.memory`."""
        inputs = torch.cat([features, actions], dim=-1)
        return torch.stack([head(inputs)[..., 0] for head in self.heads])


class SACModule(TorchRLModule):
    """The actor (`memory` and `head`), the critic, its slow copy and the temperature."""

    def setup(self) -> None:
        self.memory = Memory(self.observation_space, self.action_space)
        self.head = mlp(self.memory.size, 2 * self.action_space.shape[0])
        for parameter in self.head[-1].parameters():
            nn.init.zeros_(parameter)  # So the policy is pure noise until the first update.
        if not self.inference_only:  # The runner's copy only acts.
            self.critic = Critic(self.observation_space, self.action_space)
            self.target = copy.deepcopy(self.critic).requires_grad_(False)
            self.log_alpha = nn.Parameter(torch.tensor(math.log(0.01)))

    def get_initial_state(self) -> dict[str, Tensor]:
        # The last action rides in the state, since RLlib's connector for it fails on Box actions.
        size = self.action_space.shape[0]
        shapes = {"h": HIDDEN, "c": HIDDEN, "action": size, "bands": (size, len(NOISE_TIMES))}
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    def policy(self, obs: Tensor, prev_actions: Tensor, state: dict | None = None) -> tuple:
        features, state = self.memory(obs, prev_actions, state)
        mean, log_std = self.head(features).chunk(2, dim=-1)
        return mean, log_std.clamp(-5, 2), state

    @torch.no_grad()
    def _forward_inference(self, batch: dict, explore: bool = False, **kwargs: Any) -> dict:
        state = batch[Columns.STATE_IN]
        mean, log_std, memory = self.policy(batch[Columns.OBS], state["action"][:, None], state)
        noise, bands = pink_noise(state["bands"]) if explore else (0 * state["action"], state["bands"])
        actions = squash(mean, log_std, noise[:, None])[0] if explore else mean.tanh()
        state = memory | {"action": actions[:, 0], "bands": bands}
        return {Columns.ACTIONS: actions, Columns.STATE_OUT: state}

    def _forward_exploration(self, batch: dict, **kwargs: Any) -> dict:
        return self._forward_inference(batch, explore=True)

    def _forward_train(self, batch: dict, **kwargs: Any) -> dict:
        mean, log_std, _ = self.policy(batch["obs"], batch["prev_actions"])
        actions, log_prob = squash(mean, log_std, torch.randn_like(mean))
        return {"actions": actions, "log_prob": log_prob}


def cut_window(episode: dict[str, np.ndarray], start: int, window: int, burn_in: int) -> dict:
    """The steps `start` to `start + window - 1` that exist, after their burn-in, padded on the right."""
    first, stop = max(start - burn_in, 0), min(start + window, len(episode["rewards"]))
    row = {}
    for name, column in episode.items():
        extra = name in ("obs", "prev_actions")  # These also hold where the last step led.
        row[name] = np.zeros((burn_in + window + extra, *column.shape[1:]), column.dtype)
        row[name][: stop - first + extra] = column[first : stop + extra]
    steps = first + np.arange(burn_in + window)
    return row | {"mask": (start <= steps) & (steps < stop)}


class Replay:
    """Joins the runner's pieces into episodes, and samples windows that train every step equally often."""

    def __init__(self, capacity: int, seed: int | None) -> None:
        self.capacity, self.steps, self.rng = capacity, 0, np.random.default_rng(seed)
        self.episodes: dict[str, dict[str, np.ndarray]] = {}  # By id, the longest untouched first.

    def add(self, piece: SingleAgentEpisode) -> None:
        columns = piece.get_observations(), piece.get_actions(), piece.get_rewards()
        obs, actions, rewards = (np.array(column, np.float32) for column in columns)
        ends = (np.arange(len(piece)) == len(piece) - 1) & piece.is_terminated
        new = {"obs": obs[1:], "prev_actions": actions, "rewards": rewards, "terminated": ends}
        empty = {name: column[:0] for name, column in new.items()}
        old = self.episodes.pop(piece.id_, empty | {"obs": obs[:1], "prev_actions": 0 * actions[:1]})
        self.episodes[piece.id_] = {name: np.concatenate([old[name], new[name]]) for name in new}
        self.steps += len(piece)
        while self.steps > self.capacity and len(self.episodes) > 1:
            self.steps -= len(self.episodes.pop(next(iter(self.episodes)))["rewards"])

    def sample(self, count: int, window: int, burn_in: int) -> dict[str, np.ndarray]:
        # A window may hang over either end of its episode. So every step lies in `window` of them.
        episodes = list(self.episodes.values())
        starts = np.array([len(episode["rewards"]) + window - 1 for episode in episodes])
        chosen = self.rng.choice(len(episodes), count, p=starts / starts.sum())
        offsets = self.rng.integers(starts[chosen]) - (window - 1)
        rows = [cut_window(episodes[i], at, window, burn_in) for i, at in zip(chosen, offsets, strict=True)]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def n_step_targets(
    rewards: Tensor, next_values: Tensor, terminated: Tensor, mask: Tensor, gamma: float, n: int
) -> Tensor:
    """For each step [B, T], up to `n` discounted rewards and then the value of where they led."""
    discount = gamma * ~terminated  # A time limit is no termination, so it bootstraps.
    followed = nn.functional.pad(mask[:, 1:], (0, 1))
    targets = rewards + discount * next_values
    for _ in range(n - 1):
        targets = rewards + discount * torch.where(followed, targets.roll(-1, dims=1), next_values)
    return targets


def sac_losses(module: SACModule, batch: dict, fwd_out: dict, config: Settings) -> dict[str, Tensor]:
    """The three losses. Each reaches only its own weights, so one backward pass serves their sum."""
    history, mask = (batch["obs"], batch["prev_actions"]), batch["mask"]
    actions, log_prob, alpha = fwd_out["actions"], fwd_out["log_prob"], module.log_alpha.detach().exp()
    with torch.no_grad():
        values = module.target(module.target.memory(*history)[0], actions).amin(0) - alpha * log_prob
        rewards, terminated = config.reward_scale * batch["rewards"], batch["terminated"]
        targets = n_step_targets(rewards, values[:, 1:], terminated, mask, config.gamma, config.n_step)
    features = module.critic.memory(*history)[0][:, :-1]
    q_taken = module.critic(features, batch["prev_actions"][:, 1:])
    module.critic.requires_grad_(False)  # The actor's gradient passes through the critic, and leaves it be.
    q_policy = module.critic(features.detach(), actions[:, :-1]).amin(0)
    module.critic.requires_grad_(True)
    entropy, target_entropy = -log_prob[:, :-1][mask].mean(), -actions.shape[-1]
    return {
        "critic": (q_taken - targets).square().mean(0)[mask].mean(),
        "actor": -q_policy[mask].mean() - alpha * entropy,
        "alpha": module.log_alpha * (entropy.detach() - target_entropy),
    }


class SACLearner(TorchLearner):
    """Takes one gradient step on a batch of windows, and moves the target critic."""

    def configure_optimizers_for_module(self, module_id: str, config: Settings) -> None:
        # One Adam serves actor, critic and temperature, since it scales each weight's step separately.
        params = [p for p in self.module[module_id].parameters() if p.requires_grad]
        adam = torch.optim.Adam(params, lr=config.lr, fused=True)
        self.register_optimizer(module_id=module_id, optimizer=adam, params=params)

    def compute_loss_for_module(self, module_id: str, config: Settings, batch: dict, fwd_out: dict) -> Tensor:
        losses = sac_losses(self.module[module_id], batch, fwd_out, config)
        self.metrics.log_dict({name: loss.item() for name, loss in losses.items()}, key=module_id, window=1)
        return losses["critic"] + losses["actor"] + losses["alpha"]

    @torch.no_grad()
    def after_gradient_based_update(self, *, timesteps: dict) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        module = self.module[DEFAULT_MODULE_ID]
        for slow, fast in zip(module.target.parameters(), module.critic.parameters(), strict=True):
            slow.lerp_(fast, self.config.tau)


class RecurrentSAC(Algorithm):
    """Samples a little from every env, stores it, and learns from replay."""

    def setup(self, config: Settings) -> None:
        super().setup(config)
        self.replay = Replay(config.capacity, config.seed)

    def training_step(self) -> None:
        config = self.config
        pieces, metrics = synchronous_parallel_sample(
            worker_set=self.env_runner_group, _uses_new_env_runners=True, _return_metrics=True
        )
        self.metrics.aggregate(metrics, key="env_runners")
        for piece in pieces:
            self.replay.add(piece)
        if self.replay.steps < config.warm_up:
            return
        for _ in range(math.ceil(sum(map(len, pieces)) / config.steps_per_update)):
            rows = self.replay.sample(config.windows_per_batch, config.window, config.burn_in)
            # `Learner.update` turns arrays into tensors in a MultiAgentBatch, but not in a bare SampleBatch.
            batch = MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(rows)}, int(rows["mask"].sum()))
            self.metrics.aggregate(self.learner_group.update(batch=batch), key="learners")
        self.env_runner_group.sync_weights(from_worker_or_learner_group=self.learner_group)


def play(module: RLModule, make_env: Callable[[], gym.Env], seeds: range) -> float:
    """The mean greedy return, over one episode for each of `seeds`."""
    # RLlib's evaluation keeps the first episodes to finish, which here would be the successes.
    envs = [make_env() for _ in seeds]
    obs = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    state = {name: torch.stack([value] * len(envs)) for name, value in module.get_initial_state().items()}
    total, playing = 0.0, set(range(len(envs)))
    while playing:
        out = module.forward_inference({"obs": torch.tensor(np.stack(obs))[:, None], "state_in": state})
        state = out[Columns.STATE_OUT]
        actions = unsquash_action(out[Columns.ACTIONS][:, 0].numpy(), module.action_space)
        for i in sorted(playing):
            obs[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            total += float(reward)
            if terminated or truncated:
                playing.remove(i)
    return total / len(envs)


def train(algo: Algorithm, make_env: Callable[[], gym.Env], max_steps: int) -> Iterator[tuple[int, float]]:
    """Yields the env steps and the greedy return after each iteration, up to `STOP_AT` or `max_steps`."""
    steps, score, seed = 0, -math.inf, algo.config.seed
    while score < STOP_AT and steps < max_steps:
        steps = int(algo.train()["num_env_steps_sampled_lifetime"])
        if steps >= min(algo.config.warm_up + 1000, max_steps):  # Earlier there is nothing to see.
            score = play(algo.get_module(), make_env, range(seed + 500, seed + 520))
            yield steps, score


def run(seed: int, velocity: bool = False, checkpoint: str | None = None) -> dict[str, Any]:
    env_config = {"velocity": velocity}
    config = Settings(RecurrentSAC).learners(learner_class=SACLearner)
    # RLlib gives env i the seed plus i, so neighbouring seeds would share most of their episodes' starts.
    algo = config.environment(Task, env_config=env_config).debugging(seed=1000 * seed + 1).build_algo()
    for steps, score in train(algo, lambda: Task(env_config), MAX_STEPS):
        print(f"{steps:6d} steps: greedy return {score:6.1f}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(checkpoint or scratch).resolve()  # RLlib cannot open a relative path.
        algo.save_to_path(folder)  # Weights and optimizer, but not the replay.
        module = RLModule.from_checkpoint(folder / "learner_group/learner/rl_module" / DEFAULT_MODULE_ID)
    algo.stop()
    score = play(module, lambda: Task(env_config), range(1000 * seed + 600, 1000 * seed + 620))
    print(f"From the checkpoint, on 20 fresh episodes: {score:.1f}. The mark is {MARK:.0f}.")
    return {"steps": steps, "score": score, "passed": score >= MARK}


def main() -> None:
    parser = argparse.ArgumentParser(description="Recurrent SAC on MountainCarContinuous.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--velocity", action="store_true", help="let the agent see the car's velocity")
    parser.add_argument("--checkpoint", metavar="DIR", help="keep the checkpoint in this folder")
    args = parser.parse_args()
    torch.set_num_threads(1)  # These networks are too small to gain from more.
    if not ray.is_initialized():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(include_dashboard=False)
    sys.exit(0 if run(args.seed, args.velocity, args.checkpoint)["passed"] else 1)


if __name__ == "__main__":
    main()
