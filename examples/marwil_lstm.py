"""MARWIL with an LSTM on plain RLlib: learn from a log of mostly bad episodes, and beat it.

It logs CartPole with the velocities hidden, and clones the log with a weight of exp(beta * advantage) on
each step, for a fixed number of updates. Held-out episodes give an estimate of the policy's value. Only
then does the saved policy play the env. To pass it must score 400, from a log that averages under 100.

For your own log, pass --log FILE, with --no-env if there is nothing to play. Sizes and scales come from
the log. It is a CSV file with a row for each step, in any order, and these columns:

    episode, t              Any name for the episode, and the step's number in it, from 0
    obs_0, next_obs_0, ...  Each entry of what the logger saw before it acted, and after
    action, reward          A whole number from 0 (actions are discrete), and what it earned
    terminated, truncated   0 or 1. On its last row, an episode either ended or was cut short
    action_prob             The logger's probability of that action. Optional: only the estimate needs it

For your own env, change the block marked "The task". For your own network, change LSTMPolicy: nothing
else looks inside its state. The settings are in OfflineConfig.
"""

import argparse
import csv
import os
import sys
import tempfile
from collections.abc import Callable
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
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.checkpoints import Checkpointable
from torch import Tensor, nn
from torch.distributions import Categorical

Table = dict[str, Any]  # Tensors by name: [N, ...] with a row a step, or [B, T, ...] with a row a window.

# The task: the marks, the log's size, the env, and the policy that is logged.
MARK, LOG_MARK, EPISODES = 400, 100, 1000


def make_env() -> gym.Env:
    """CartPole, showing only the cart's position and the pole's angle."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[[0, 2]], space)


def logger(episode: int, seen: list[np.ndarray]) -> np.ndarray:
    """The probability of each action, given an episode's observations so far. One in 25 has an expert."""
    now, before = seen[-1], seen[max(len(seen) - 2, 0)]
    urge = now @ [0.5, 20] + (now - before) @ [50, 200] if episode % 25 == 0 else 30 * before[1]
    return 0.5 + 0.45 * np.tanh([-urge, urge])  # Each push keeps a probability of 0.05 or more.


def write_log(path: Path, env: gym.Env, logger: Callable, episodes: int, seed: int) -> None:
    """Let `logger` play, and write a row for each step."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        seen, over = [env.reset(seed=int(rng.integers(2**31)))[0]], False
        while not over:
            probs = logger(episode, seen)
            action = int(rng.choice(len(probs), p=probs))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            row = {"episode": episode, "t": len(seen) - 1, "action": action, "action_prob": probs[action]}
            row |= {"reward": reward, "terminated": int(terminated), "truncated": int(truncated)}
            row |= {f"obs_{i}": x for i, x in enumerate(seen[-1])}
            rows.append(row | {f"next_obs_{i}": x for i, x in enumerate(next_obs)})
            seen.append(next_obs)
            over = terminated or truncated
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


def read_log(path: Path) -> Table:
    """The log's columns, with each episode's rows together and in order. Episodes are numbered from 0."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, restval=""))
    if not rows or "episode" not in rows[0]:
        raise ValueError(f"{path} needs a header with a column episode, and at least one row.")

    def column(name: str) -> Tensor:
        try:
            return torch.tensor(np.asarray_chkfinite([row[name] for row in rows], np.float32))
        except (KeyError, ValueError) as error:
            raise ValueError(f"{path} needs a column {name}, with a finite number in every row.") from error

    ids: dict[str, int] = {}
    log = {"episode": torch.tensor([ids.setdefault(row["episode"], len(ids)) for row in rows])}
    log |= {name: column(name) for name in ("t", "action", "reward", "terminated", "truncated")}
    log["action_prob"] = column("action_prob") if "action_prob" in rows[0] else torch.ones(len(rows))
    size = max(1, sum(name.startswith("obs_") for name in rows[0] if name))
    log |= {key: torch.stack([column(f"{key}_{i}") for i in range(size)], 1) for key in ("obs", "next_obs")}
    log = take(log, np.lexsort((log["t"], log["episode"])))
    log |= {name: log[name].bool() for name in ("terminated", "truncated")}
    first, last = log["episode"].diff(prepend=torch.tensor([-1])) > 0, log["terminated"] | log["truncated"]
    for rule, holds in {
        "t must count 0, 1, 2 and so on": log["t"] == torch.where(first, 0, log["t"].roll(1) + 1),
        "the last row, and no other, must be terminated or truncated": last == first.roll(-1),
        "action must be a whole number from 0": log["action"] == log["action"].abs().round(),
        "action_prob must be above 0 and at most 1": (log["action_prob"] > 0) & (log["action_prob"] <= 1),
    }.items():
        if not holds.all():
            raise ValueError(f"In episode {list(ids)[log['episode'][~holds][0]]} of {path}, {rule}.")
    log |= {name: log[name].long() for name in ("t", "action")}
    log["held_out"] = log["episode"] % 4 == 3  # Every fourth episode is kept from training, to judge it.
    return log | {"prev_action": torch.where(first, -1, log["action"].roll(1))}


