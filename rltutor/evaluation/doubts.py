"""Checks of a fitted estimate against what else the log shows."""

import numpy as np

from rltutor.datasets.dataset import Dataset
from rltutor.losses.importance import effective_sample_size, per_decision_return, weighted_mean

MIN_EFFECTIVE_EPISODES = 30
_STANDARD_ERRORS = 4  # A gap must be this sure,
_SHARE_OF_SPREAD = 0.1  # and this large beside the standard deviation of the logged returns.
_ADVICE = (
    "The logger may have acted on something that the log does not hold, which misleads FQE. Or else the fit "
    'is poor, or the probabilities are wrong. If they are the logger\'s own, prefer method="dr" or "wis".'
)


def _returns(data: Dataset, gamma: float) -> np.ndarray:
    return np.array([e.rewards @ gamma ** np.arange(len(e)) for e in data.nested()])


def _leeway(returns: np.ndarray) -> float:
    """The share of a return by which a fit may miss: 1%, rising to 5% as the logged returns become equal.

    There the truth is on the very edge of what is possible, and no noise covers a sound fit's own error.
    """
    return max(0.01, 0.05 - returns.std() / (np.abs(returns).mean() or 1))


def unlogged_steps(data: Dataset, gamma: float, horizon: int) -> list[str]:
    """A doubt, if steps that still count lie beyond every episode, and the task may run on to them."""
    longest = max(map(len, data))
    fixed_length = all(e.terminated and len(e) == longest for e in data)
    if longest >= horizon or fixed_length or gamma**longest < 0.01:
        return []
    return [
        f"No logged episode goes beyond step {longest:,}. If this policy lasts longer, the values of its "
        "later steps are guesses, and neither the interval nor the effective sample size shows that."
    ]


def impossible(value: float, data: Dataset, gamma: float, horizon: int) -> list[str]:
    """A doubt, if no episode made of the logged rewards could return `value`."""
    final = np.array([e.rewards[-1] for e in data if e.terminated])
    others = np.concatenate([e.rewards[:-1] if e.terminated else e.rewards for e in data])
    discounts = gamma ** np.arange(horizon if len(others) else 1)
    reach = discounts.cumsum()

    def most(sign: int) -> float:
        """The best reward at every step: up to the horizon, or up to the best ending at the best time."""
        step = (sign * others).max() if len(others) else 0.0
        lasting = step * reach[-1] if len(others) else -np.inf
        ending = (
            (step * (reach - discounts) + (sign * final).max() * discounts).max() if len(final) else -np.inf
        )
        return max(lasting, ending)

    low, high = -most(-1), most(1)
    slack = _leeway(_returns(data, gamma)) * max(abs(low), abs(high)) or 0.01
    if low - slack <= value <= high + slack:
        return []
    return [
        f"The estimate of {value:.4g} is outside the range of possible returns: the logged rewards allow "
        f"only {low:.4g} to {high:.4g} in {horizon:,} steps. Use more data, a closer logger, or a shorter "
        "horizon."
    ]


@np.errstate(over="ignore", invalid="ignore")
def contradiction(
    terms: np.ndarray,
    errors: list[np.ndarray],
    log_ratios: list[np.ndarray],
    data: Dataset,
    gamma: float,
    horizon: int,
) -> str | None:
    """How importance weights contradict FQE, if they clearly do.

    Args:
        terms: FQE's term for each episode. The estimate is their mean.
        errors: Its Bellman errors in each episode.
        log_ratios: In each episode, the target's log-probability of each action, less the logger's.
    """
    returns = _returns(data, gamma)
    least = max(_SHARE_OF_SPREAD * returns.std(), _leeway(returns) * np.abs(returns).mean())

    def clear(gaps: np.ndarray) -> bool:
        return bool(abs(gaps.mean()) > max(least, _STANDARD_ERRORS * gaps.std() / np.sqrt(len(gaps))))

    def enough(log_weights: np.ndarray) -> bool:
        usable = 0.5 <= np.exp(log_weights).mean() <= 2
        return usable and effective_sample_size(log_weights) >= MIN_EFFECTIVE_EPISODES

    log_weights = np.array([ratios.sum() for ratios in log_ratios])
    if enough(log_weights) and all(e.terminated or len(e) == horizon for e in data):
        weights, weighted = np.exp(log_weights), weighted_mean(log_weights, returns)
        if clear(weighted + weights / weights.mean() * (returns - weighted) - terms):
            return f"FQE gives {terms.mean():.4g}, but the weighted estimate is {weighted:.4g}. {_ADVICE}"

    # If FQE is right, its errors average 0 however the steps are weighted. One step's ratio is enough to
    # undo what the logger knew at that step, and stays tame where a whole episode's product is useless.
    gaps = np.array([per_decision_return(*pair, gamma) for pair in zip(log_ratios, errors, strict=True)])
    if len(data) >= MIN_EFFECTIVE_EPISODES and enough(np.concatenate(log_ratios)) and clear(gaps):
        side = "low" if gaps.mean() > 0 else "high"
        return (
            f"FQE gives {terms.mean():.4g}, but weighting each step by the logged probabilities says that "
            f"it is too {side}, by something like {abs(gaps.mean()):.2g}. {_ADVICE}"
        )
    return None
