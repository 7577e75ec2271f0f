"""Windows of consecutive steps, cut from episodes: what every recurrent algorithm trains on."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltutor.datasets.episode import Episode

_NONE = -1  # The id of a step that is not there.


def no_action(like: np.ndarray) -> np.ndarray:
    """What stands for the last action on an episode's first step: -1 for a choice, 0 for a force."""
    return np.full_like(like, -1, np.int64) if like.dtype.kind in "iu" else np.zeros_like(like)


@dataclass(frozen=True)
class Sequences:
    """`B` windows of up to `T` steps, each from one episode, with up to `K` steps of burn-in before it.

    Attributes:
        obs, prev_actions, prev_rewards: `[B, T + 1, ...]`, a network's inputs at each step and the next.
        actions, rewards, terminated: `[B, T, ...]`.
        valid: `[B, T]`, False on padding. Padding comes last, and repeats the last real step.
        extras: `[B, T, ...]` each, the extra columns given to the buffer.
        burn_in: `obs`, `prev_actions` and `prev_rewards` as `[B, K, ...]`, and `length` as `[B]`: how
            many of those steps are real. It is less than `K` near an episode's start.
        state: `[B, ...]` each, the recurrent state stored for the first step of the burn-in, if any.
    """

    obs: np.ndarray
    prev_actions: np.ndarray
    prev_rewards: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    extras: dict[str, np.ndarray]
    burn_in: dict[str, np.ndarray]
    state: dict[str, np.ndarray]

    def as_batch(self) -> dict[str, Any]:
        """The fields as one dict, with the extras among the other columns and empty parts left out."""
        batch = {**vars(self), **self.extras}
        del batch["extras"]
        return {name: value for name, value in batch.items() if len(value)}


