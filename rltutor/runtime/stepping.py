"""Repairs to how RLlib's runners step, seed and count their envs. `guards.install` puts them in place."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tree

from rltutor.errors import MAX_EPISODE_STEPS, EndlessEpisode, TrainingError

ENDED = "ended_episodes"  # The metrics under which a runner adds up the episodes that end.
EVERYBODY = "__all_modules__"
_LEAST_PATIENCE = 2000
_LARGEST = float(np.finfo(np.float32).max)  # Anything larger is infinite by the time a network has it.


def step(runner: Any, stock: Callable[..., Any], actions: Any) -> Any:
    """Stop, with the cause, at an env that raises, gives a number that is not finite, or never ends."""
    try:
        try:
            result = stock(runner, actions)
        except RuntimeError as empty:
            cause = empty.__cause__ or empty
            raise TrainingError(f"The env's step() raised {type(cause).__name__}: {cause}") from cause
        if isinstance(result, tuple):  # Or else the env failed, and RLlib has made a new one.
            _check_observations(runner, result[0], "step")
            _check_finite(result[1], "step", "a reward")
        # Only an episode that is sampled whole can grow this long. The first env stands for all.
        limit = getattr(runner, "patience", MAX_EPISODE_STEPS)
        if any(len(episode) >= limit for episode in getattr(runner, "_ongoing_episodes", ())[:1]):
            raise EndlessEpisode(limit)
    except (TrainingError, EndlessEpisode):
        runner._needs_initial_reset = True  # The envs are mid-step; the next sample starts afresh.
        raise
    return result


def reset(runner: Any, stock: Callable[..., Any], *, seed: int | None = None, **kwargs: Any) -> Any:
    """Seed each env once. A remote runner's envs, and any that replace failed ones, get a scrambled seed.

    RLlib gives env `i` of runner `k` the seed `seed + k + i`, so runners would share nearly all their envs.
    """
    if runner._seed is not None:
        env, count = getattr(runner, "_seeded", (None, 0))
        if env is runner.env:
            seed = None
        else:
            fresh = int(np.random.SeedSequence([runner._seed, count]).generate_state(1)[0])
            seed = fresh if count or runner.worker_index else runner._seed
            runner._seeded = runner.env, count + 1
    result = stock(runner, seed=seed, **kwargs)
    _check_observations(runner, result[0], "reset")
    return result


def log_episode(
    runner: Any, stock: Callable[..., None], length: int, ret: float, sec: float, *team: Any
) -> None:
    """Also log sums, which give an exact mean. RLlib's is a mean of the means of each sample's last few."""
    stock(runner, length, ret, sec, *team)
    by_module: Mapping[str, float] = team[1] if team else {}
    for name, earned in {EVERYBODY: ret, **by_module}.items():
        runner.metrics.log_dict({"return": float(earned), "count": 1}, key=(ENDED, name), reduce="sum")


def lifetime_steps(algo: Any) -> int:
    """The env steps that an algorithm has sampled or, offline, trained on."""
    sampled = algo.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0)
    return int(
        sampled or algo.metrics.peek(("learners", EVERYBODY, "num_env_steps_trained_lifetime"), default=0)
    )


def patience(algo: Any, env: Any) -> int:
    """The steps after which a greedy episode counts as endless. It follows training, never the clock."""
    env = getattr(env, "envs", [env])[0]
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("_max_episode_steps"):  # A TimeLimit.
        return MAX_EPISODE_STEPS
    steps, ended = (
        lifetime_steps(algo),
        algo.metrics.peek(("env_runners", "num_episodes_lifetime"), default=0),
    )
    return int(min(max(_LEAST_PATIENCE, steps / 20, 20 * steps / ended if ended else 0), MAX_EPISODE_STEPS))


def _check_observations(runner: Any, observations: Any, method: str) -> None:
    try:
        _check_finite(observations, method, "an observation")
    except TrainingError:
        # A reader's own connector may fill in what is missing, and their own module may expect infinities.
        modules = runner.module.values() if hasattr(runner.module, "values") else [runner.module]
        has_nan = any(np.isnan(leaf).any() for leaf in _floats(observations))
        if not any(map(_is_readers, [*runner._env_to_module.connectors, *([] if has_nan else modules)])):
            raise


def _check_finite(values: Any, method: str, what: str) -> None:
    leaves = _floats(values)
    if (
        leaves
        and not (sound := np.abs(numbers := np.concatenate(leaves, None, dtype=float)) <= _LARGEST).all()
    ):
        raise TrainingError(
            f"The env's {method}() gave {what} that is {numbers[~sound][0]:g}, so training has stopped. "
            "Nothing has learned from it: mend the env, and train on."
        )


def _floats(values: Any) -> list[np.ndarray]:
    if isinstance(values, np.ndarray) and values.dtype == object:  # A dict by agent for each env.
        values = values.tolist()
    return [leaf for leaf in map(np.asarray, tree.flatten(values)) if leaf.dtype.kind == "f"]


def _is_readers(part: Any) -> bool:
    return not type(part).__module__.startswith(("ray.", "rltutor."))
