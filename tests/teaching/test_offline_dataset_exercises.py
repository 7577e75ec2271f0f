import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from rltutor.teaching.controllers import STEP_SECONDS, expert, novice
from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import offline_dataset as ex


def logged(change):
    def answer(env, policy, seed):
        episode = ex.log_episode(env, policy, seed)
        return replace(episode, **change(episode))

    return answer


def targets(ends):
    return lambda e, v, g: e.rewards + g * v[1:] * np.append(np.ones(len(e) - 1), not ends(e))


def in_place(episode, values, gamma):
    values[-1] *= not episode.terminated
    return episode.rewards + gamma * values[1:]


def whole_returns(episode, values, gamma):
    returns = [values[-1] * (not episode.terminated)]
    for reward in episode.rewards[::-1]:
        returns.append(reward + gamma * returns[-1])
    return returns[:0:-1]


def cut_short(episode, steps=1000):
    return {name: getattr(episode, name)[:steps] for name in ("actions", "rewards", "action_logp")} | {
        "observations": episode.observations[: steps + 1]
    }


def asks_twice(env, policy, seed):
    return ex.log_episode(env, lambda obs: (policy(obs)[0], policy(obs)[1]), seed)


def without_last_reward(episode, values, gamma):
    return ex.value_targets(episode, values, gamma) * [1, 1, not episode.terminated]


WRONG = [
    (ex.logging_bug, logged(cut_short), "stops after 1000"),
    (ex.logging_bug, asks_twice, "once a step"),
    (ex.last_step, without_last_reward, "still earns its reward"),
    (ex.epsilon_greedy, lambda a, g, e, n: math.log2(e / n + (1 - e) * (a == g)), "base 2"),
    (ex.epsilon_greedy, lambda a, g, e, n: math.log10(e / n + (1 - e) * (a == g)), "base 10"),
    (ex.reweighting, lambda logp, n: np.minimum(np.exp(-logp) / n, 20), "cap the weights"),
    (ex.reweighting, lambda logp, n: 1 / n / np.exp(logp, out=logp), "overwrite"),
    (ex.logging_bug, logged(lambda e: {"observations": e.observations[[1, 2, 3, 3]]}), "still there"),
    (
        ex.logging_bug,
        logged(lambda e: {"observations": e.observations[[0, 1, 2, 2]]}),
        "after the last action",
    ),
    (ex.logging_bug, logged(lambda e: {"terminated": True, "truncated": False}), "apart"),
    (ex.logging_bug, lambda env, policy, seed: ex.log_episode(env, policy, 0), "Pass `seed`"),
    (ex.last_step, targets(lambda e: False), "past a terminal step"),
    (ex.last_step, targets(lambda e: e.terminated or e.truncated), "After truncation, bootstrap"),
    (ex.last_step, targets(lambda e: not e.truncated), "both flags"),
    (ex.last_step, lambda e, v, g: e.rewards + g * v[1:] * (not e.terminated), "every step"),
    (ex.last_step, lambda e, v, g: e.rewards + g * v[:-1], "the one after it"),
    (ex.last_step, lambda e, v, g: ex.value_targets(e, v, 1), "discounting"),
    (ex.last_step, whole_returns, "whole returns"),
    (ex.reweighting, lambda logp, n: 0.5 / np.exp(logp), "Use `n`"),
    (ex.last_step, in_place, "caller's arrays"),
    (ex.epsilon_greedy, lambda a, g, e, n: e / n + (1 - e) * (a == g), "its logarithm"),
    (ex.epsilon_greedy, lambda a, g, e, n: math.log(1 - e if a == g else e / n), "greedy action too"),
    (ex.epsilon_greedy, lambda a, g, e, n: math.log(1 - e + e / n if a == g else e), "shared"),
    (ex.epsilon_greedy, lambda a, g, e, n: math.log(1 - e + e / n if a == g else e / (n - 1)), "included"),
    (ex.reweighting, lambda logp, n: np.exp(logp) * n, "upside down"),
    (ex.reweighting, lambda logp, n: 1 / n / logp, "Exponentiate it first"),
    (ex.reweighting, lambda logp, n: -np.log(n) - logp, "logarithms of the weights"),
    (ex.reweighting, lambda logp, n: np.exp(-logp), "1 / n, not 1"),
    (ex.reweighting, lambda logp, n: np.exp(-logp) / np.exp(-logp).mean(), "Do not normalise"),
]


def stub(*arguments):
    raise NotImplementedError


@pytest.mark.parametrize("exercise", [ex.logging_bug, ex.last_step, ex.epsilon_greedy, ex.reweighting])
def test_the_reference_passes_and_a_stub_does_not(exercise):
    assert exercise.verdict(exercise.reference) is None
    assert exercise.verdict(stub) == NOT_STARTED


def test_other_correct_answers_pass():
    assert ex.last_step.verdict(targets(lambda e: e.terminated)) is None
    assert ex.reweighting.verdict(lambda logp, n: [1 / (n * math.exp(x)) for x in logp]) is None
    assert ex.reweighting.verdict(lambda logp, n: 1 / (n * np.exp(logp) + 1e-8)) is None
    assert ex.reweighting.verdict(lambda logp, n: torch.as_tensor(-logp).exp() / n) is None
    assert ex.epsilon_greedy.verdict(lambda a, g, e, n: np.log(e / n + (1 - e) * np.eye(n)[g])[a]) is None
    assert ex.logging_bug.verdict(logged(lambda e: {"actions": list(e.actions)})) is None


def test_the_novice_acts_on_the_angle_of_a_step_ago_and_the_expert_on_that_of_ten_steps_on():
    for controller, steps in ((novice(), -1), (expert(), 10)):
        _, angle, _, speed = controller.gains
        assert speed / angle / STEP_SECONDS == pytest.approx(steps)


@pytest.mark.parametrize("exercise, answer, message", WRONG, ids=[message for _, _, message in WRONG])
def test_each_mistake_gets_its_own_message(exercise, answer, message):
    assert message in exercise.verdict(answer)
