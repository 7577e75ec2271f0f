"""R2D2 for a team, on plain RLlib: recurrent double Q-learning that obeys an action mask.

    python examples/r2d2_team.py --seed 0

It trains two drones, saves a checkpoint, and plays that in a fresh process which starts no Ray. Of the paper
(Kapturowski et al., 2019) it leaves out priorities, value rescaling and the ladder of exploration rates.

For your own problem, replace `Patrol` and the constants marked "task". Your `MultiAgentEnv` needs Discrete
actions, and observations {"observation": Box of about unit size, "action_mask": 1 where legal}.
Agents that differ need a policy each: change `policy_of`.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from gymnasium import spaces
from ray import cloudpickle
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module import MultiRLModule, RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env import MultiAgentEnv
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.spaces.space_utils import batch as stack
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from torch import Tensor, nn

MARK, STOP_AT, MAX_STEPS = 18.0, 26.0, 30_000  # task: the team's return to pass and to stop at; a cap
GAMMA = 0.8  # task: a flight's consequences are over in a few steps
WINDOW, BURN_IN = 16, 4  # task: a cue and its first reward should fit in one window
N_STEP, EPSILON, TAU = 3, 0.2, 0.05
CAPACITY, BATCH_SIZE, STEPS_PER_UPDATE = 10_000, 32, 16  # windows, windows, env steps


class Patrol(MultiAgentEnv):
    """Six sites form a ring. Each of two drones has a work order of three, shown only on the first step.

    Action i flies to site i, which pays 1 if it is on the drone's order and -1 if not. The last action
    hovers, for 0. A drone may fly only to a free site next to its own, and must hover while the order is on
    show. So without memory no action can depend on the order, and the expected return is exactly 0.
    """

    SITES, STEPS = 6, 24

    def __init__(self, config: dict | None = None) -> None:
        super().__init__()
        # Numbers, not names: RLlib batches agents in the order of a set, which for strings varies by process.
        self.agents = self.possible_agents = [0, 1]
        rows, mask = spaces.Box(0, 1, (3, self.SITES)), spaces.MultiBinary(self.SITES + 1)
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Dict(observation=rows, action_mask=mask))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(self.SITES + 1))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.t, self.positions = 0, self.np_random.permutation(self.SITES)[:2]
        self.orders = [self.np_random.permutation(self.SITES) < self.SITES / 2 for _ in self.agents]
        return self.observe(), {}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        rewards = dict.fromkeys(self.agents, 0.0)
        for agent in self.np_random.permutation(self.agents).tolist():  # A clash goes to a random drone.
            site = actions[agent]
            if not self.obs[agent]["action_mask"][site]:
                raise ValueError(f"Drone {agent} chose the illegal action {site}.")
            if site < self.SITES and site not in self.positions:
                self.positions[agent], rewards[agent] = site, 1.0 if self.orders[agent][site] else -1.0
        self.t += 1
        return self.observe(), rewards, {"__all__": False}, {"__all__": self.t == self.STEPS}, {}

    def observe(self) -> dict:
        self.obs, at = {}, np.eye(self.SITES, dtype=bool)
        for agent, site in enumerate(self.positions):
            order, other = self.orders[agent] & (self.t == 0), at[self.positions[1 - agent]]
            free = (at[site - 1] | at[(site + 1) % self.SITES]) & ~other & (self.t > 0)
            rows, mask = np.array([order, at[site], other], np.float32), np.array([*free, 1], np.int8)
            self.obs[agent] = {"observation": rows, "action_mask": mask}
        return self.obs


def td_target(rewards: Tensor, next_values: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """The one-step Bellman target. A time limit is no termination, so it bootstraps."""
    return rewards + gamma * torch.where(terminated, 0.0, next_values)


def n_step_target(
    rewards: Tensor, next_values: Tensor, terminated: Tensor, valid: Tensor, gamma: float, n: int
) -> Tensor:
    """Targets [B, T] with up to n real rewards. Each pass puts a step's target in the place of its value."""
    targets = td_target(rewards, next_values, terminated, gamma)
    for _ in range(n - 1):
        later = next_values.clone()
        later[:, :-1] = torch.where(valid[:, 1:], targets[:, 1:], next_values[:, :-1])
        targets = td_target(rewards, later, terminated, gamma)
    return targets


