"""What all the course's configs have in common."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any, ClassVar, Self

from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.from_config import NotProvided
from ray.tune.registry import ENV_CREATOR, _global_registry

from rltutor.algorithms import settings
from rltutor.algorithms.settings import Setting, differs, is_among, number, setting, suggestion
from rltutor.envs.masks import has_mask
from rltutor.errors import InputError, check_number
from rltutor.modules.connectors import AddPrevActionAndReward, refuse_altered_masks
from rltutor.modules.network import REVISION
from rltutor.runtime.adapt import as_rllib, with_lifted_masks
from rltutor.runtime.quiet import silence_harmless_messages
from rltutor.runtime.runner import TallyingRunner

silence_harmless_messages()  # A config logs some before anything starts Ray.

_LATER_KEYS = ("standardize_obs", "lstm_use_change")
_BATCH_ADVICE = "A batch is `windows_per_batch` windows of model_config's `max_seq_len` steps."


class CourseConfig(AlgorithmConfig):
    """Takes any env that `as_rllib` does, and names every setting that it would ignore."""

    # Those declared with `setting`, here or in a base. `training` takes them.
    SETTINGS: ClassVar[dict[str, Setting]] = {}
    # Patterns for the inherited settings that take effect. Changing any other gives a warning.
    HONOURED: ClassVar[str] = settings.HONOURED
    # Inherited setting -> what to do instead. Changing one of these from its default is an error.
    NOT_HONOURED: ClassVar[Mapping[str, str]] = {}
    # Patterns for the settings that `algorithm_config_overrides_per_module` can give one policy.
    PER_POLICY: ClassVar[str] = "*"
    # The keys of `model_config` that the default module reads, with their defaults. Empty: no check.
    MODEL_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    REFUSES_MODEL_KEYS: ClassVar[bool] = True  # Or else an unknown one gives a warning.
    # The settings that the module reads, and so gets through its `model_config`.
    FOR_MODULE: ClassVar[Collection[str]] = ()
    READS_MASKS: ClassVar[bool] = False
    SEVERAL_AGENTS: ClassVar[bool] = False
    revision = 1  # That of a config from a checkpoint which has none. See `modules.network.REVISION`.

    greedy_episodes: int | str = "auto"

    def __init_subclass__(cls) -> None:
        own = {}
        for name, value in vars(cls).items():
            if isinstance(value, Setting):
                own[name] = value
            elif name in cls.SETTINGS:
                own[name] = dataclasses.replace(cls.SETTINGS[name], default=value)
        cls.SETTINGS = cls.SETTINGS | own
        for name, declared in own.items():
            setattr(cls, name, declared.default)
        if own and "training" not in vars(cls):
            cls.training = settings.documented_training(cls)  # type: ignore[method-assign]

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.num_env_runners, self.revision, self.greedy_episodes = 0, 2, "auto"
        self._assign(**{name: copy.copy(declared.default) for name, declared in self.SETTINGS.items()})

    def training(self, **kwargs: Any) -> Self:
        super().training(**{name: value for name, value in kwargs.items() if name not in self.SETTINGS})
        return self._assign(**{name: value for name, value in kwargs.items() if name in self.SETTINGS})

    def reporting(self, *, greedy_episodes: int | str = NotProvided, **kwargs: Any) -> Self:
        """`greedy_episodes` are played for a result's `greedy_return`. "auto" is 10 under Tune, else 0."""
        super().reporting(**kwargs)
        return self._assign(greedy_episodes=greedy_episodes)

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
        number(0, whole=True, or_=["auto"])("greedy_episodes", self.greedy_episodes)
        for name, declared in self.SETTINGS.items():
            if declared.check:
                declared.check(name, getattr(self, name))
        if not self.in_evaluation:
            self._name_ignored_settings()
            self._check_model_keys()
        for network in self.model_configs():
            self.check_network(network)
        super().validate()

    def check_network(self, model_config: Mapping[str, Any]) -> None:
        """Refuse a `model_config`, with a module spec's and the defaults merged in, that cannot work."""

    def model_configs(self) -> list[dict[str, Any]]:
        """What the modules get. A module spec's own `model_config` overrides the config's."""
        return [self.model_config | spec._get_model_config() for spec in self._module_specs()]

    def get_multi_rl_module_spec(self, **kwargs: Any) -> Any:
        specs = super().get_multi_rl_module_spec(**kwargs)
        for policy, spec in specs.rl_module_specs.items() if self.revision > 1 else ():
            own = self.algorithm_config_overrides_per_module.get(policy, {})
            spec.model_config = spec.model_config | {
                name: own[name] for name in self.FOR_MODULE if name in own
            }
        return specs

    def build_env_to_module_connector(self, *args: Any, **kwargs: Any) -> Any:
        def build(own: Any) -> Any:
            config = copy.copy(self)
            object.__setattr__(config, "_env_to_module_connector", own)  # The config may be frozen.
            return super(CourseConfig, config).build_env_to_module_connector(*args, **kwargs)

        # The user's connectors are judged before they join a pipeline, where a mask's dict may crash them.
        if (own := self._env_to_module_connector) and self.READS_MASKS and self.revision > 1:
            seen = build(None).input_observation_space
            each = seen.values() if self.is_multi_agent and isinstance(seen, spaces.Dict) else [seen]
            if any(map(has_mask, each)):
                return build(lambda *given: refuse_altered_masks(own(*given)))
        return super().build_env_to_module_connector(*args, **kwargs)

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.FOR_MODULE}
        keys = super()._model_config_auto_includes | dict(self.MODEL_DEFAULTS) | own
        if self.revision > 1:
            return keys | {REVISION: self.revision}
        # Such a config has today's default for each setting that it lacked.
        return {k: v for k, v in keys.items() if k not in _LATER_KEYS and (k, v) != ("reward_scale", "auto")}

    def _assign(self, **settings: Any) -> Self:
        """Set each of `settings` that the caller of a chainable method gave."""
        for name, value in settings.items():
            if value is not NotProvided:
                setattr(self, name, value)
        return self

    def _module_specs(self) -> list[Any]:
        spec = self._rl_module_spec or self.get_default_rl_module_spec()
        return list(spec.rl_module_specs.values()) if hasattr(spec, "rl_module_specs") else [spec]

    def _name_ignored_settings(self) -> None:
        defaults, title = vars(type(self)()), type(self).__name__
        for name, value in vars(self).items():
            if name in self.NOT_HONOURED and differs(value, defaults[name]):
                raise InputError(f"{title} does not use `{name.lstrip('_')}`. {self.NOT_HONOURED[name]}")
            if name in defaults and (self._honours(name) or not differs(value, defaults[name])):
                continue
            if name in defaults or not name.startswith("_") and name not in ("class", "worker_index"):
                known = [] if name in defaults else list(filter(self._honours, defaults))
                advice = settings.INSTEAD.get(name) or suggestion(name, known) or "Remove it."
                _warn(f"{title} does not use `{name.lstrip('_')}`. {advice}")
        for policy, overrides in self.algorithm_config_overrides_per_module.items():
            for name, value in overrides.items():
                if name in self.SETTINGS and (check := self.SETTINGS[name].check):
                    check(name, value)
                if name not in defaults or not is_among(name, self.PER_POLICY):
                    _warn(f"{title} does not use `{name}` for the policy {policy!r} alone. Set it for all.")

    def _honours(self, name: str) -> bool:
        if name in self.SETTINGS or name in self.HONOURED.split() or name not in _rllib_settings():
            return True  # The last is an attribute that a reader's subclass has added.
        return name not in settings.INSTEAD and is_among(name, self.HONOURED)

    def _model_keys(self) -> Collection[str]:
        return self.MODEL_DEFAULTS

    def _check_model_keys(self) -> None:
        known, default = self._model_keys(), self.get_default_rl_module_spec().module_class
        for spec in self._module_specs():
            if not known or spec.module_class not in (None, default):
                continue  # A reader's own module may read any key.
            for key in [*_chosen(self._model_config), *_chosen(spec.model_config or {})]:
                if key not in (*known, *self.FOR_MODULE, REVISION):
                    hint = (
                        settings.INSTEAD["custom_model"] if key == "custom_model" else suggestion(key, known)
                    )
                    hint = hint or f"It reads {', '.join(known)}."
                    message = f"{type(self).__name__} does not use the model_config key `{key}`. {hint}"
                    if self.REFUSES_MODEL_KEYS and self._rl_module_spec is None:
                        raise InputError(message)
                    _warn(message)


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
    MODEL_DEFAULTS = {
        "use_lstm": True,
        "use_gru": False,
        "lstm_cell_size": 64,
        "lstm_use_prev_action": True,
        "lstm_use_prev_reward": False,
        "conv_filters": None,
        "standardize_obs": True,
        "fcnet_hiddens": [64, 64],
        "max_seq_len": 20,
    }

    windows_per_batch: int = setting(32, "Windows in one update, for each policy.", number(1, whole=True))

    def validate(self) -> None:
        check_number("gamma", self.gamma, 0, 1)
        super().validate()

    def check_network(self, model_config: Mapping[str, Any]) -> None:
        for name in ("max_seq_len", "lstm_cell_size"):
            check_number(name, model_config[name], 1, whole=True)

    def build_env_to_module_connector(self, *args: Any, **kwargs: Any) -> Any:
        pipeline = super().build_env_to_module_connector(*args, **kwargs)
        pipeline.insert_before("AddObservationsFromEpisodesToBatch", AddPrevActionAndReward())
        return pipeline


def adapt_env(env: Any) -> Any:
    """`as_rllib(env)`, except that a name registered with Tune keeps its meaning."""
    if env is None or isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env):
        return env
    return as_rllib(env)


@functools.cache
def _rllib_settings() -> Collection[str]:
    return vars(PPOConfig()).keys()


def _chosen(model_config: Any) -> list[str]:
    """The keys that a user gave."""
    if isinstance(model_config, DefaultModelConfig):
        return [key for key, value in vars(model_config).items() if value != vars(DefaultModelConfig())[key]]
    return list(model_config)


def _warn(message: str) -> None:
    warnings.warn(
        message, stacklevel=1
    )  # From one place, so that it shows once though RLlib validates often.
