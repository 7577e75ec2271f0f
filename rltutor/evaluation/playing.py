"""Play a policy in an env, and keep what happened."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rltutor.datasets.episode import Episode
from rltutor.envs.masks import has_mask
from rltutor.errors import MAX_EPISODE_STEPS, EndlessEpisode, InputError, check_number
from rltutor.inference.agent import Agent
from rltutor.runtime.adapt import EnvSpec, make_env

_ENVS_AT_ONCE = 32


class Choice(NamedTuple):
    """What a policy function returns if it knows the log-probability of its action."""

    action: Any
    logp: float


PolicyLike = Agent | Callable[[Any], Any]


def play(policy: PolicyLike, env: EnvSpec, *, episodes: int, seed: int, explore: bool) -> Iterator[Episode]:
    """Yield exactly `episodes` whole episodes, the `i`th from `env.reset(seed=seed + i)`.

    An Agent plays many at once, with memories of its own and random numbers drawn from `seed`. Its
    `action_logp` is 0 when it is greedy. A function plays one at a time, after its `reset()`, if any.
    """
    return run_episodes(play_together, policy, env, episodes=episodes, seed=seed, explore=explore)


def run_episodes(
    together: Callable[..., list[Any]], policy: Any, env: EnvSpec, *, episodes: int, seed: int, explore: bool
) -> Iterator[Any]:
    """Make the envs, and yield what `together(policy, envs, seed, explore)` gives for batches of them."""
    check_number("episodes", episodes, 1, whole=True)
    check_number("seed", seed, 0, whole=True)
    players = list(policy.values()) if isinstance(policy, Mapping) else [policy]
    for player in players:
        if not isinstance(player, Agent) and not callable(player):
            raise InputError(
                f"A policy is an Agent or a function of the observation, not a {type(player).__name__}. "
                "For an algorithm or a checkpoint, pass rltutor.load_agent(...) of it."
            )
    at_once = min(episodes, _ENVS_AT_ONCE) if all(isinstance(player, Agent) for player in players) else 1
    lift = isinstance(policy, Agent) and any(has_mask(p.observation_space) for p in policy.policies.values())
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(contextlib.closing(make_env(env, lift=lift))) for _ in range(at_once)]
        if len({id(_innermost(one)) for one in envs}) < at_once:
            envs = envs[:1]  # The factory hands out one and the same env.
        for first in range(0, episodes, len(envs)):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed + first)
                played = together(policy, envs[: episodes - first], int(seed) + first, explore)
            yield from played


def _innermost(env: Any) -> Any:
    """`env.unwrapped`, but also through the multi-agent adapters, which RLlib must take for envs."""
    return _innermost(env.env) if "env" in vars(env) and hasattr(env.env, "unwrapped") else env


@dataclass
class _Game:
    env: gym.Env
    memory: Any
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    logps: list[float | None] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False

    def step(self, action: Any, logp: float | None) -> None:
        self.actions.append(_snapshot(action))
        obs, reward, terminated, truncated, _ = self.env.step(action)
        self.observations.append(_snapshot(obs))
        self.rewards.append(float(reward))
        self.logps.append(logp)
        self.terminated, self.truncated = bool(terminated), bool(truncated and not terminated)
        if self.memory is not None:
            self.memory.prev_reward = float(reward)

    def episode(self) -> Episode:
        logps = None if None in self.logps else np.array(self.logps, float)
        columns = (_column(self.observations), _column(self.actions), np.array(self.rewards))
        return Episode(*columns, logps, self.terminated, self.truncated)


def play_together(
    policy: PolicyLike,
    envs: Sequence[gym.Env],
    seed: int,
    explore: bool,
    on_end: Callable[[int, Episode], None] | None = None,
    max_steps: int = MAX_EPISODE_STEPS,
) -> list[Episode]:
    """One episode in each of `envs`. `on_end` is given each one's seed and steps the moment it ends."""
    if isinstance(envs[0], MultiAgentEnv):
        raise InputError("This works with one agent, but the env has several. Wrap it as a Gymnasium env.")
    if isinstance(policy, Mapping) or isinstance(policy, Agent) and policy.policy_mapping is not None:
        raise InputError("The policy is for several agents, but this env has one. Use the team's own env.")
    if isinstance(policy, Agent):
        _check_actions_fit(policy, envs[0])
    elif hasattr(policy, "reset"):
        policy.reset()
    games = [
        _Game(
            env,
            policy.policy_of().new_memory() if isinstance(policy, Agent) else None,
            [_snapshot(env.reset(seed=seed + i)[0])],
        )
        for i, env in enumerate(envs)
    ]
    ended: dict[int, Episode] = {}
    while live := {i: game for i, game in enumerate(games) if i not in ended}:
        choices = _choose(policy, list(live.values()), explore)
        for (i, game), (action, logp) in zip(live.items(), choices, strict=True):
            game.step(action, logp)
            if game.terminated or game.truncated:
                ended[i] = game.episode()
                if on_end:
                    on_end(seed + i, ended[i])
            elif len(game.rewards) >= max_steps:
                raise EndlessEpisode(max_steps)
    return [ended[i] for i in range(len(games))]


def _choose(policy: PolicyLike, games: Sequence[_Game], explore: bool) -> list[tuple[Any, float | None]]:
    observations = [game.observations[-1] for game in games]
    if not isinstance(policy, Agent):
        choice = policy(_snapshot(observations[0]))
        return [choice if isinstance(choice, Choice) else (choice, None)]
    actions, logps = policy.policy_of().step(observations, [game.memory for game in games], explore)
    known = [None if explore else 0.0] * len(games) if logps is None else logps.tolist()
    return list(zip(actions, known, strict=True))


def _check_actions_fit(agent: Agent, env: gym.Env) -> None:
    if (trained := agent.policy_of().action_space) != env.action_space:
        raise InputError(
            f"The agent acts in {trained}, but this env takes {env.action_space}. Use its own env."
        )


def _snapshot(value: Any) -> Any:
    """A copy, since envs and policies may reuse their arrays."""
    return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)


def _column(values: list[Any]) -> np.ndarray:
    """One entry a step: a plain array, or an array of objects for Dict and Tuple spaces."""
    if tree.is_nested(values[0]) and not isinstance(values[0], list):
        return np.fromiter(values, object, len(values))
    return np.array(values)
