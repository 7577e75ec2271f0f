"""Recurrent MARWIL as an RLlib Algorithm: draw episodes, weigh their steps, clone."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from ray.rllib.core import COMPONENT_EVAL_ENV_RUNNER, COMPONENT_LEARNER_GROUP, DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.utils.metrics import LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from rltutor.algorithms.base import CourseAlgorithm, restore_rng, rng_state
from rltutor.algorithms.learner import learner_batch
from rltutor.algorithms.marwil.config import RecurrentMARWILConfig
from rltutor.datasets.dataset import Dataset
from rltutor.datasets.episode import Episode
from rltutor.datasets.loading import load_for_env
from rltutor.errors import InputError
from rltutor.losses.importance import effective_sample_size
from rltutor.losses.marwil import discounted_returns
from rltutor.modules.core import INPUTS
from rltutor.modules.marwil import MARWILModule
from rltutor.modules.rebuild import cut_windows, in_module_units, rebuild_states, take
from rltutor.runtime.adapt import env_of

_PROGRESS = "marwil_progress"


class RecurrentMARWIL(CourseAlgorithm):
    """MARWIL with memory. `RecurrentMARWILConfig` holds the equations and the settings."""

    @classmethod
    def get_default_config(cls) -> RecurrentMARWILConfig:
        return RecurrentMARWILConfig()

    def setup(self, config: RecurrentMARWILConfig) -> None:
        data = config.input_ if isinstance(config.input_, Dataset) else _load(config)
        if not data:
            raise InputError("The dataset has no episodes. If you filtered it, keep more.")
        if config.env is None:
            config = config.copy(copy_frozen=False)
            config.observation_space = config.observation_space or data.observation_space
            config.action_space = config.action_space or data.action_space
            config.freeze()
            self.config: RecurrentMARWILConfig = config
        super().setup(config)
        self.rng = np.random.default_rng(config.seed)
        self.steps_trained = 0

        module = self.get_module()
        if not (module.is_stateful() and isinstance(module, ValueFunctionAPI)):
            raise InputError(
                f"{type(module).__name__} must have a recurrent state (get_initial_state) and a critic "
                "(ValueFunctionAPI). For no memory, use the default module with use_lstm set to False."
            )
        self.episodes = self._conform(data)
        no_future = torch.tensor(0.0)
        returns = torch.cat(
            [discounted_returns(torch.tensor(e.rewards), no_future, True, config.gamma) for e in data]
        )
        self.return_std = float(returns.std(correction=0)) or 1.0
        if isinstance(module, MARWILModule):
            observations = torch.as_tensor(np.concatenate([e.observations for e in self.episodes]))
            module.calibrate(observations, float(returns.mean()), self.return_std)
        self.push_weights(self.eval_env_runner_group)

    def training_step(self) -> None:
        config = self.config
        windows = self._prepare(self._draw_episodes())
        rows = self.rng.integers(
            len(windows["valid"]), size=config.updates_per_iteration * config.windows_per_batch
        )
        batch = take(windows, rows) | {"return_std": torch.full((len(rows), 1), self.return_std)}
        steps = int(batch["valid"].sum())
        self.steps_trained += steps
        results = self.learner_group.update(
            batch=learner_batch({DEFAULT_MODULE_ID: batch}, steps),
            timesteps={NUM_ENV_STEPS_SAMPLED_LIFETIME: self.steps_trained},
        )
        self.metrics.aggregate(results, key=LEARNER_RESULTS)
        self.metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, steps, reduce="lifetime_sum")

        weights = windows["weights"][windows["valid"]]
        report = {
            "effective_share": effective_sample_size(weights.log().numpy()) / len(weights),
            "clipped_share": float((weights >= 0.999 * config.max_weight).float().mean()),
        }
        self.metrics.log_dict(report, key=(LEARNER_RESULTS, DEFAULT_MODULE_ID), window=1)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.eval_env_runner_group is None:
            raise InputError("There is no env to play. Call config.environment(...), or use estimate_value.")
        return super().evaluate(*args, **kwargs)

    def weigh(self, data: Dataset) -> pd.DataFrame:
        """What training makes of `data` now: a row a step, with its episode, t, return, value and weight."""
        if not isinstance(data, Dataset) or not data:
            raise InputError("Give a Dataset with at least one episode. For one episode, slice: data[:1].")
        windows = self._prepare(self._conform(data))
        names = {"t": "t", "return": "returns", "value": "values", "weight": "weights"}
        columns = {name: windows[key][windows["valid"]].numpy() for name, key in names.items()}
        return pd.DataFrame({"episode": np.cumsum(columns["t"] == 0) - 1} | columns)

    @torch.no_grad()
    def _prepare(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Windows that cover `episodes`, with states, returns and weights from the network as it is now."""
        config, module = self.config, self.get_module()
        windows = cut_windows(episodes, min(config.model_config["max_seq_len"], max(map(len, episodes))))
        if states := rebuild_states(module.forward_train, module.get_initial_state(), windows):
            windows["state_in"] = states
        values, valid = module.compute_values(windows), windows["valid"]  # values: [B, T + 1]

        last_values = values[:, 1:][valid][np.cumsum([len(e) for e in episodes]) - 1]
        returns = torch.zeros(valid.shape)
        returns[valid] = torch.cat(
            [
                config.returns_fn(
                    torch.tensor(e.rewards).float(), last_value, e.terminated, config.gamma
                ).float()
                for e, last_value in zip(episodes, last_values, strict=True)
            ]
        )
        advantages = (returns - values[:, :-1]) * valid
        scale = advantages[valid].square().mean().sqrt().clamp(min=1e-6 * self.return_std)
        weights = config.weights_fn(advantages, scale, config.beta, config.max_weight)
        inputs = {name: windows[name][:, :-1] for name in INPUTS}
        return windows | inputs | {"values": values[:, :-1], "returns": returns, "weights": weights}

    def _draw_episodes(self) -> list[Episode]:
        drawn, steps = [], 0
        for index in self.rng.permutation(len(self.episodes)):
            drawn.append(self.episodes[index])
            steps += len(drawn[-1])
            if steps >= self.config.steps_per_iteration:
                break
        return drawn

    def _conform(self, data: Dataset) -> list[Episode]:
        module = self.get_module()
        return in_module_units(data, module.observation_space, module.action_space)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """The learner's module, critic and all. There is no training runner to ask."""
        return self.learner_group._learner.module.get(module_id)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if self._check_component(_PROGRESS, components, not_components):
            state[_PROGRESS] = {"rng": rng_state(self.rng), "steps_trained": self.steps_trained}
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        # RLlib restores these two by way of the training runners, and there are none.
        skipped = (COMPONENT_LEARNER_GROUP, COMPONENT_EVAL_ENV_RUNNER)
        super().set_state({name: part for name, part in state.items() if name not in skipped})
        if COMPONENT_LEARNER_GROUP in state:
            self.learner_group.set_state(state[COMPONENT_LEARNER_GROUP])
            self.push_weights(self.eval_env_runner_group)
        if _PROGRESS in state:
            restore_rng(self.rng, state[_PROGRESS]["rng"])
            self.steps_trained = state[_PROGRESS]["steps_trained"]


def _load(config: RecurrentMARWILConfig) -> Dataset:
    if config.env is None:
        return load_for_env(config.input_, config.action_space)
    with contextlib.closing(env_of(config)()) as env:
        return load_for_env(config.input_, env.action_space)
