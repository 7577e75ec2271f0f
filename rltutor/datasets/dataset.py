"""Whole episodes, with their spaces and a note of where they came from."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
from gymnasium import spaces

from rltutor.datasets.episode import Episode
from rltutor.datasets.validation import check_space, conform
from rltutor.errors import InputError
from rltutor.files import PathLike


class Dataset(Sequence[Episode]):
    """A read-only sequence of one agent's episodes. A slice of it is a `Dataset` too.

    Attributes:
        observation_space: The space of one observation.
        action_space: The space of one action, in the env's own units.
        provenance: JSON values that say where the data came from. Its `assumed` entry lists what
            `load_dataset` had to assume.
    """

    def __init__(
        self,
        episodes: Iterable[Episode],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        check_space("observation_space", observation_space)
        check_space("action_space", action_space)
        self.observation_space = observation_space
        self.action_space = action_space
        try:
            self.provenance: dict[str, Any] = json.loads(json.dumps(dict(provenance or {}), default=_plain))
        except (TypeError, ValueError) as error:
            raise InputError(f"provenance must be a dict of text, numbers and lists: {error}.") from error
        self._episodes = tuple(
            conform(episode, observation_space, action_space, name=f"Episode {index}")
            for index, episode in enumerate(episodes)
        )

    def __len__(self) -> int:
        return len(self._episodes)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "Episode | Dataset":
        return self._with(self._episodes[index]) if isinstance(index, slice) else self._episodes[index]

    def __repr__(self) -> str:
        mean = f", mean return {self.returns.mean():.4g}" if self else ""
        return f"<Dataset of {len(self):,} episodes, {self.num_steps:,} steps{mean}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dataset":
        # RLlib deep-copies whatever a config holds on every iteration. Episodes never change.
        return self._with(self._episodes)

    @property
    def num_steps(self) -> int:
        return sum(map(len, self))

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted sum of rewards."""
        return np.array([episode.rewards.sum() for episode in self])

    def filter(self, keep: Callable[[Episode], bool]) -> "Dataset":
        """The episodes for which `keep(episode)` is true."""
        return self._with(filter(keep, self))

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """A random `fraction` of the episodes, and the rest. No episode is cut."""
        count = round(fraction * len(self)) if 0 < fraction < 1 else 0
        if not 0 < count < len(self):
            raise InputError(
                f"Splitting {len(self)} episodes at {fraction} leaves one side empty. "
                "Give a fraction between 0 and 1 that leaves each side an episode."
            )
        order = np.random.default_rng(seed).permutation(len(self))
        first, rest = (self._with(self[i] for i in sorted(part)) for part in np.split(order, [count]))
        return first, rest

    def join(self, *others: "Dataset") -> "Dataset":
        """These episodes followed by those of `others`. Every part's provenance is kept."""
        for other in others:
            if not isinstance(other, Dataset):
                raise InputError(f"join takes datasets, as in a.join(b, c), not a {type(other).__name__}.")
            for name in ("observation_space", "action_space"):
                if getattr(other, name) != getattr(self, name):
                    raise InputError(
                        f"Cannot join datasets whose {name} differs: {getattr(self, name)} and "
                        f"{getattr(other, name)}. If they are from one env, load both with the same {name}=."
                    )
        parts = (self, *others)
        joined = self._with(episode for part in parts for episode in part)
        joined.provenance = {"parts": [{**part.provenance, "episodes": len(part)} for part in parts]}
        if assumed := [note for part in joined.provenance["parts"] for note in part.pop("assumed", [])]:
            joined.provenance["assumed"] = list(dict.fromkeys(assumed))
        return joined

    def save(self, path: PathLike, *, format: Literal["rltutor", "rllib"] = "rltutor") -> None:
        """Write one Parquet file. It replaces only a dataset that rltutor saved, and only once it is whole.

        Our format has a row a step. "rllib" has a row an episode, for stock RLlib's
        `offline_data(input_read_episodes=True)`.
        """
        from rltutor.datasets.formats import native, rllib_episodes

        writers = {"rltutor": native.write, "rllib": rllib_episodes.write}
        if format not in writers:
            raise InputError(f"format must be 'rltutor' or 'rllib', not {format!r}.")
        if not self:
            raise InputError("This dataset has no episodes, so there is nothing to save.")
        writers[format](self, path)

    def _with(self, episodes: Iterable[Episode]) -> "Dataset":
        other = copy.copy(self)
        other._episodes = tuple(episodes)
        other.provenance = copy.deepcopy(self.provenance)
        return other


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
