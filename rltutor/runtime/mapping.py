"""Find out which policy a `policy_mapping_fn` gives each agent, without changing what it gives next."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.checkpoints import Checkpointable

from rltutor.runtime.randomness import same_random_numbers

_TRIALS = 200  # A mapping may draw its opponent at random, or from the episode's id.


def policies_by_agent(mapping_fn: Callable[..., Any], agents: Iterable[Any]) -> dict[Any, set[Any]]:
    """The policies that each agent gets over many new episodes; none, if the function needs a real one."""
    episodes, mapping_fn = [MultiAgentEpisode() for _ in range(_TRIALS)], _twin(mapping_fn, {})
    found: dict[Any, set[Any]] = {}
    with same_random_numbers():
        for agent in agents:
            found[agent] = set()
            with contextlib.suppress(Exception):
                found[agent] = {mapping_fn(agent, episode) for episode in episodes}
    return found


def _twin(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy in which a function has its own copy of each generator, counter or list that it names."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, ModuleType | Checkpointable):
        return value
    if not isinstance(value, FunctionType):
        try:
            return copy.deepcopy(value, memo)
        except Exception:  # A lock or an open file, say.
            return value
    names, cells = dict(value.__globals__), tuple(CellType() for _ in value.__closure__ or ())
    twin = memo[id(value)] = FunctionType(value.__code__, names, closure=cells)
    for name in names.keys() & set(_names_in(value.__code__)):
        names[name] = _twin(names[name], memo)
    for cell, original in zip(cells, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            cell.cell_contents = _twin(original.cell_contents, memo)
    twin.__defaults__, twin.__kwdefaults__ = _twin((value.__defaults__, value.__kwdefaults__), dict(memo))
    vars(twin).update({name: _twin(attribute, memo) for name, attribute in vars(value).items()})
    return twin


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)