def epsilon_greedy(q: Tensor, mask: Tensor, epsilon: float) -> Tensor:
    """The best legal action of each row, or with probability epsilon a random legal one."""
    scores = torch.where(torch.rand_like(q[..., :1]) < epsilon, torch.rand_like(q), q)
    return scores.masked_fill(~mask, -torch.inf).argmax(-1)


def double_q_value(q_online: Tensor, q_target: Tensor, mask: Tensor) -> Tensor:
    """The target network's value of the online network's best legal action, or 0 if none is legal."""
    best = epsilon_greedy(q_online, mask, 0.0)
    return torch.where(mask.any(-1), q_target.gather(-1, best[..., None])[..., 0], 0.0)


class QNetwork(nn.Module):
    """An LSTM and a dueling head. The mask comes later: the mean advantage would spread its -inf."""

    def __init__(self, features: int, actions: int, size: int = 64) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, size, batch_first=True)
        self.head = nn.Sequential(nn.Linear(size + features, 128), nn.ReLU(), nn.Linear(128, 1 + actions))
        with torch.no_grad():  # torch's own start forgets half at each step. These units last 1 to 100 steps.
            self.lstm.weight_ih_l0.uniform_(-(features**-0.5), features**-0.5)
            input_gate, forget_gate, _, _ = self.lstm.bias_ih_l0.chunk(4)
            input_gate.copy_(-forget_gate.uniform_(1, 100).log_())

    def initial_state(self) -> dict[str, Tensor]:
        return {"h": torch.zeros(self.lstm.hidden_size), "c": torch.zeros(self.lstm.hidden_size)}

    def forward(self, observations: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """From observations [B, T, ...] and a state of [B, size], to values [B, T, actions] and a state."""
        features = observations.flatten(2).float()
        memory, (h, c) = self.lstm(features, (state["h"][None], state["c"][None]))
        out = self.head(torch.cat([memory, features], -1))
        return out[..., :1] + out[..., 1:] - out[..., 1:].mean(-1, keepdim=True), {"h": h[0], "c": c[0]}


class R2D2Module(TorchRLModule):
    """Chooses actions for the runner, and gives the learner both networks' values."""

    def setup(self) -> None:
        self.online = QNetwork(spaces.flatdim(self.observation_space["observation"]), self.action_space.n)
        self.target = deepcopy(self.online).requires_grad_(False)

    def get_initial_state(self) -> dict[str, Tensor]:
        return self.online.initial_state()

    @torch.no_grad()
    def _forward_inference(self, batch: dict, epsilon: float = 0.0, **kwargs: Any) -> dict:
        q, state = self.online(batch["obs"]["observation"], batch["state_in"])
        return {"actions": epsilon_greedy(q, batch["obs"]["action_mask"].bool(), epsilon), "state_out": state}

    def _forward_exploration(self, batch: dict, **kwargs: Any) -> dict:
        return self._forward_inference(batch, EPSILON)

    def _forward_train(self, batch: dict, **kwargs: Any) -> dict:
        inputs = batch["obs"]["observation"], batch["state_in"]
        return {"q": self.online(*inputs)[0], "q_target": self.target(*inputs)[0]}


def cut_windows(piece: SingleAgentEpisode, initial_state: dict, length: int, burn_in: int) -> Iterator[dict]:
    """Cut one agent's piece of an episode into padded windows, so that each step is valid in exactly one."""
    obs, size = piece.get_observations(), len(piece)
    for start in range(0, max(size - burn_in, 1), length - burn_in):
        steps, state = np.arange(start, start + length), initial_state
        if piece.t_started + start > 0:  # The state before a step is the one that the step before gave out.
            state = piece.get_extra_model_outputs("state_out", start - 1, neg_index_as_lookback=True)
        yield {
            "obs": {key: obs[key].take(range(start, start + length + 1), 0, mode="clip") for key in obs},
            "actions": piece.get_actions().take(steps, mode="clip"),
            "rewards": piece.get_rewards().take(steps, mode="clip").astype(np.float32),
            "terminated": (steps == size - 1) & piece.is_terminated,
            "valid": (steps < size) & (steps >= (start + burn_in if start else 0)),
            "state_in": {key: np.asarray(part) for key, part in state.items()},
        }


class R2D2Learner(TorchLearner):
    """One gradient step on a batch of windows, after which the target network follows a little."""

    def configure_optimizers_for_module(self, module_id: str, config: AlgorithmConfig) -> None:
        params = list(self.module[module_id].online.parameters())
        optimizer = torch.optim.Adam(params, lr=config.lr, fused=True)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=params)

    def compute_loss_for_module(self, *, module_id: str, config: Any, batch: dict, fwd_out: dict) -> Tensor:
        q, mask, valid = fwd_out["q"], batch["obs"]["action_mask"].bool(), batch["valid"]
        values = double_q_value(q, fwd_out["q_target"], mask)[:, 1:].detach()  # Step t looks at t + 1.
        targets = n_step_target(batch["rewards"], values, batch["terminated"], valid, config.gamma, N_STEP)
        taken = q[:, :-1].gather(-1, batch["actions"][..., None])[..., 0]
        return nn.functional.mse_loss(taken[valid], targets[valid])

    @torch.no_grad()
    def after_gradient_based_update(self, *, timesteps: dict) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        for module in self.module.values():
            for target, online in zip(module.target.parameters(), module.online.parameters(), strict=True):
                target.lerp_(online, TAU)