def take(table: Table, rows: Any) -> Table:
    """Some rows of every column, nested ones too. `rows` is a slice, indices or a mask."""
    return {name: take(x, rows) if isinstance(x, dict) else x[rows] for name, x in table.items()}


class LSTMPolicy(TorchRLModule, ValueFunctionAPI):
    """A policy with memory. The critic has none, or it would spot the expert and expect more of it."""

    def setup(self) -> None:
        size, actions, width = self.observation_space.shape[0], int(self.action_space.n), 64
        self.register_buffer("obs_mean", torch.tensor(self.model_config["obs_mean"]))
        self.register_buffer("obs_std", torch.tensor(self.model_config["obs_std"]))
        self.lstm = nn.LSTM(size + actions + 1, width, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width + size, width), nn.ReLU(), nn.Linear(width, actions))
        self.critic = nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, 1))

    def get_initial_state(self) -> dict[str, Tensor]:
        return {"h": torch.zeros(self.lstm.hidden_size), "c": torch.zeros(self.lstm.hidden_size)}

    def _forward(self, batch: Table, **kwargs: Any) -> Table:
        obs, state = (batch["obs"] - self.obs_mean) / self.obs_std, batch[Columns.STATE_IN]
        prev_action = nn.functional.one_hot(batch["prev_action"] + 1, int(self.action_space.n) + 1)
        # RLlib's states are [B, width]. Torch's have a layer axis in front.
        memory, (h, c) = self.lstm(torch.cat([obs, prev_action], -1), (state["h"][None], state["c"][None]))
        logits = self.head(torch.cat([memory, obs], -1))
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.STATE_OUT: {"h": h[0], "c": c[0]}}

    def compute_values(self, batch: Table, embeddings: Any = None) -> Tensor:
        obs = (batch["obs"] - self.obs_mean) / self.obs_std
        return self.model_config["value_scale"] * self.critic(obs)[..., 0]


def discounted_returns(log: Table, next_values: Tensor, gamma: float) -> Tensor:
    """Each row's return to the end of its episode. `next_values` stands in for what a time limit cut off."""
    columns = (log["reward"], log["terminated"], log["truncated"], next_values)
    future, returns = 0.0, []
    for reward, terminated, truncated, value in zip(*(x.tolist()[::-1] for x in columns), strict=True):
        if terminated or truncated:
            future = 0.0 if terminated else value
        future = reward + gamma * future
        returns.append(future)
    return torch.tensor(returns[::-1])


def cut_windows(log: Table, length: int) -> Table:
    """Cut each episode into windows of `length` steps, and pad its last. `valid` marks the real steps."""
    slot = log["t"] % length
    window = (slot == 0).cumsum(0) - 1
    windows = {}
    for name, column in (log | {"valid": torch.ones(len(slot), dtype=torch.bool)}).items():
        windows[name] = column.new_zeros(int(window[-1]) + 1, length, *column.shape[1:])
        windows[name][window, slot] = column
    return windows


def rebuild_states(module: RLModule, windows: Table) -> dict[str, Tensor]:
    """The state that this module has before each window, when it reads each episode from its start."""
    start, length = windows["t"][:, 0], windows["t"].shape[1]
    states = {name: torch.stack([x] * len(start)) for name, x in module.get_initial_state().items()}
    for t in range(length, int(start.max()) + 1, length):  # All second windows, then all third ones...
        rows = torch.where(start == t)[0]
        out = module.forward_inference(take(windows | {Columns.STATE_IN: states}, rows - 1))
        for name, x in out[Columns.STATE_OUT].items():
            states[name][rows] = x
    return states


