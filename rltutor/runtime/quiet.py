"""The harmless messages that Ray prints, each silenced by name. Everything else still shows."""

import logging
import sys
import warnings

from ray._private.worker import WORKER_MODE, global_worker

# logger: parts of the messages to drop
HARMLESS_LOGS = {
    "ray.rllib.algorithms.algorithm_config": ["on the new API stack! This is the new default"],
    "ray.rllib.algorithms.sac.sac": ["on the new API stack! This is the new default"],
    # RLlib builds this deprecated object itself, for every module.
    "ray._common.deprecation": ["`RLModule(config=[RLModuleConfig object])` has been deprecated"],
    # The second is about half a second of Tune's own bookkeeping, on a busy machine.
    "ray.tune.utils.util": ["Install gputil for GPU system monitoring", "may be a performance bottleneck"],
    "ray.tune.trainable.trainable": ["Trainable.setup took"],  # Its advice does not work for an Algorithm.
    "ray.train._internal.storage": ["Checkpoint successfully created at"],
    # The guards raise these as a TrainingError, so the log would say the same thing twice.
    "ray.rllib.env.env_runner": ["Environment step failed and 'config.restart_failed_sub_environments'"],
    "ray.rllib.utils.actor_manager": ["rltutor.errors.TrainingError"],
}
# Patterns for the start of a warning's text.
HARMLESS_WARNINGS = [
    # RLlib registers the env with Gymnasium under the same private name at every build.
    r".*Overriding environment rllib-(single|multi)-agent-env-v0 already in registry",
    r"Tip: In future versions of Ray, Ray will no longer override accelerator visible devices",
]


def _is_news(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not any(part in message for part in HARMLESS_LOGS[record.name])


def _report_unless_exit(failure: "sys.UnraisableHookArgs") -> None:
    """Ray ends a finished trial's process by a signal, whose `SystemExit` often lands in a `__del__`."""
    if failure.exc_type is not SystemExit:
        sys.__unraisablehook__(failure)


def silence_harmless_messages() -> None:
    """Install the filters in this process. Calling it again changes nothing."""
    for name in HARMLESS_LOGS:
        logging.getLogger(name).addFilter(_is_news)
    for pattern in HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", message=pattern)
    if global_worker.mode == WORKER_MODE and sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _report_unless_exit
