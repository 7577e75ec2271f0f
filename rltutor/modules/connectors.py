"""What a policy needs of its connectors while it samples: its last action and reward, and an intact mask."""

from typing import Any

import numpy as np
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID

from rltutor.errors import InputError
from rltutor.spaces.actions import first_prev_action
from rltutor.spaces.nesting import as_column, map_leaves, unpack


class AddPrevActionAndReward(ConnectorV2):
    """Adds the columns `prev_actions` and `prev_rewards`, as `SequenceBuffer` does in replay.

    Actions are as the module gave them, before any rescaling for the env.
    """

    def __call__(self, *, batch: dict[str, Any], episodes: list[Any], **kwargs: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes):
            if episode.t > 0:
                action, reward = episode.get_actions(-1), episode.get_rewards(-1)
            else:
                space = self.input_action_space
                action, reward = (
                    first_prev_action(space if episode.agent_id is None else space[episode.agent_id]),
                    0.0,
                )
            self.add_batch_item(batch, "prev_actions", action, episode)
            self.add_batch_item(batch, "prev_rewards", np.float32(reward), episode)
        return batch


class AddPrevIfRead(AddPrevActionAndReward):
    """The same, but only if some module reads them, since PPO's modules seldom do."""

    def __call__(self, *, rl_module: Any, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        modules = rl_module.values() if hasattr(rl_module, "values") else [rl_module]
        return super().__call__(batch=batch, **kwargs) if any(map(_reads_last, modules)) else batch


class AddPrevToTrainBatch(ConnectorV2):
    """`AddPrevIfRead` for a learner, which gets every step of each piece of an episode at once."""

    def __call__(
        self, *, rl_module: Any, batch: dict[str, Any], episodes: list[Any], **kwargs: Any
    ) -> dict[str, Any]:
        for piece in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            name = piece.module_id or DEFAULT_MODULE_ID
            if not (len(piece) and name in rl_module and _reads_last(module := rl_module[name].unwrapped())):
                continue
            space, steps = module.action_space, len(piece)
            action, reward = first_prev_action(space), 0.0
            if piece.t_started > 0:
                action, reward = (
                    get(-1, neg_index_as_lookback=True) for get in (piece.get_actions, piece.get_rewards)
                )
            later = piece.get_actions(slice(0, steps))
            later = later if piece.is_numpy else unpack(as_column(later, space))
            columns = {
                "prev_actions": map_leaves(
                    lambda _, a, rest: np.concatenate([[a], rest[:-1]]), space, action, later
                ),
                "prev_rewards": np.array([reward, *piece.get_rewards(slice(0, steps))[:-1]], np.float32),
            }
            for column, values in columns.items():
                self.add_n_batch_items(batch, column, values, steps, piece)
        return batch


def _reads_last(module: Any) -> bool:
    return any(name != "obs" for name in getattr(module, "inputs_read", ()))


def refuse_altered_masks(pipeline: Any) -> Any:
    """Return a connector, list or pipeline, unless it holds a stock connector that would spoil a mask."""
    listed = isinstance(pipeline, list | tuple)
    for connector in pipeline if listed else getattr(pipeline, "connectors", [pipeline]):
        if isinstance(connector, MeanStdFilter):
            raise InputError(
                "MeanStdFilter would rescale the action mask along with the features, so that 0 no "
                "longer meant illegal. Remove it, and scale the features inside the env."
            )
        if isinstance(connector, FlattenObservations):
            raise InputError(
                "FlattenObservations would bury the action mask among the features, where it masks "
                "nothing. Remove it: the module flattens the features itself."
            )
    return pipeline
