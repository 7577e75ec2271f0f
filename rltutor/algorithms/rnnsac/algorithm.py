"""Recurrent SAC as an RLlib Algorithm: sample, store, replay."""

from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID

from rltutor.algorithms.replay import ReplayAlgorithm, store
from rltutor.algorithms.rnnsac.config import RNNSACConfig
from rltutor.datasets.sequences import SequenceBuffer


class RNNSAC(ReplayAlgorithm):
    """Soft actor-critic with memory. `RNNSACConfig` holds the equations and the settings."""

    @classmethod
    def get_default_config(cls) -> RNNSACConfig:
        return RNNSACConfig()

    def setup(self, config: RNNSACConfig) -> None:
        self.replay = SequenceBuffer(config.replay_capacity)
        super().setup(config)

    def training_step(self) -> None:
        config, pieces = self.config, self.sample_pieces()
        remembers = config.model_config["use_lstm"]
        for piece in pieces:
            store(self.replay, piece, ("h", "c") if remembers and config.start_states == "stored" else ())

        if updates := self.updates_due(sum(map(len, pieces))):
            windows = self.replay.sample(
                self.rng,
                updates * config.windows_per_batch,
                length=config.model_config["max_seq_len"],
                burn_in=config.burn_in if remembers else 0,
            )
            self.learn_from({DEFAULT_MODULE_ID: windows.as_batch()})

    def get_replay_state(self) -> dict[str, Any]:
        return {"buffer": self.replay.get_state()}

    def set_replay_state(self, state: dict[str, Any]) -> None:
        self.replay = SequenceBuffer.from_state(self.fitted(state["buffer"]), self.config.replay_capacity)
