"""R2D2 as an RLlib Algorithm: sample, store, replay by priority."""

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rltutor.algorithms.r2d2.config import R2D2Config
from rltutor.algorithms.replay import ReplayAlgorithm, episode_of, states_before
from rltutor.datasets.priorities import WindowPriorities
from rltutor.datasets.sequences import SequenceBuffer


class R2D2(ReplayAlgorithm):
    """Recurrent Q-learning for one agent or a team. `R2D2Config` holds the equations and the settings.

    Attributes:
        replay: By policy id, the `WindowPriorities` over the `buffer` of all agents that it plays.
    """

    @classmethod
    def get_default_config(cls) -> R2D2Config:
        return R2D2Config()

    def setup(self, config: R2D2Config) -> None:
        self.replay: dict[str, WindowPriorities] = {}
        super().setup(config)

    def training_step(self) -> None:
        config, learner = self.config, self.learner_group._learner
        pieces = self.sample_pieces()
        for piece in pieces:
            for steps in piece.agent_episodes.values() if config.is_multi_agent else [piece]:
                policy_id = steps.module_id if config.is_multi_agent else DEFAULT_MODULE_ID
                if len(steps) and learner.should_module_be_updated(policy_id):
                    self._store(policy_id, learner.module[policy_id], steps)

        updates = self.updates_due(sum(map(len, pieces)))
        ready = {k: replay for k, replay in self.replay.items() if replay.tree.total and k in learner.module}
        if not (updates and ready):
            return
        columns, starts = {}, {}
        for policy_id, replay in ready.items():
            first, weights = replay.draw(
                self.rng, (updates, config.windows_per_batch), config.importance_beta
            )
            starts[policy_id] = first.ravel()
            windows = replay.buffer.windows(
                starts[policy_id],
                length=learner.module[policy_id].model_config["max_seq_len"],
                burn_in=config.burn_in,
            )
            columns[policy_id] = windows.as_batch() | {"weights": weights.ravel()}
        learner.priorities.clear()
        self.learn_from(columns)
        for policy_id, priorities in learner.priorities.items():
            ready[policy_id].update(starts[policy_id], torch.cat(priorities).cpu().numpy())

    def _store(self, policy_id: str, module: Any, steps: SingleAgentEpisode) -> None:
        config = self.config
        if policy_id not in self.replay:
            buffer = SequenceBuffer(config.replay_capacity)
            self.replay[policy_id] = WindowPriorities(buffer, config.priority_exponent)
        replay = self.replay[policy_id]
        episode = episode_of(
            steps,
            observations=module.encode(tree.map_structure(torch.tensor, steps.get_observations())).numpy(),
            actions=module.choice_of(torch.tensor(steps.get_actions(), dtype=torch.int64)).numpy(),
        )
        initial = module.online.core.initial_state() if config.start_states == "stored" else {}
        states = states_before(steps, {name: value.detach().cpu().numpy() for name, value in initial.items()})
        replay.buffer.add(episode, key=(steps.id_, steps.agent_id), states=states)
        stride = config.window_stride or max(1, module.model_config["max_seq_len"] // 2)
        replay.admit((steps.t_started + np.arange(len(steps))) % stride == 0)

    def get_replay_state(self) -> dict[str, Any]:
        return {"policies": {policy_id: replay.get_state() for policy_id, replay in self.replay.items()}}

    def set_replay_state(self, state: dict[str, Any]) -> None:
        exponent, capacity = self.config.priority_exponent, self.config.replay_capacity
        self.replay = {
            policy_id: WindowPriorities.from_state(
                saved | {"buffer": self.fitted(saved["buffer"])}, exponent, capacity
            )
            for policy_id, saved in state["policies"].items()
        }
