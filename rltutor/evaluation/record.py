"""Play a policy, and keep what it did as a dataset."""

import contextlib
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from gymnasium import spaces

import rltutor
from rltutor.datasets.dataset import Dataset
from rltutor.datasets.episode import Episode
from rltutor.datasets.validation import check_space, conform
from rltutor.datasets.writer import DatasetWriter
from rltutor.evaluation.playing import PolicyLike, play_together, run_episodes
from rltutor.files import PathLike
from rltutor.inference.agent import Agent
from rltutor.runtime.adapt import EnvSpec, make_env


def record(
    policy: PolicyLike,
    env: EnvSpec,
    *,
    episodes: int = 100,
    seed: int = 0,
    explore: bool = True,
    path: PathLike | None = None,
) -> Dataset:
    """Record whole episodes, with the log-probability that `policy` gave each action.

    If it is interrupted, this warns and returns the episodes that had finished.

    Args:
        policy: An Agent, or a function of the observation. To log probabilities, a function returns
            `Choice(action, logp)`.
        env: A Gymnasium id, or a function that makes the env. Dict and Tuple observations are stored flat.
        episodes: How many to play.
        seed: Episode `i` starts from `env.reset(seed=seed + i)`.
        explore: Whether an Agent samples its actions. A function decides that for itself.
        path: Also write each episode to this file as it ends, so that a crash does not lose it.
    """
    with contextlib.closing(make_env(env)) as sample:
        seen, action_space = sample.observation_space, sample.action_space
        env_name = sample.spec.id if sample.spec else type(sample.unwrapped).__name__
    nested = isinstance(seen, spaces.Dict | spaces.Tuple)
    stored = spaces.flatten_space(seen) if nested else seen
    check_space("observation_space", stored)
    check_space("action_space", action_space)
    provenance = {
        "env": env_name,
        "policy": getattr(policy, "__name__", type(policy).__name__),
        "seed": seed,
        "explore": explore,
        "rltutor": rltutor.__version__,
    }

    finished: dict[int, Episode] = {}  # By number. An Agent plays many at once, and they end in any order.
    writer = None if path is None else DatasetWriter(path, stored, action_space, provenance=provenance)

    def keep(its_seed: int, episode: Episode) -> None:
        number = its_seed - int(seed)
        if nested:
            flat = np.array([spaces.flatten(seen, obs) for obs in episode.observations])
            episode = replace(episode, observations=flat)
        finished[number] = conform(episode, stored, action_space, name=f"Episode {number}")
        if writer:
            writer._add(finished[number], number)

    try:
        with writer or contextlib.nullcontext():
            together = partial(play_together, on_end=keep)
            for _ in run_episodes(together, policy, env, episodes=episodes, seed=seed, explore=explore):
                pass
    except KeyboardInterrupt:
        if not finished:
            raise
        message = f"Interrupted: keeping {len(finished)} of {episodes} episodes."
        if isinstance(policy, Agent):
            message += " An Agent plays many at once, so the longer ones may be missing."
        warnings.warn(message, stacklevel=2)
    return Dataset((finished[n] for n in sorted(finished)), stored, action_space, provenance=provenance)
