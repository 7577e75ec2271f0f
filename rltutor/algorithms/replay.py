"""What RNNSAC and R2D2 share: from RLlib's runners into sequence replay, and from there to the learner."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from rltutor.algorithms.base import CourseAlgorithm, restore_rng, rng_state
from rltutor.algorithms.learner import learner_batch
from rltutor.datasets.episode import Episode
from rltutor.datasets.sequences import SequenceBuffer

_REPLAY = "replay"


class ReplayAlgorithm(CourseAlgorithm):
    """Paces updates by the steps sampled, and keeps its replay in every checkpoint."""

    def setup(self, config: Any) -> None:
        self.rng = np.random.default_rng(config.seed)
        self.steps_sampled, self.updates_owed = 0, 0.0
        self._in_step = True
        super().setup(config)

    def sample_pieces(self) -> list[Any]:
        """The next fragment of every env's episode."""
        if not self._in_step:
            # Replay has missed a piece of the episodes under way, and would join the rest across the gap.
            self.env_runner_group.foreach_env_runner(
                lambda runner: setattr(runner, "_needs_initial_reset", True)
            )
        self._in_step = False
        pieces, metrics = synchronous_parallel_sample(
            worker_set=self.env_runner_group,
            sample_timeout_s=self.config.sample_timeout_s,
            _uses_new_env_runners=True,
            _return_metrics=True,
        )
        self._in_step = True
        self.metrics.aggregate(metrics, key=ENV_RUNNER_RESULTS)
        return pieces if self.config.episodes_to_numpy else [piece.to_numpy() for piece in pieces]

    def updates_due(self, new_steps: int) -> int:
        """Count `new_steps` env steps, and return the number of updates that they pay for."""
        self.steps_sampled += new_steps
        if self.steps_sampled < self.config.num_steps_sampled_before_learning_starts:
            return 0
        updates, self.updates_owed = divmod(self.updates_owed + new_steps / self.config.steps_per_update, 1)
        return int(updates)

    def learn_from(self, columns: dict[str, dict[str, Any]]) -> None:
        """Train on each policy's windows, a batch at a time, and give the runners the new weights."""
        steps = sum(int(windows["valid"].sum()) for windows in columns.values())
        results = self.learner_group.update(
            batch=learner_batch(columns, steps),
            timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: self.steps_sampled},
        )
        self.metrics.aggregate(results, key=LEARNER_RESULTS)
        self.push_weights(self.env_runner_group)

    def fitted(self, buffer: dict[str, Any]) -> dict[str, Any]:
        """A saved buffer, without its recurrent states if this config starts windows from zeros."""
        return buffer | {"states": {}} if self.config.start_states == "zero" else buffer

    def get_replay_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def set_replay_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if self._check_component(_REPLAY, components, not_components):
            state[_REPLAY] = self.get_replay_state() | {
                "rng": rng_state(self.rng),
                "steps_sampled": self.steps_sampled,
                "updates_owed": self.updates_owed,
            }
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if _REPLAY in state:
            saved = state[_REPLAY]
            self.set_replay_state(saved)
            restore_rng(self.rng, saved["rng"])
            self.updates_owed = saved["updates_owed"]
            # An RNNSAC checkpoint may have no count but its buffer's.
            self.steps_sampled = (
                saved["steps_sampled"] if "steps_sampled" in saved else saved["buffer"]["added"]
            )
            self._in_step = False


def store(buffer: SequenceBuffer, piece: SingleAgentEpisode, state_names: tuple[str, ...] = ()) -> None:
    """Add a sampled piece of an episode, with the named parts of the policy's state before each step."""
    episode = episode_of(piece, np.asarray(piece.get_observations()), np.asarray(piece.get_actions()))
    buffer.add(episode, key=piece.id_, states=states_before(piece, dict.fromkeys(state_names, 0)))


def episode_of(piece: SingleAgentEpisode, observations: np.ndarray, actions: np.ndarray) -> Episode:
    """`piece` as plain arrays, with its observations and actions in the form given."""
    rewards = np.asarray(piece.get_rewards())
    return Episode(observations, actions, rewards, None, piece.is_terminated, piece.is_truncated)


def states_before(piece: SingleAgentEpisode, initial: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The state before each step: the one that came out of the step before, or `initial` at the start."""
    if not initial:
        return {}
    after, first = piece.get_extra_model_outputs(Columns.STATE_OUT), initial
    if piece.t_started > 0:
        first = piece.get_extra_model_outputs(Columns.STATE_OUT, -1, neg_index_as_lookback=True)
    states = {name: np.roll(after[name], 1, axis=0) for name in initial}
    for name, column in states.items():
        column[0] = first[name]
    return states
