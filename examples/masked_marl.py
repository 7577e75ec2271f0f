"""Two agents, a policy each, and actions that are sometimes illegal: action masking on RLlib's own PPO.

    python examples/masked_marl.py [--seed N] [--lstm] [--checkpoint DIR]

Red and blue skipper two fishing boats. The script trains both, saves a checkpoint, loads it and plays it.
It passes if no action was illegal, in training or in play, and if each policy earns more than any constant
choice earns in its place, against the other's policy and on the same episodes.

For your own problem:
- Env: pass your `MultiAgentEnv` class to `run` as `env_class`, and set the three constants marked "task".
  Each agent needs a `Discrete` action space, and observations of the form
  {"observation": a Box of any shape, scaled to about 1, "action_mask": a 0 or 1 for each action}.
  Agents are named by strings, may differ in their spaces, and may act at once or in turn.
- Network: change `setup` in `MaskedModule` or `MaskedLSTMModule`.
- PPO: `PPO_SETTINGS` suit rewards that come at once. For late ones, raise gamma and lambda_ towards 1.
  Where one agent's gain is the other's loss, returns do not show progress: set TARGET_RETURN to infinity,
  and keep both exploring with an entropy_coeff of about 0.2 and an lr of about 0.003.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule, MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from torch import Tensor, nn

TARGET_RETURN = 6.7  # Task: training stops once every agent's mean return is this high.
MAX_STEPS = 30_000  # Task: the cap on env steps.
TEST_EPISODES = 50  # Task: played by the policies, and again for each agent and each constant choice.

MODEL_CONFIG = {"hidden": 64, "max_seq_len": 16}  # RLlib trains a memory on pieces of max_seq_len steps.
PPO_SETTINGS = {
    "train_batch_size_per_learner": 1024,
    "minibatch_size": 256,
    "num_epochs": 6,
    "lr": 0.01,
    "gamma": 0.9,
    "lambda_": 0.5,
    "entropy_coeff": 0.01,
    # PPO's clip is enough, and `TorchCategorical.kl` is infinite once a legal action's odds underflow.
    "use_kl_loss": False,
    # By default `PPOTorchLearner` caps the squared value error at 10, so a larger one has no gradient.
    "vf_clip_param": float("inf"),
    # `MiniBatchCyclicIterator` would shuffle the policies' batches in an order that varies by process.
    "shuffle_batch_per_epoch": False,
}

SHOALS = (0.0, 0.0, 0.0, 0.1, 0.2, 0.6, 0.8, 1.0)  # Tonnes of fish, one shoal to each fishing ground.
DAYS = 12  # The length of an episode.
REST = 2  # The days for which a ground is closed after it has been fished.


class Fishery(MultiAgentEnv):
    """Each day the shoals move at random, and both boats see where to. Each picks a ground and takes its
    fish, or half if both pick the same. A ground that has been fished is then closed to both."""

    def __init__(self, config: dict | None = None) -> None:
        super().__init__()
        self.agents = self.possible_agents = ["red", "blue"]
        grounds = len(SHOALS)
        view = gym.spaces.Dict(
            observation=gym.spaces.Box(0, 1, (2 * grounds + 1,), np.float32),
            action_mask=gym.spaces.MultiBinary(grounds),
        )
        self.observation_spaces = dict.fromkeys(self.agents, view)
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(grounds))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.day, self.closed_for = 0, np.zeros(len(SHOALS), int)
        return self.new_day(), {}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        boats = np.bincount(list(actions.values()), minlength=len(SHOALS))
        boats[self.closed_for > 0] = 0  # A boat is turned away from a closed ground.
        catch = np.where(boats > 0, self.fish / np.maximum(boats, 1), 0)
        rewards = {agent: float(catch[ground]) for agent, ground in actions.items()}
        self.closed_for = np.where(boats > 0, REST, np.maximum(self.closed_for - 1, 0))
        self.day += 1
        return self.new_day(), rewards, {"__all__": self.day == DAYS}, {"__all__": False}, {}

    def new_day(self) -> dict[str, dict[str, np.ndarray]]:
        self.fish = self.np_random.permutation(SHOALS)
        features = np.float32([*self.fish, *self.closed_for / REST, self.day / DAYS])
        mask = np.int8(self.closed_for == 0)
        return {agent: {"observation": features, "action_mask": mask} for agent in self.agents}


def mask_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Give the actions whose mask is 0 a probability of exactly 0. Both are [..., actions]."""
    # Finite, because RLlib pads sequences with rows whose mask is all 0, and a softmax of all -inf is NaN.
    return logits.masked_fill(mask == 0, -1e9)


def features_of(batch: dict[str, Any]) -> Tensor:
    """A batch's observations without their masks, as floats: [B, features], or [B, T, features]."""
    obs = batch[Columns.OBS]
    return obs["observation"].float().reshape(*obs["action_mask"].shape[:-1], -1)


