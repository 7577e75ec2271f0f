"""The exercises of lesson 03."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rltutor.datasets.episode import Episode
from rltutor.teaching.exercise import Exercise, Mistake, expect

Answer = Callable[..., Any]


def log_episode(env: gym.Env, policy: Answer, seed: int) -> Episode:
    """Play one episode. `policy(obs)` returns an action and its log-probability."""
    obs, _ = env.reset(seed=seed)
    observations, actions, rewards, logps = [obs], [], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        action, logp = policy(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        observations.append(obs)
        actions.append(action)
        rewards.append(reward)
        logps.append(logp)
    columns = np.array(observations), np.array(actions), np.array(rewards), np.array(logps)
    return Episode(*columns, terminated=terminated, truncated=truncated)


class _Counter(gym.Env):
    """Shows 0, 1, 2 and so on, and pays ten times the number it goes to."""

    def __init__(self, terminates: bool, steps: int = 3) -> None:
        self.terminates, self.steps = terminates, steps
        self.spec = EnvSpec("Counter-v0", max_episode_steps=steps + 5 * terminates)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.count, self.given_seed = 0, seed
        return np.array([0.0]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.count == self.steps:
            raise Mistake("Your loop goes on after the episode has ended. Stop on either flag.")
        self.count += 1
        ended = self.count == self.steps
        return (
            np.array([float(self.count)]),
            10.0 * self.count,
            ended and self.terminates,
            ended and not self.terminates,
            {},
        )


def _test_log_episode(answer: Answer) -> None:
    for terminates in (True, False):
        env = _Counter(terminates)
        episode = answer(env, lambda obs: (int(obs[0]) + 5, -1 - obs[0]), 7)
        if not isinstance(episode, Episode):
            raise Mistake("Return an `Episode`.")
        mistakes = {
            "The bug is still there. Shown your log again, the policy would not take the logged actions.": (
                np.c_[[1, 2, 3, 3]]
            ),
            "The rows are right now, but the last entry must be the observation after the last action.": [
                [0],
                [1],
                [2],
                [2],
            ],
        }
        expect(episode.observations, [[0], [1], [2], [3]], mistakes=mistakes, case="For the observations")
        expect(episode.actions, [5, 6, 7], case="For the actions")
        expect(episode.rewards, [10, 20, 30], case="For the rewards")
        expect(episode.action_logp, [-1, -2, -3], case="For the log-probabilities")
        if (episode.terminated, episode.truncated) != (terminates, not terminates):
            raise Mistake("Keep `terminated` and `truncated` apart, as the env gave them.")
        if env.given_seed != 7:
            raise Mistake("Pass `seed` to `env.reset`.")
    env, calls = _Counter(True, steps=2500), itertools.count()
    episode = answer(env, lambda obs: (next(calls), 0.0), 7)
    if len(episode) < env.steps:
        raise Mistake(f"Your log stops after {len(episode)} of {env.steps} steps. Go on until a flag is set.")
    if not np.array_equal(episode.actions, range(env.steps)):
        raise Mistake("Call `policy` once a step. A second call may draw another action, or alter a memory.")


def value_targets(episode: Episode, values: np.ndarray, gamma: float) -> np.ndarray:
    """`[T]` one-step targets, from the `[T + 1]` values of the episode's observations."""
    next_values = np.array(values[1:], float)
    if episode.terminated:
        next_values[-1] = 0
    return episode.rewards + gamma * next_values


def _test_value_targets(answer: Answer) -> None:
    rewards, values = np.array([1.0, 2.0, 3.0]), np.array([10.0, 20.0, 30.0, 40.0])
    goes_on, stops = np.array([11, 17, 23]), np.array([11, 17, 3])
    for terminated, truncated in [(False, True), (True, False), (True, True)]:
        episode = Episode(np.zeros((4, 1)), np.zeros(3), rewards.copy(), None, terminated, truncated)
        mistakes: dict[str, Any] = {
            "You use the value of the observation before each step. Use the one after it.": rewards
            + values[:-1] / 2,
            "These are whole returns. A target looks one step ahead.": [2.75, 3.5, 3]
            if terminated
            else [7.75, 13.5, 23],
            "The next value needs discounting by `gamma`.": rewards + values[1:],
        }
        if not terminated:
            mistakes["You treat the time limit as the end of the task. After truncation, bootstrap."] = stops
        else:
            mistakes["Only the last step is terminal, but you drop the next value from every step."] = rewards
            mistakes["A terminal step still earns its reward. Drop only the next value."] = [11, 17, 0]
            both = "If the task ends just as time runs out, both flags are set, and nothing follows."
            mistakes[both if truncated else "Your target bootstraps past a terminal step."] = goes_on
        given = values.copy()
        case = "For rewards [1, 2, 3], values [10, 20, 30, 40] and gamma 0.5"
        expect(answer(episode, given, 0.5), stops if terminated else goes_on, mistakes=mistakes, case=case)
        if (given != values).any() or (episode.rewards != rewards).any():
            raise Mistake("You change the caller's arrays. A slice is a view: copy it before writing to it.")


