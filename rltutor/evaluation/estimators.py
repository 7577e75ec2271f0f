"""Off-policy evaluation: what a policy would earn, from episodes that another policy played."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from rltutor.datasets.dataset import Dataset
from rltutor.datasets.episode import Episode
from rltutor.datasets.summary import probability_warnings
from rltutor.errors import InputError, check_choice, check_number
from rltutor.evaluation.doubts import MIN_EFFECTIVE_EPISODES, contradiction, impossible, unlogged_steps
from rltutor.evaluation.fqe import fitted_q_with_errors, held_out_values
from rltutor.evaluation.replaying import Replay
from rltutor.inference.agent import Agent
from rltutor.losses.importance import (
    cumulative_log_weights,
    doubly_robust_return,
    effective_sample_size,
    per_decision_return,
    weighted_mean,
)
from rltutor.spaces.actions import is_choice

METHODS = ("is", "wis", "pdis", "fqe", "dr")
_RESAMPLES = 1000


class EstimateWarning(UserWarning):
    """There is a reason not to believe an estimate."""


@dataclass(frozen=True)
class Estimate:
    """An estimate of a policy's expected return.

    Attributes:
        method: How it was made.
        value: The estimate. For "wis", NaN if the policy could have played none of the episodes.
        interval: A 95% bootstrap interval. It shows the luck of the sample, and no bias. Fitted networks
            are held fixed.
        effective_sample_size: How many of the policy's own episodes the data is worth:
            `sum(w)^2 / sum(w^2)` over the episodes' weights. For "fqe" it is that ratio over the weights of
            the Bellman errors, scaled to episodes.
        warnings: Reasons to doubt it. Each was also issued as an `EstimateWarning`.
        disagreement: For "fqe", what the logger's probabilities say against it, if anything. This too was
            issued as an `EstimateWarning`.
    """

    method: str
    value: float
    interval: tuple[float, float]
    effective_sample_size: float
    warnings: tuple[str, ...]
    disagreement: str | None = None

    def __repr__(self) -> str:
        low, high = self.interval
        summary = (
            f"{self.method}: {self.value:.4g} (95% interval {low:.4g} to {high:.4g}, "
            f"effective sample size {self.effective_sample_size:.0f})"
        )
        return "\n  ".join(filter(None, [summary, *self.warnings, self.disagreement]))


def estimate_value(
    agent: Agent,
    data: Dataset,
    *,
    method: str = "wis",
    gamma: float = 1.0,
    explore: bool = True,
    horizon: int | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate the mean of `rltutor.evaluate(agent, env, gamma=gamma, explore=explore)` without the env.

    The agent's memory is rebuilt from each episode's start, so the data needs no recurrent states.

    "fqe" fits a 64 by 64 network to the last three steps, two fading averages of the episode, the time and
    the agent's expected action. It then solves the last layer for the Bellman fixed point. "dr" takes its
    values from such a network, fitted to the other half of the episodes.

    A Box action on a bound carries the mass clipped onto it, as `record` logs it. If any logged action lies
    beyond the bounds, plain densities are compared. A log does not show which of its `epsilons` R2D2 drew,
    so its probabilities are averaged over them, given the episode's earlier actions.

    Args:
        agent: The policy to judge.
        data: Whole episodes. All methods but "fqe" need their `action_logp`.
        method: "is" (importance sampling), "wis" (weighted), "pdis" (per decision), "fqe" (fitted Q) or
            "dr" (doubly robust: a fitted Q, corrected by the weights).
        gamma: The discount of the return.
        explore: Judge the policy that samples its actions, not the one that takes the most likely.
        horizon: Count only this many steps of an episode. Default: the length of the longest.
        seed: For the bootstrap, and for fitting.
    """
    check_choice("method", method, METHODS)
    check_number("gamma", gamma, 0, 1)
    check_number("seed", seed, 0, whole=True)
    if isinstance(data, Dataset):
        data.require_rewards("estimate_value")
    if horizon is not None:
        check_number("horizon", horizon, 1, 1_000_000, whole=True)
        if isinstance(data, Dataset):
            data = data._with(_first_steps(episode, horizon) for episode in data.nested())

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        replay, data = Replay(agent, data, explore), data.nested()
        chosen, horizon = horizon, horizon or max(map(len, data))
        if method == "fqe":
            terms, effective, errors = fitted_q_with_errors(replay, data, gamma, horizon)
            statistic, doubts = _mean_of(terms), list[str]()
            disagreement = _cross_check(replay, data, terms, errors, gamma, horizon)
        else:
            statistic, effective, doubts = _importance_sampling(replay, data, method, gamma, horizon)
            disagreement = None

    rng, count = np.random.default_rng(seed), len(data)
    with np.errstate(invalid="ignore", over="ignore"):
        value = statistic(np.arange(count))
        resampled = np.array([statistic(rng.integers(count, size=count)) for _ in range(_RESAMPLES)])
    resampled = resampled[~np.isnan(resampled)]
    low, high = (
        np.quantile(resampled, [0.025, 0.975], method="nearest") if len(resampled) else (math.nan, math.nan)
    )

    if method in ("fqe", "dr"):
        if chosen is None and min(map(len, data)) < horizon and all(e.terminated for e in data):
            doubts.append(
                f"Only {horizon:,} steps were counted, as many as the longest episode has. If this "
                "policy may last longer, give the task's time limit as `horizon`."
            )
        doubts += impossible(value, data, gamma, horizon)
    if method == "fqe":
        doubts += unlogged_steps(data, gamma, horizon)
    if not effective >= MIN_EFFECTIVE_EPISODES:
        doubts.append(
            f"The {count:,} episodes are worth only {effective:.1f} of this policy's own, so trust neither "
            "the estimate nor its interval. Use more data, a closer logger, or a shorter horizon."
        )
    for doubt in filter(None, [*doubts, disagreement]):
        warnings.warn(doubt, EstimateWarning, stacklevel=2)
    return Estimate(method, value, (float(low), float(high)), effective, tuple(doubts), disagreement)