class MARWILLearner(TorchLearner):
    """Regression for the critic, and weighted cloning for the policy."""

    def compute_loss_for_module(self, *, module_id: str, config: Any, batch: Table, fwd_out: Table) -> Tensor:
        valid = batch["valid"]
        logp = Categorical(logits=fwd_out[Columns.ACTION_DIST_INPUTS]).log_prob(batch["action"])[valid]
        advantages = (batch["returns"] - self.module[module_id].compute_values(batch))[valid]
        critic_loss = advantages.square().mean()
        with torch.no_grad():  # Otherwise the critic learns to shrink the weights.
            weights = torch.exp(config.beta * advantages / (critic_loss.sqrt() + 1e-8))
        policy_loss = -(weights.clamp(max=config.max_weight) * logp).mean()
        self.metrics.log_value((module_id, "critic_loss"), critic_loss.item(), reduce="mean")
        return policy_loss + critic_loss


class OfflineConfig(AlgorithmConfig):
    """The settings. RLlib's MARWILConfig would refuse a beta above 1."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self._is_online = False  # Start no env runners. RLlib's MARWILConfig sets it too; there is no setter.
        self.log_path = ""  # Not `input_`, which would hand the file to Ray Data.
        self.beta, self.max_weight, self.gamma = 3.0, 20.0, 0.99  # A beta of 0 is behaviour cloning.
        self.window_length, self.windows_per_update = 20, 64  # Gradients reach back one window.
        self.iterations, self.episodes_per_iteration, self.updates_per_iteration = 8, 300, 50
        self.lr = [[0, 3e-3], [400, 1e-4]]  # [updates so far, learning rate], and a line between.

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(LSTMPolicy)


class RecurrentMARWIL(Algorithm):
    """Draw episodes, work out their returns and states with the network as it is, and learn from them."""

    def setup(self, config: OfflineConfig) -> None:
        super().setup(config)
        log = read_log(config.log_path)
        self.log = take(log, ~log["held_out"])

    # RLlib's versions of these two go through the env runners, and crash when there are none.
    restore_from_path = Checkpointable.restore_from_path

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> RLModule:
        return self.learner_group._learner.module[module_id]

    def training_step(self) -> None:
        config, module = self.config, self.get_module()
        rng = np.random.default_rng([config.seed, self.iteration])  # So a restored run goes on the same way.
        drawn = rng.permutation(self.log["episode"].unique().numpy())[: config.episodes_per_iteration]
        log = take(self.log, np.isin(self.log["episode"], drawn))
        with torch.no_grad():
            next_values = module.compute_values({"obs": log["next_obs"]})
        # Returns come first. RLlib's MARWIL cuts windows first, so its returns stop at each window's edge.
        log["returns"] = discounted_returns(log, next_values, config.gamma)
        windows = cut_windows(log, config.window_length)
        windows[Columns.STATE_IN] = rebuild_states(module, windows)
        for update in range(config.updates_per_iteration):
            batch = take(windows, rng.integers(len(windows["t"]), size=config.windows_per_update))
            updates_so_far = self.iteration * config.updates_per_iteration + update
            results = self.learner_group.update(
                batch=MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(batch)}, int(batch["valid"].sum())),
                timesteps={"num_env_steps_sampled_lifetime": updates_so_far},  # The clock of `lr`.
            )
            self.metrics.aggregate(results, key="learners")


def make_config(path: Path, seed: int) -> OfflineConfig:
    """A config whose spaces and scales come from the log. It names no env."""
    config, log = OfflineConfig(RecurrentMARWIL), read_log(path)
    config.log_path = os.path.abspath(path)
    std, mean = torch.std_mean(log["obs"], dim=0, correction=0)
    config.observation_space = gym.spaces.Box(-np.inf, np.inf, mean.shape, np.float32)
    config.action_space = gym.spaces.Discrete(int(log["action"].max()) + 1)
    scales = {"obs_mean": mean.tolist(), "obs_std": std.where(std > 1e-8, 1).tolist()}
    scales["value_scale"] = discounted_returns(log, 0 * log["reward"], config.gamma).abs().mean().item()
    return config.rl_module(model_config=scales).learners(learner_class=MARWILLearner).debugging(seed=seed)


@torch.no_grad()
def estimate_value(module: RLModule, log: Table, gamma: float) -> tuple[float, Tensor]:
    """Weighted per-decision importance sampling: the value, and the effective sample size at each step."""
    windows = cut_windows(log, 20)  # Any length gives the same answer.
    out = module.forward_inference(windows | {Columns.STATE_IN: rebuild_states(module, windows)})
    logp = Categorical(logits=out[Columns.ACTION_DIST_INPUTS]).log_prob(windows["action"])[windows["valid"]]
    steps = {"t": log["t"], "log_ratio": logp - log["action_prob"].log(), "reward": log["reward"]}
    episodes = cut_windows(steps, int(log["t"].max()) + 1)
    # Padding has a ratio of 1 and a reward of 0, so an episode that has ended keeps its weight.
    shares = episodes["log_ratio"].cumsum(dim=1).softmax(dim=0)
    rewards = (shares * episodes["reward"]).sum(dim=0)
    return float((gamma ** torch.arange(len(rewards)) * rewards).sum()), 1 / shares.square().sum(dim=0)


@torch.no_grad()
def play(module: RLModule, make_env: Callable, seed: int, greedy: bool, gamma: float = 1.0) -> float:
    """The mean discounted return of 20 episodes side by side, on the likeliest actions or on sampled ones."""
    envs = gym.vector.SyncVectorEnv([make_env] * 20)
    rng = np.random.default_rng([seed, 1])  # Not write_log's stream, so not the log's starts.
    obs, actions = envs.reset(seed=int(rng.integers(2**31)))[0], np.full(20, -1)
    state = {name: torch.stack([x] * 20) for name, x in module.get_initial_state().items()}
    totals, weights = np.zeros(20), np.ones(20)  # A weight drops to 0 when its env's first episode ends.
    while weights.any():
        step = {"obs": torch.tensor(obs).float()[:, None], "prev_action": torch.tensor(actions)[:, None]}
        out = module.forward_inference(step | {Columns.STATE_IN: state})
        logits, state = out[Columns.ACTION_DIST_INPUTS][:, 0].numpy(), out[Columns.STATE_OUT]
        actions = np.argmax(logits if greedy else logits + rng.gumbel(size=logits.shape), axis=1)
        obs, rewards, terminated, truncated, _ = envs.step(actions)
        totals, weights = totals + weights * rewards, weights * gamma * ~(terminated | truncated)
    return float(totals.mean())


def run(seed: int, log: Any = None, checkpoint: Any = None, env: bool = True) -> dict[str, Any]:
    """Write a log unless given one, train, save, load, estimate, and play if there is an env."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(checkpoint or scratch).resolve()  # RLlib takes a relative path for a bad URI.
        folder.mkdir(parents=True, exist_ok=True)
        if log is None:
            log = folder / f"example_log_{seed}.csv"
            write_log(log, make_env(), logger, EPISODES, 1000 * seed + 1)
        config, table = make_config(log, 1000 * seed + 1), read_log(log)
        if env and config.observation_space.shape != make_env().observation_space.shape:
            raise ValueError(f"The observations of {log} do not fit make_env. Change that, or pass --no-env.")
        algo = config.build_algo()
        for _ in range(config.iterations):
            steps = int(algo.train()["learners"]["__all_modules__"]["num_env_steps_trained_lifetime"])
        algo.save_to_path(folder)
        algo.stop()
        module = RLModule.from_checkpoint(folder / "learner_group/learner/rl_module" / DEFAULT_MODULE_ID)

    log_mean = float(table["reward"].sum() / (table["t"] == 0).sum())
    result = {"steps": steps, "log_mean": log_mean, "score": None, "passed": None}
    print(f"Trained on {steps:,} steps, repeats included, of a log whose mean return is {log_mean:.1f}.")
    held_out = take(table, table["held_out"])
    if (held_out["action_prob"] < 1).any():
        value, sizes = estimate_value(module, held_out, config.gamma)
        result |= {"estimate": value, "sample_size": float(sizes.min())}
        print(f"Discounted value of the sampling policy, estimated from the log: {value:.1f}")
        print(f"  Lowest effective sample size: {sizes.min():.1f} episodes. Under 30, trust it little.")
    else:
        print("No estimate: it needs four episodes or more, with the action_prob of a logger that explores.")
    if env:
        result["true_value"] = play(module, make_env, 1000 * seed + 1, greedy=False, gamma=config.gamma)
        result["score"] = play(module, make_env, 1000 * seed + 2, greedy=True)
        result["passed"] = result["score"] >= MARK and log_mean < LOG_MARK
        print(f"Discounted value of the sampling policy, measured in the env: {result['true_value']:.1f}")
        print(f"Greedy return: {result['score']:.1f}. The mark is {MARK}, from a log under {LOG_MARK}.")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="learn from this file")
    parser.add_argument("--checkpoint", type=Path, help="keep the checkpoint, and any log written, here")
    parser.add_argument("--no-env", dest="env", action="store_false", help="play nothing, and apply no mark")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not ray.is_initialized():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(include_dashboard=False)
    sys.exit(1 if run(**vars(options))["passed"] is False else 0)


if __name__ == "__main__":
    main()