def epsilon_greedy_logp(action: int, greedy: int, epsilon: float, n: int) -> float:
    """The log-probability of `action`, when with chance `epsilon` one of all `n` actions is drawn."""
    return math.log(epsilon / n + (1 - epsilon) * (action == greedy))


def _test_epsilon_greedy_logp(answer: Answer) -> None:
    for (epsilon, n), (action, greedy) in itertools.product([(0.2, 4), (0.7, 3)], [(2, 2), (0, 2), (0, 0)]):
        want = epsilon_greedy_logp(action, greedy, epsilon, n)
        mistakes = {"That is the probability. Return its logarithm.": math.exp(want)}
        for base in (2, 10):
            mistakes[f"That logarithm has base {base}. Use the natural one."] = want / math.log(base)
        if action == greedy:
            mistakes["The random draw can land on the greedy action too. Add that chance."] = math.log(
                1 - epsilon
            )
        else:
            mistakes["`epsilon` is shared among all `n` actions."] = math.log(epsilon)
            mistakes["The draw is over all `n` actions, the greedy one included."] = math.log(
                epsilon / (n - 1)
            )
        case = f"For action {action}, greedy action {greedy}, epsilon {epsilon} and {n} actions"
        expect(answer(action, greedy, epsilon, n), want, mistakes=mistakes, case=case)


def uniform_weights(action_logp: np.ndarray, n: int) -> np.ndarray:
    """For each logged step, how much likelier its action is under a uniform choice among `n`."""
    return np.exp(-math.log(n) - action_logp)


def _test_uniform_weights(answer: Answer) -> None:
    probabilities = np.array([0.5, 0.1, 0.8])
    logp = np.log(probabilities)
    for n in (4, 2):
        want = uniform_weights(logp, n)
        mistakes = {
            "The ratio is upside down: the behaviour policy's probability goes underneath.": 1 / want,
            "You divide by the log-probability. Exponentiate it first.": 1 / n / logp,
            "These are the logarithms of the weights. Exponentiate them.": np.log(want),
            "The uniform policy gives each action 1 / n, not 1.": 1 / probabilities,
            "The coin is only one case. Use `n`, not 0.5.": 0.5 / probabilities,
            "Do not normalise: whether the weights average 1 by themselves is the test.": want / want.mean(),
        }
        case = f"For probabilities [0.5, 0.1, 0.8] and {n} actions"
        expect(answer(given := logp.copy(), n), want, mistakes=mistakes, case=case)
        if (given != logp).any():
            raise Mistake("You overwrite the log's probabilities. Build a new array.")
    if max(answer(np.log([0.5, 1e-4]), 2)) < 4999:
        raise Mistake("You cap the weights. That is a common trade-off, but they then average less than 1.")


logging_bug = Exercise(
    log_episode,
    _test_log_episode,
    [
        "Follow the first pass through the loop. What goes into `observations[0]`, and what did the policy "
        "see?",
        "The observation from `env.reset` is never stored, and the last one is stored twice.",
    ],
)
last_step = Exercise(
    value_targets,
    _test_value_targets,
    [
        "`values[1:]` lines up with `episode.rewards`.",
        "At most one entry changes: the last, and only if `episode.terminated`.",
    ],
)
epsilon_greedy = Exercise(
    epsilon_greedy_logp,
    _test_epsilon_greedy_logp,
    [
        "There are two ways to end up with the greedy action, and one way to end up with any other.",
        "The `n` probabilities must add up to 1, and every action gets `epsilon / n` from the draw.",
    ],
)
reweighting = Exercise(
    uniform_weights,
    _test_uniform_weights,
    ["The uniform policy gives every action `1 / n`.", "The logged probability is `np.exp(action_logp)`."],
)
