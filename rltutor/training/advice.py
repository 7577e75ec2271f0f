"""What a random policy earns, and why a run may have ended no better than that."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
import pandas as pd

from rltutor.envs.masks import MASK, has_mask, random_legal_action
from rltutor.envs.tasks import draw_tasks, set_task
from rltutor.errors import figure
from rltutor.evaluation.evaluate import evaluate
from rltutor.runtime.adapt import env_of, make_env
from rltutor.runtime.randomness import same_random_numbers
from rltutor.runtime.stepping import patience

_EPISODES, _MOST_STEPS = 20, 10_000
_RANDOM: WeakKeyDictionary[Any, np.ndarray] = WeakKeyDictionary()


def random_returns(algo: Any) -> np.ndarray:
    """Returns of random legal play. Empty if there is no env, no episode ends, or a team's returns cancel."""
    if algo not in _RANDOM:
        _RANDOM[algo] = np.zeros(0)
        # An env may raise at actions that no policy would take, and that must not end a run.
        with contextlib.suppress(Exception), same_random_numbers():
            returns = np.array(list(_play_at_random(algo)))
            _RANDOM[algo] = returns[:0] if algo.config.is_multi_agent and not returns.any() else returns
    return _RANDOM[algo]


def _play_at_random(algo: Any) -> Iterator[float]:
    with contextlib.closing(make_env(env_of(algo.config))) as env:
        team, rng, steps = algo.config.is_multi_agent, np.random.default_rng(0), 0
        actions = copy.deepcopy(gym.spaces.Dict(env.action_spaces) if team else env.action_space)
        actions.seed(0)

        def anyone(obs: Any, space: gym.Space = actions) -> Any:
            return random_legal_action(obs[MASK], space, rng) if has_mask(obs) else space.sample()

        def everyone(seen: Mapping[Any, Any]) -> dict[Any, Any]:
            return {agent: anyone(obs, actions[agent]) for agent, obs in seen.items()}

        limit = patience(algo, env)

    for seed in range(_EPISODES):

        def make(seed: int = seed) -> Any:
            made = env_of(algo.config)()
            if hasattr(algo, "sample_tasks"):
                made.reset(seed=seed)
                set_task(made, draw_tasks(made, 1)[0])
            return made

        played = evaluate(everyone if team else anyone, make, episodes=1, seed=seed, max_steps=limit)
        yield played.mean
        if (steps := steps + played.lengths[0]) > _MOST_STEPS and seed >= 2:
            return


def advice(algo: Any, table: pd.DataFrame) -> str | None:
    """What to tell the user, if the run in `table` has ended no better than random."""
    greedy, explored = table["greedy_return"].dropna(), table["return_mean"].dropna()
    if not len(greedy) and not len(explored) or len(random := random_returns(algo)) < 2:
        return None
    ended = greedy.iloc[-1] if len(greedy) else explored.iloc[-max(1, len(explored) // 5) :].mean()
    if ended > random.mean() + random.std(ddof=1) / len(random) ** 0.5:
        return None
    causes = [*_causes(algo, table, random)][:3] or [
        "Its metrics show no fault. Train for longer, or check that the reward pays for what you want."
    ]
    verdict = (
        f"It ends at {figure(ended)}, which is no better than a random policy's {figure(random.mean())}."
    )
    return "\n- ".join([verdict, *causes])


def _causes(algo: Any, table: pd.DataFrame, random: np.ndarray) -> Iterator[str]:
    """The likeliest first."""

    def series(name: str) -> list[pd.Series]:
        found = (table[column].dropna() for column in table if str(column).rpartition("/")[2] == name)
        return [values for values in found if len(values)]

    explored = table["return_mean"].dropna()
    returns = np.concatenate([explored, random])
    if not series("total_loss"):
        yield "It has made no update yet. Train past `num_steps_sampled_before_learning_starts`."
        return
    if not np.ptp(explored if len(explored) >= 3 else returns):  # A random episode may have been luckier.
        yield (
            f"Every training episode has earned {figure(returns[0])}, so there is nothing to learn from. "
            "Check the reward, make it less sparse, or start nearer the goal."
        )
    if any(abs(q.iloc[-1]) > 10 * np.abs(returns).max() > 0 for q in series("q_mean")):
        yield "Its Q-values are over ten times any return. Lower the learning rate, `tau` or `gamma`."
    if any(0 <= entropy.iloc[-1] < 0.05 * entropy.iloc[0] for entropy in series("entropy")):
        yield "Its entropy has collapsed. Lower the learning rate, or pay more for entropy."
    if (updates := len(series("total_loss")[0])) < 10:
        yield f"It has learned for only {updates} iteration{'s' * (updates > 1)}. Train for longer."
    if any(explained.tail(3).median() < 0.05 for explained in series("vf_explained_var")):
        yield (
            "Its critic explains none of the returns. If the observation hides something, add a memory; if "
            "rewards follow actions quickly, lower `gamma`."
        )
    if series("q_mean") and algo.config.gamma > 0.95:
        yield (
            "With so long a horizon, what one action changes may be lost in the size of its Q-values. If "
            "rewards follow actions within ten steps or so, try `gamma=0.9`."
        )
    if any(share.iloc[-1] < 0.02 for share in series("effective_share")):
        yield "A few steps of the log have nearly all the weight. Lower `beta`."