class MaskedModule(TorchRLModule, ValueFunctionAPI):
    """One agent's policy and critic, without memory."""

    def setup(self) -> None:
        inputs = gym.spaces.flatdim(self.observation_space["observation"])
        hidden = self.model_config["hidden"]
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
            for outputs in (int(self.action_space.n), 1)
        )

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        # Sampling, the loss and play all come through here, so they all see the same masked policy.
        logits = self.actor(features_of(batch))
        return {Columns.ACTION_DIST_INPUTS: mask_logits(logits, batch[Columns.OBS]["action_mask"])}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        return self.critic(features_of(batch)).squeeze(-1)


class MaskedLSTMModule(TorchRLModule, ValueFunctionAPI):
    """The same with memory. Because it has an initial state, RLlib gives its batches a time axis."""

    def setup(self) -> None:
        inputs = gym.spaces.flatdim(self.observation_space["observation"])
        hidden = self.model_config["hidden"]
        self.lstm = nn.LSTM(inputs, hidden, batch_first=True)
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(inputs + hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
            for outputs in (int(self.action_space.n), 1)
        )

    def get_initial_state(self) -> dict[str, Tensor]:
        return {"h": torch.zeros(self.lstm.hidden_size), "c": torch.zeros(self.lstm.hidden_size)}

    def remember(self, batch: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Each step's features beside the LSTM's output, and the state after the last step."""
        features, state = features_of(batch), batch[Columns.STATE_IN]
        # RLlib's states are [B, hidden]. Torch's are [layers, B, hidden], even with batch_first.
        memory, (h, c) = self.lstm(features, (state["h"][None], state["c"][None]))
        return torch.cat([features, memory], -1), {"h": h[0], "c": c[0]}

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        seen, state = self.remember(batch)
        logits = mask_logits(self.actor(seen), batch[Columns.OBS]["action_mask"])
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.STATE_OUT: state}

    def compute_values(self, batch: dict[str, Any], embeddings: Tensor | None = None) -> Tensor:
        return self.critic(self.remember(batch)[0]).squeeze(-1)


class SortedModules(MultiRLModule):
    """Holds all the policies. RLlib takes agents from a set (`MultiAgentEpisode.get_agents_that_stepped`),
    so who draws an action first depends on the process's string hashes, and a seed would not fix the run."""

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return super()._forward_exploration(dict(sorted(batch.items())), **kwargs)


def count_illegal(*, samples: list, metrics_logger: Any, **kwargs: Any) -> None:
    """A callback for `on_sample_end`: check every action that a runner took against its mask."""
    illegal = 0
    for episode in samples:
        for steps in episode.agent_episodes.values():
            masks = steps.get_observations()["action_mask"]
            illegal += int((masks[np.arange(len(steps)), steps.get_actions()] == 0).sum())
    metrics_logger.log_value("illegal_actions", illegal, reduce="sum")


def make_config(env_class: type[MultiAgentEnv], seed: int, lstm: bool) -> PPOConfig:
    """Stock PPO, with a masking policy for each of the env's agents, named after that agent."""
    agents = sorted(env_class().possible_agents)
    module_class = MaskedLSTMModule if lstm else MaskedModule
    specs = {agent: RLModuleSpec(module_class, model_config=MODEL_CONFIG) for agent in agents}
    return (
        PPOConfig()
        # RLlib's env check (`check_multiagent_environments`) takes a random action, whatever the mask says.
        .environment(env_class, disable_env_checking=True)
        .multi_agent(policies=agents, policy_mapping_fn=lambda agent, episode, **kwargs: agent)
        .rl_module(rl_module_spec=MultiRLModuleSpec(SortedModules, rl_module_specs=specs))
        .env_runners(num_env_runners=0, num_envs_per_env_runner=32)
        # `MultiAgentEpisode.cut` looks back in env steps. With the default of 1, an agent that is waiting
        # for its turn loses its last LSTM state, and the learner raises an IndexError. Keep two rounds.
        .env_runners(episode_lookback_horizon=2 * len(agents))
        .callbacks(on_sample_end=count_illegal)
        .training(**PPO_SETTINGS)
        .debugging(seed=1000 * seed + 1)  # RLlib seeds env i with seed + i, so keep runs far apart.
    )


def train(algo: PPO, target: float, max_steps: int) -> Iterator[dict[str, Any]]:
    """Train until every agent's mean return reaches `target`. Yields each iteration's figures."""
    steps = illegal = 0
    while steps < max_steps:
        sampled = algo.train()["env_runners"]
        steps = int(sampled["num_env_steps_sampled_lifetime"])
        illegal += int(sampled["illegal_actions"])
        returns = dict(sorted(sampled.get("agent_episode_returns_mean", {}).items()))
        yield {"steps": steps, "illegal": illegal, "returns": returns}
        if returns and min(returns.values()) >= target:
            return


def load_modules(checkpoint: str | Path) -> dict[str, RLModule]:
    """The policies in an algorithm's checkpoint, by name. This builds no algorithm, and needs no Ray."""
    # RLlib hands the path to pyarrow, which takes a relative one for a malformed URI.
    folder = Path(checkpoint).resolve() / "learner_group" / "learner" / "rl_module"
    return dict(sorted(MultiRLModule.from_checkpoint(folder).items()))


class Player:
    """Plays one agent with a module's likeliest action, and keeps that agent's recurrent state."""

    def __init__(self, module: RLModule) -> None:
        self.module = module
        self.reset()

    def reset(self) -> None:
        self.state = {name: value[None] for name, value in self.module.get_initial_state().items()}

    def act(self, obs: dict[str, np.ndarray]) -> int:
        axes = (None, None) if self.module.is_stateful() else (None,)  # A batch of one, and a time of one.
        tensors = {name: torch.tensor(value)[axes] for name, value in obs.items()}
        out = self.module.forward_inference({Columns.OBS: tensors, Columns.STATE_IN: self.state})
        self.state = out.get(Columns.STATE_OUT, {})
        return int(out[Columns.ACTION_DIST_INPUTS].argmax())


class Constant:
    """A player who always takes `action`, or where that is illegal, a legal action drawn evenly at random."""

    def __init__(self, action: int) -> None:
        self.action, self.rng = action, np.random.default_rng(action)

    def reset(self) -> None:
        pass

    def act(self, obs: dict[str, np.ndarray]) -> int:
        legal = np.flatnonzero(obs["action_mask"])
        return self.action if self.action in legal else int(self.rng.choice(legal))


def play(env: MultiAgentEnv, players: dict[str, Any], seeds: range) -> tuple[dict[str, float], int]:
    """Play an episode for each seed. Returns each agent's mean return, and the number of illegal actions."""
    totals, illegal = dict.fromkeys(players, 0.0), 0
    for seed in seeds:
        observations, _ = env.reset(seed=seed)
        for player in players.values():
            player.reset()
        done: set[str] = set()
        while "__all__" not in done:
            # Whoever gets an observation acts next, unless it is that agent's last.
            acting = {agent: obs for agent, obs in observations.items() if agent not in done}
            actions = {agent: players[agent].act(obs) for agent, obs in acting.items()}
            illegal += sum(not obs["action_mask"][actions[agent]] for agent, obs in acting.items())
            observations, rewards, terminated, truncated, _ = env.step(actions)
            for agent, reward in rewards.items():
                totals[agent] += float(reward)
            done |= {agent for flags in (terminated, truncated) for agent, over in flags.items() if over}
    return {agent: total / len(seeds) for agent, total in totals.items()}, illegal


def compare(env: MultiAgentEnv, modules: dict[str, RLModule], seeds: range) -> tuple[dict, dict, int]:
    """By agent, its policy's return and that of each constant choice in its place. Then illegal actions."""
    team = {agent: Player(module) for agent, module in modules.items()}
    returns, illegal = play(env, team, seeds)
    constants: dict[str, list[float]] = {agent: [] for agent in team}
    for agent in team:
        for action in range(env.get_action_space(agent).n):
            earned, more = play(env, team | {agent: Constant(action)}, seeds)
            constants[agent].append(earned[agent])
            illegal += more
    return returns, constants, illegal


def run(
    seed: int, lstm: bool = False, checkpoint: str | None = None, env_class: type[MultiAgentEnv] = Fishery
) -> dict[str, Any]:
    """Train, save, load and play. `score` is the least that an agent leads its best constant choice by."""
    algo = make_config(env_class, seed, lstm).build_algo()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for last in train(algo, TARGET_RETURN, MAX_STEPS):
                earned = "".join(f"  {agent} {value:5.2f}" for agent, value in last["returns"].items())
                print(f"{last['steps']:7,} steps{earned}")
            saved = algo.save_to_path(Path(checkpoint or scratch).resolve())
        finally:
            algo.stop()
        modules = load_modules(saved)

    first = 1000 * seed + 500  # Beyond the seeds of the training envs.
    returns, constants, illegal = compare(env_class(), modules, range(first, first + TEST_EPISODES))
    result: dict[str, Any] = {"steps": last["steps"], "illegal": last["illegal"] + illegal}
    for agent, earned in returns.items():
        best = max(constants[agent])
        result |= {f"{agent}_return": earned, f"{agent}_constant": best}
        print(f"{agent} earns {earned:.2f}. The best constant choice in its place earns {best:.2f}.")
    print(f"Illegal actions: {last['illegal']} in training, {illegal} in play")
    score = min(returns[agent] - max(constants[agent]) for agent in returns)
    return result | {"score": score, "passed": score > 0 and result["illegal"] == 0}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train red and blue by masked PPO, and play them.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lstm", action="store_true", help="give each policy a memory")
    parser.add_argument("--checkpoint", metavar="DIR", help="keep the checkpoint in this folder")
    args = parser.parse_args()
    torch.set_num_threads(1)  # More only slow down networks this small.
    if not ray.is_initialized():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(include_dashboard=False)
    passed = run(args.seed, args.lstm, args.checkpoint)["passed"]
    print("Passed." if passed else "Missed the mark.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