class R2D2(Algorithm):
    """Sample, store, replay. The replay is not in a checkpoint: a restored run fills a new one."""

    def setup(self, config: AlgorithmConfig) -> None:
        super().setup(config)
        self.replay: dict[str, deque] = defaultdict(lambda: deque(maxlen=CAPACITY))
        self.rng = random.Random(config.seed)

    def training_step(self) -> None:
        episodes, metrics = synchronous_parallel_sample(
            worker_set=self.env_runner_group, _uses_new_env_runners=True, _return_metrics=True
        )
        self.metrics.aggregate(metrics, key="env_runners")
        for episode in episodes:
            for piece in episode.agent_episodes.values():
                initial_state = self.get_module(piece.module_id).get_initial_state()
                self.replay[piece.module_id].extend(cut_windows(piece, initial_state, WINDOW, BURN_IN))

        for _ in range(max(1, sum(map(len, episodes)) // STEPS_PER_UPDATE)):
            drawn = {key: self.rng.choices(windows, k=BATCH_SIZE) for key, windows in self.replay.items()}
            batches = {key: SampleBatch(stack(windows)) for key, windows in drawn.items()}
            results = self.learner_group.update(batch=MultiAgentBatch(batches, BATCH_SIZE * WINDOW))
        self.metrics.aggregate(results, key="learners")
        self.env_runner_group.sync_weights(from_worker_or_learner_group=self.learner_group)


class R2D2Config(AlgorithmConfig):
    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(R2D2Module)


def policy_of(agent: Any, episode: Any = None, **kwargs: Any) -> str:
    """The agents share a policy, which means its weights and its replay. They never share a state."""
    return "team"


def make_config(env_class: type[MultiAgentEnv], seed: int) -> AlgorithmConfig:
    agents = env_class().possible_agents
    return (
        R2D2Config(algo_class=R2D2)
        .environment(env_class, disable_env_checking=True)  # RLlib's check plays at random, past the mask.
        .multi_agent(policies=set(map(policy_of, agents)), policy_mapping_fn=policy_of)
        # Not "complete_episodes": with a seed, that mode starts every sample from the same states.
        .env_runners(num_envs_per_env_runner=16, rollout_fragment_length=3 * WINDOW)
        # With the default of 1, an agent that is waiting for its turn at a cut loses its last state.
        .env_runners(episode_lookback_horizon=2 * len(agents))
        .learners(learner_class=R2D2Learner)
        .training(gamma=GAMMA, lr=3e-3)
        .reporting(min_sample_timesteps_per_iteration=3000)
        .debugging(seed=1000 * seed + 1)  # Env i gets this plus i, so runs are kept apart.
    )


@torch.no_grad()
def rollout(modules: dict[Any, RLModule], env: MultiAgentEnv, seeds: range) -> list[float]:
    """The team's greedy return in an episode for each seed. `modules` has each agent's recurrent module."""
    returns = []
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        states = {agent: stack([module.get_initial_state()]) for agent, module in modules.items()}
        total, done = 0.0, set()
        while "__all__" not in done:
            actions = {}
            for agent in obs.keys() - done:  # An agent that has left still gets a last observation.
                inputs = {"obs": stack([stack([obs[agent]])]), "state_in": states[agent]}  # B = T = 1
                out = modules[agent].forward_inference(convert_to_torch_tensor(inputs))
                states[agent] = out["state_out"]
                chosen = out["actions"] if "actions" in out else out["action_dist_inputs"].argmax(-1)
                actions[agent] = chosen.item()
            obs, rewards, terminated, truncated, _ = env.step(actions)
            total += sum(rewards.values())
            done |= {agent for agent, over in [*terminated.items(), *truncated.items()] if over}
        returns.append(total)
    return returns


def team_return(policies: MultiRLModule, env: MultiAgentEnv, seeds: range) -> float:
    return float(np.mean(rollout({a: policies[policy_of(a)] for a in env.possible_agents}, env, seeds)))


def play_in_fresh_process(folder: Path, env_class: type[MultiAgentEnv], seeds: range) -> float:
    """The team's mean return from a checkpoint, played in a new Python that starts no Ray."""

    def play() -> None:  # Only the networks are loaded. `Algorithm.from_checkpoint` would start Ray.
        policies = MultiRLModule.from_checkpoint(folder.resolve() / "learner_group/learner/rl_module")
        print(team_return(policies, env_class(), seeds))
        assert not ray.is_initialized()

    # cloudpickle sends along whatever `play` needs of a script or a notebook, which no child could import.
    command = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(command, input=cloudpickle.dumps(play), env=variables, capture_output=True)
    if child.returncode:
        raise RuntimeError(f"Playing the checkpoint failed:\n{child.stderr.decode(errors='replace')}")
    return float(child.stdout.split()[-1])


def train(algo: Algorithm, env: MultiAgentEnv, stop_at: float, max_steps: int) -> dict[int, float]:
    """Train until the greedy team earns `stop_at`. Returns what it earned, by env steps."""
    curve, steps, score = {}, 0, -np.inf
    while score < stop_at and steps < max_steps:
        steps = int(algo.train()["num_env_steps_sampled_lifetime"])
        score = curve[steps] = team_return(algo.env_runner.module, env, range(10**6, 10**6 + 40))
        print(f"{steps:>7,} steps: greedy return {score:.1f}", flush=True)
    return curve


def run(seed: int, checkpoint: Path | None = None) -> dict[str, Any]:
    algo = make_config(Patrol, seed).build_algo()
    steps = max(train(algo, Patrol(), STOP_AT, MAX_STEPS))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(checkpoint or scratch).resolve()  # RLlib takes a relative path for a broken URI.
        algo.save_to_path(folder)
        algo.stop()
        score = play_in_fresh_process(folder, Patrol, range(2 * 10**6, 2 * 10**6 + 100))
    print(f"From the checkpoint, in a fresh process: {score:.1f} over 100 new episodes. The mark is {MARK}.")
    print("Without memory the best is 0. No action was illegal: the env raises an error at the first.")
    return {"steps": steps, "score": score, "passed": score >= MARK}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train R2D2 for a team, and play its checkpoint.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="keep the checkpoint in this folder")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The network is too small to gain from more.
    if not ray.is_initialized():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(include_dashboard=False)
    sys.exit(0 if run(args.seed, args.checkpoint)["passed"] else 1)


if __name__ == "__main__":
    main()
