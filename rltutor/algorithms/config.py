"""What all the course's configs have in common."""

import dataclasses
import difflib
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.from_config import NotProvided
from ray.tune.registry import ENV_CREATOR, _global_registry

from rltutor.errors import InputError, check_number
from rltutor.modules.connectors import AddPrevActionAndReward
from rltutor.runtime.adapt import as_rllib, with_lifted_masks
from rltutor.runtime.quiet import silence_harmless_messages
from rltutor.runtime.runner import TallyingRunner

silence_harmless_messages()  # A config logs some before anything starts Ray.

_BATCH_ADVICE = "A batch is `windows_per_batch` windows of model_config's `max_seq_len` steps."


class CourseConfig(AlgorithmConfig):
    """Takes any env that `as_rllib` does, and refuses the settings that it would ignore."""

    # Inherited setting -> what to do instead. Changing one of these from its default is an error.
    NOT_HONOURED: ClassVar[Mapping[str, str]] = {}
    # The keys of `model_config` that the default module reads, with their defaults. Empty: no check.
    MODEL_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    READS_MASKS: ClassVar[bool] = False
    SEVERAL_AGENTS: ClassVar[bool] = False

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.num_env_runners = 0

    def environment(self, env: Any = NotProvided, **kwargs: Any) -> Self:
        env = env if env is NotProvided else adapt_env(env)
        return super().environment(with_lifted_masks(env) if self.READS_MASKS else env, **kwargs)

    def multi_agent(self, **kwargs: Any) -> Self:
        if isinstance(kwargs.get("policies"), set):
            # Policies draw their first weights in this order, and a set's differs between processes.
            kwargs["policies"] = sorted(kwargs["policies"], key=str)
        super().multi_agent(**kwargs)
        if self.env_runner_cls in (None, TallyingRunner):
            self.env_runner_cls: type | None = TallyingRunner if self.is_multi_agent else None
        return self

    def get_evaluation_config_object(self) -> AlgorithmConfig | None:
        config = super().get_evaluation_config_object()
        if config is not None:
            # With more envs, RLlib keeps the episodes that finish first, which are the shortest.
            config.num_envs_per_env_runner = 1
            config.explore = (self.evaluation_config or {}).get("explore", False)
        return config

    def get_state(self) -> dict[str, Any]:
        # RLlib drops every setting equal to -1, its mark for "deprecated". A target entropy may well be -1.
        defaults = vars(type(self)())
        chosen = {
            k: v for k, v in vars(self).items() if isinstance(v, Real) and v == -1 != defaults.get(k, -1)
        }
        return super().get_state() | chosen

    def validate(self) -> None:
        if not (self.enable_rl_module_and_learner and self.enable_env_runner_and_connector_v2):
            raise InputError("This algorithm runs on RLlib's new API stack only. Remove the api_stack call.")
        if self.is_multi_agent and not self.SEVERAL_AGENTS:
            raise InputError(f"{type(self).__name__} trains one agent. Remove the multi_agent call.")
        if not self.in_evaluation:
            defaults = type(self)()
            for name, advice in self.NOT_HONOURED.items():
                if getattr(self, name) != getattr(defaults, name):
                    raise InputError(f"{type(self).__name__} does not use `{name.lstrip('_')}`. {advice}")
            self._check_model_config()
        super().validate()

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return super()._model_config_auto_includes | dict(self.MODEL_DEFAULTS)

    def _assign(self, **settings: Any) -> Self:
        """Set each of `settings` that the caller of a chainable method gave."""
        for name, value in settings.items():
            if value is not NotProvided:
                setattr(self, name, value)
        return self

    def _training_from(self, arguments: Mapping[str, Any]) -> Self:
        """Apply the `locals()` of a `training` method: its own settings here, and its `kwargs` to RLlib."""
        super().training(**arguments["kwargs"])
        return self._assign(
            **{k: v for k, v in arguments.items() if k not in ("self", "kwargs", "__class__")}
        )

    def _check_model_config(self) -> None:
        if not self.MODEL_DEFAULTS or self._rl_module_spec is not None:
            return  # A reader's own module may read any key.
        given = self._model_config
        if isinstance(given, DefaultModelConfig):
            untouched = dataclasses.asdict(DefaultModelConfig())
            given = {
                key: value for key, value in dataclasses.asdict(given).items() if value != untouched[key]
            }
        for key in given:
            if key not in self.MODEL_DEFAULTS:
                close = difflib.get_close_matches(key, self.MODEL_DEFAULTS, n=1)
                hint = (
                    f"Did you mean `{close[0]}`?" if close else f"It reads {', '.join(self.MODEL_DEFAULTS)}."
                )
                raise InputError(f"{type(self).__name__} does not use the model_config key `{key}`. {hint}")


class WindowConfig(CourseConfig):
    """The base of the recurrent algorithms that train on windows of steps, online or from a log."""

    NOT_HONOURED = {
        "train_batch_size": _BATCH_ADVICE,
        "_train_batch_size_per_learner": _BATCH_ADVICE,
        "minibatch_size": _BATCH_ADVICE,
        "shuffle_batch_per_epoch": "Windows are always drawn at random.",
        "model": "Use rl_module(model_config=...).",
        "optimizer": "The optimiser is Adam.",
        "num_learners": "Its one learner runs in the driver.",
        "_torch_grad_scaler_class": "It trains in float32.",
        "torch_skip_nan_gradients": "A NaN stops training.",
    }

    def validate(self) -> None:
        check_number("windows_per_batch", self.windows_per_batch, 1, whole=True)
        check_number("gamma", self.gamma, 0, 1)
        for name in ("max_seq_len", "lstm_cell_size"):
            check_number(name, self.model_config[name], 1, whole=True)
        super().validate()

    def build_env_to_module_connector(self, *args: Any, **kwargs: Any) -> Any:
        pipeline = super().build_env_to_module_connector(*args, **kwargs)
        pipeline.insert_before("AddObservationsFromEpisodesToBatch", AddPrevActionAndReward())
        return pipeline


def adapt_env(env: Any) -> Any:
    """`as_rllib(env)`, except that a name registered with Tune keeps its meaning."""
    if env is None or isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env):
        return env
    return as_rllib(env)
