"""Repairs to how `MeanStdFilter` pools the statistics of remote runners. `guards.install` applies them.

Beside its statistics, a filter keeps those of what it has seen since it was last given the pooled
ones. RLlib calls these its deltas, and the driver adds each runner's to the pool.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tree


def push(stats: Any, x: Any) -> None:
    """Welford's update, twice. RLlib divides the deltas by the whole count, which pulls their mean to 0."""
    x = np.asarray(x)
    if x.shape != stats.shape:
        raise ValueError(f"Unexpected input shape {x.shape}, expected {stats.shape}, value = {x}")
    stats.num_pushes += 1
    stats.num_pushes_delta += 1
    for count, mean, squares in (
        (stats.num_pushes, stats.mean_array, stats.sum_sq_diff_array),
        (stats.num_pushes_delta, stats.mean_delta_array, stats.sum_sq_diff_delta_array),
    ):
        gap = x - mean
        mean[...] += gap / count
        squares[...] += gap * (x - mean)


def set_state(connector: Any, stock: Callable[..., None], state: Any) -> None:
    """Take the pooled statistics with no deltas, or every runner would hand the driver's back as news."""
    stock(connector, state)
    for stats in tree.flatten([connector._filters[agent].running_stats for agent in state]):
        stats.num_pushes_delta = 0
        stats.mean_delta_array, stats.sum_sq_diff_delta_array = np.zeros(stats.shape), np.zeros(stats.shape)


def merge_states(pipeline: Any, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Find each connector by name. RLlib goes by position, which fails if one with no state comes first."""
    connectors = {type(connector).__name__: connector for connector in pipeline.connectors}
    names = states[0] if states else ()
    return {name: connectors[name].merge_states([state[name] for state in states]) for name in names}