class SequenceBuffer:
    """The latest `capacity` steps, in flat arrays, each linked to its neighbours in its episode.

    The links let pieces of many episodes arrive interleaved, and make the cost of a window
    independent of the buffer's size. Steps are numbered as they arrive; step `i` lives in row
    `i % capacity` of `columns`, `extras` and `states`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = 0
        self.columns: dict[str, np.ndarray] = {}
        self.extras: dict[str, np.ndarray] = {}
        self.states: dict[str, np.ndarray] = {}
        self._unfinished: dict[Hashable, int] = {}  # episode key -> its latest step

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(
        self,
        episode: Episode,
        *,
        key: Hashable | None = None,
        extras: Mapping[str, np.ndarray] | None = None,
        states: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Store an episode, or the next piece of the unfinished episode called `key`.

        `extras` and `states` hold one entry a step; a state is the one the policy had before that step.
        """
        if len(episode) == 0:
            return
        ids = self.added + np.arange(len(episode))
        rewards = np.asarray(episode.rewards, np.float32)
        last = self._unfinished.pop(key, _NONE)
        if last >= self._oldest:
            row = last % self.capacity
            self.columns["next"][row] = ids[0]
            action_before, reward_before = self.columns["actions"][row], self.columns["rewards"][row]
        else:
            last, action_before, reward_before = _NONE, no_action(np.asarray(episode.actions[0])), 0
        columns = {
            "obs": episode.observations[:-1],
            "next_obs": episode.observations[1:],
            "actions": episode.actions,
            "rewards": rewards,
            "prev_actions": np.concatenate([action_before[None], episode.actions[:-1]]),
            "prev_rewards": np.concatenate([[np.float32(reward_before)], rewards[:-1]]),
            "terminated": (ids == ids[-1]) & episode.terminated,
            "previous": ids - 1,
            "next": ids + 1,
        }
        columns["previous"][0], columns["next"][-1] = last, _NONE
        for store, new in ((self.columns, columns), (self.extras, extras), (self.states, states)):
            self._write(store, new or {}, ids)
        self.added += len(episode)
        if key is not None and not (episode.terminated or episode.truncated):
            self._unfinished[key] = int(ids[-1])

    def sample(self, rng: np.random.Generator, count: int, *, length: int, burn_in: int = 0) -> Sequences:
        """Draw windows so that every stored step is equally likely to be trained on.

        Slide a window over an episode, from where it covers only the first step to where it covers
        only the last, and it covers each step `length` times. These are the windows drawn, cut off at
        the episode's ends. So any step begins one of them, and an episode's first step begins `length`.
        """
        starts, lengths = np.zeros((2, 0), int)
        while len(starts) < count:
            steps = rng.integers(self._oldest, self.added, count * length)
            kept = rng.integers(1, length + 1, len(steps))
            real = (kept == length) | (self.columns["previous"][steps % self.capacity] < self._oldest)
            starts, lengths = np.append(starts, steps[real]), np.append(lengths, kept[real])
        return self.windows(starts[:count], length=length, burn_in=burn_in, cut=lengths[:count])

    def windows(
        self, starts: np.ndarray, *, length: int, burn_in: int = 0, cut: np.ndarray | None = None
    ) -> Sequences:
        """The windows whose first trained steps are numbered `starts`, each with at most `cut` real steps."""
        steps, valid = self._walk(starts, "next", length - 1)
        if cut is not None:
            steps = np.take_along_axis(steps, np.minimum(np.arange(length), cut[:, None] - 1), axis=1)
            valid &= np.arange(length) < cut[:, None]
        before, real = self._walk(starts, "previous", burn_in)
        first = before[:, -1]
        rows, columns = steps % self.capacity, self.columns
        inputs = {"obs": "next_obs", "prev_actions": "actions", "prev_rewards": "rewards"}
        warm_up = {}
        if burn_in:
            warm_rows = self._walk(first, "next", burn_in - 1)[0] % self.capacity
            warm_up = {name: columns[name][warm_rows] for name in inputs} | {"length": real.sum(1) - 1}
        return Sequences(
            **{
                name: np.concatenate([columns[name][rows[:, :1]], columns[after][rows]], axis=1)
                for name, after in inputs.items()
            },
            actions=columns["actions"][rows],
            rewards=columns["rewards"][rows],
            terminated=columns["terminated"][rows],
            valid=valid,
            extras={name: column[rows] for name, column in self.extras.items()},
            burn_in=warm_up,
            state={name: column[first % self.capacity] for name, column in self.states.items()},
        )

    def get_state(self) -> dict[str, Any]:
        """The filled rows, as plain arrays for a checkpoint."""
        stores = {"columns": self.columns, "extras": self.extras, "states": self.states}
        filled = {
            kind: {k: v[: len(self)].copy() for k, v in store.items()} for kind, store in stores.items()
        }
        return {"capacity": self.capacity, "added": self.added, **filled}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], capacity: int | None = None) -> "SequenceBuffer":
        """The buffer that `get_state` described. Its unfinished episodes end where they stood.

        Given another `capacity`, it keeps the newest steps that fit, and numbers them from 0.
        """
        buffer, (kept, numbers) = cls(capacity or state["capacity"]), cls.moved_rows(state, capacity)
        dropped = state["added"] - 1 - numbers[-1] if len(numbers) else 0
        buffer.added = int(state["added"] - dropped)
        for kind in ("columns", "extras", "states"):
            columns = {name: column[kept] for name, column in state[kind].items()}
            for link in ("previous", "next") if kind == "columns" and columns else ():
                columns[link] = np.maximum(columns[link] - dropped, _NONE)
            buffer._write(getattr(buffer, kind), columns, numbers)
        return buffer

    @staticmethod
    def moved_rows(state: Mapping[str, Any], capacity: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `state` that `from_state` keeps, oldest first, and the numbers of their steps there."""
        added, before = state["added"], state["capacity"]
        steps = np.arange(added - min(added, before, capacity or before), added)
        return steps % before, steps if capacity in (None, before) else np.arange(len(steps))

    @property
    def _oldest(self) -> int:
        return self.added - len(self)

    def _write(self, store: dict[str, np.ndarray], new: Mapping[str, np.ndarray], ids: np.ndarray) -> None:
        rows: Any = ids[-self.capacity :] % self.capacity
        if len(rows) and rows[0] <= rows[-1]:
            rows = slice(rows[0], rows[-1] + 1)  # Quicker, unless they wrap round.
        for name, values in new.items():
            if name not in store:
                dtype = {"f": np.float32, "i": np.int64}.get(values.dtype.kind, values.dtype)
                store[name] = np.zeros((self.capacity, *values.shape[1:]), dtype)
            store[name][rows] = values[-self.capacity :]

    def _walk(self, steps: np.ndarray, link: str, hops: int) -> tuple[np.ndarray, np.ndarray]:
        """Follow a link, standing still where it ends. Returns the path, and where it really moved."""
        path, moved, oldest = [steps], [np.ones(len(steps), bool)], self._oldest
        for _ in range(hops):
            linked = self.columns[link][path[-1] % self.capacity]
            moved.append(linked >= oldest)
            path.append(np.where(moved[-1], linked, path[-1]))
        return np.stack(path, axis=1), np.stack(moved, axis=1)
