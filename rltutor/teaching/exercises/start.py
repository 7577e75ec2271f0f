"""The exercises of lesson 00."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rltutor.teaching.exercise import Exercise, Mistake, expect


def discounted_return(rewards: Sequence[float], gamma: float) -> float:
    """The sum of the rewards, with the one at step `t` weighted by `gamma ** t`."""
    return sum(gamma**t * reward for t, reward in enumerate(rewards))


def play_episode(agent: Any, env: gym.Env, seed: int) -> float:
    """The total reward that `agent` earns in one episode of `env`."""
    obs, _ = env.reset(seed=seed)
    agent.reset()
    total, over = 0.0, False
    while not over:
        obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
        total += float(reward)
        over = terminated or truncated
    return total


def _test_discounted_return(answer: Callable[..., Any]) -> None:
    mistakes = {
        "You add the rewards up without discounting them.": 11,
        "You discount the first reward too. It comes now, so its weight is `gamma ** 0`, which is 1.": 2,
        "Your weights run backwards: the first reward counts most, not the last.": 9.25,
        "You discount every later reward once. Each step further away takes another factor of `gamma`.": 6,
        "You discount by 0.99, whatever `gamma` is.": 10.8208,
    }
    rewards = [1.0, 2.0, 8.0]
    expect(answer(rewards, 0.5), 4, mistakes=mistakes, case="For [1, 2, 8] and a gamma of 0.5")
    if rewards != [1, 2, 8]:
        raise Mistake("You change the caller's list. `reversed(rewards)` goes backwards without doing so.")
    expect(answer([-3.0, 10.0], 0.9), 6, case="For [-3, 10] and a gamma of 0.9")
    expect(answer([4.0, 4.0, 4.0], 0.5), 7, case="For [4, 4, 4] and a gamma of 0.5")
    expect(answer([1.0] * 600, 1.0), 600, case="For 600 rewards of 1 and a gamma of 1")


class _Counting(gym.Env):
    """Pays the given rewards in turn, and shows how many it has paid. It notices how it is used."""

    def __init__(self, rewards: Sequence[float], ends_by: str) -> None:
        self.rewards, self.ends_by, self.t = rewards, ends_by, 0
        self.seed_given: int | None = None
        self.spec = EnvSpec("Counting-v0", max_episode_steps=len(rewards) + 5 * (ends_by == "terminated"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.t, self.seed_given = 0, seed
        return np.array([0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.t == len(self.rewards):
            raise Mistake(f"Your loop goes on after `{self.ends_by}`. Either flag ends an episode.")
        if action != self.t:
            raise Mistake("The env must get the action for the newest observation. Do you update `obs`?")
        self.t += 1
        over = self.t == len(self.rewards)
        terminated, truncated = (over and self.ends_by == name for name in ("terminated", "truncated"))
        return np.array([self.t]), self.rewards[self.t - 1], terminated, truncated, {}


class _Echo:
    """An agent that still remembers an earlier episode."""

    fresh, calls = False, 0

    def reset(self) -> None:
        if self.calls:
            raise Mistake("You reset the agent during the episode, which wipes its memory. Once is enough.")
        self.fresh = True

    def act(self, obs: Any, *args: Any, **kwargs: Any) -> int:
        if isinstance(obs, tuple):
            raise Mistake("`env.reset` returns `(obs, info)`, and you pass the agent both.")
        if not self.fresh:
            raise Mistake(
                "Call `agent.reset()` first, or an agent with memory starts from the last episode's."
            )
        self.calls += 1
        return int(obs[0])


def _test_play_episode(answer: Callable[..., Any]) -> None:
    mistakes = {
        "You return only the last reward. Add up all of them.": 9,
        "You leave out the final step's reward. Add it before you leave the loop.": 6,
        "You count the steps. That is the return in CartPole, but not in other envs.": 3,
    }
    for rewards, ends_by in itertools.product(([2.0, 4.0, 9.0], [-0.5] * 2500), ("terminated", "truncated")):
        env, agent = _Counting(rewards, ends_by), _Echo()
        total = answer(agent, env, 7)
        if total is not None and env.t < len(rewards):
            raise Mistake(
                f"Your loop stops after {env.t} of an episode's {len(rewards)} steps. Let the env say when "
                "it is over, with `terminated or truncated`."
            )
        expect(total, sum(rewards), mistakes=mistakes, case=f"For {len(rewards)} steps")
        if env.seed_given != 7:
            raise Mistake("Pass the seed on, as `env.reset(seed=seed)`.")
        if agent.calls > env.t + 1:
            raise Mistake("Call `agent.act` once a step. An agent with memory takes each call for a step.")


DISCOUNTED_RETURN = Exercise(
    discounted_return,
    _test_discounted_return,
    ["`enumerate(rewards)` gives each reward with its step number, counting from 0."],
)
PLAY_EPISODE = Exercise(
    play_episode,
    _test_play_episode,
    [
        "Two things need a reset before the first step: the env and the agent.",
        "Loop until `terminated or truncated`, and add the reward of the last step too.",
    ],
)