Statistic = Callable[[np.ndarray], float]  # From the indices of some episodes to the estimate that they give.


def _mean_of(terms: np.ndarray) -> Statistic:
    return lambda chosen: float(terms[chosen].mean())


@np.errstate(over="ignore", invalid="ignore")
def _importance_sampling(
    replay: Replay, data: Dataset, method: str, gamma: float, horizon: int
) -> tuple[Statistic, float, list[str]]:
    logged = _logged_logp(replay, data)
    so_far = [cumulative_log_weights(*pair) for pair in zip(replay.logp(), logged, strict=True)]
    log_weights = np.array([steps[-1] for steps in so_far])
    returns = np.array([episode.rewards @ gamma ** np.arange(len(episode)) for episode in data])

    doubts = probability_warnings(data)
    if not 0.5 <= (mean_weight := np.exp(log_weights).mean()) <= 2:
        doubts.append(
            f"The weights average {mean_weight:.2g}, not about 1. Either the logged probabilities are wrong, "
            "or the log lacks the episodes that this policy would play."
        )
    short = sum(len(episode) < horizon and not episode.terminated for episode in data)
    if short and method != "dr":
        doubts.append(
            f"{short:,} of {len(data):,} episodes were cut off before step {horizon:,}, and their missing "
            'rewards count as 0. Give a shorter horizon, or use method="fqe".'
        )

    effective = effective_sample_size(log_weights) if np.isfinite(log_weights).any() else 0.0
    if method == "wis":
        return lambda chosen: weighted_mean(log_weights[chosen], returns[chosen]), effective, doubts
    if method == "is":
        return _mean_of(np.exp(log_weights) * returns), effective, doubts
    if method == "dr":
        rows = zip(so_far, data, held_out_values(replay, data, gamma, horizon), strict=True)
        terms = [doubly_robust_return(steps, e.rewards, q, v, gamma) for steps, e, (q, v) in rows]
    else:
        terms = [per_decision_return(steps, e.rewards, gamma) for steps, e in zip(so_far, data, strict=True)]
    return _mean_of(np.array(terms)), effective, doubts


def _cross_check(
    replay: Replay, data: Dataset, terms: np.ndarray, errors: list[np.ndarray], gamma: float, horizon: int
) -> str | None:
    """What the logger's probabilities say against FQE, if the log has any that can be used."""
    try:
        logged = _logged_logp(replay, data)
    except InputError:
        return None
    if probability_warnings(data):
        return None
    log_ratios = [own - other for own, other in zip(replay.logp(), logged, strict=True)]
    return contradiction(terms, errors, log_ratios, data, gamma, horizon)


def _logged_logp(replay: Replay, data: Dataset) -> list[np.ndarray]:
    """The logger's log-probabilities, if importance sampling can use them."""
    logged = [episode.action_logp for episode in data if episode.action_logp is not None]
    if len(logged) < len(data):
        raise InputError(
            f"Importance sampling needs the logger's probabilities, and {len(data) - len(logged):,} "
            f'of {len(data):,} episodes have none. Use method="fqe", which does not need them.'
        )
    space = replay.policy.action_space
    if is_choice(space):
        if any((logp > 1e-6).any() for logp in logged):
            raise InputError(
                "Some action_logp are above 0. If the log holds probabilities, store their logarithms."
            )
    elif not replay.explore:
        raise InputError(
            "A greedy policy has no density over continuous actions, so importance sampling cannot judge it. "
            'Use explore=True, or method="fqe".'
        )
    return logged


def _first_steps(episode: Episode, steps: int) -> Episode:
    if len(episode) <= steps:
        return episode
    logp = None if episode.action_logp is None else episode.action_logp[:steps]
    return Episode(
        episode.observations[: steps + 1], episode.actions[:steps], episode.rewards[:steps], logp, False, True
    )
