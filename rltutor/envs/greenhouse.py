"""A control task in its engineer's units, which are not a network's."""

from typing import Any

import gymnasium as gym
import numpy as np


class Greenhouse(gym.Env):
    """Hold a greenhouse at a target temperature through a cold night of 40 steps.

    The observation is the temperature inside, the target and the temperature outside, in kelvin. The
    action is the heater's power in watts. A step pays 1 on the target, and half of that 1 K away.
    """

    observation_space = gym.spaces.Box(250, 350, (3,))
    action_space = gym.spaces.Box(0, 4000, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = 0
        self.inside, self.target, self.outside = self.np_random.uniform([284, 286, 272], [296, 298, 282])
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        watts = float(np.clip(action[0], 0, 4000))
        self.t += 1
        self.inside += 0.25 * (self.outside + watts / 125 - self.inside)  # It loses 125 W for each kelvin.
        self.outside += self.np_random.normal(0, 0.3)
        reward = 1 / (1 + abs(self.inside - self.target))
        return self.observe(), float(reward), False, self.t >= 40, {}

    def observe(self) -> np.ndarray:
        return np.array([self.inside, self.target, self.outside], np.float32)


class Hothouse(Greenhouse):
    """The same task, with a fourth reading that has no effect on it: the air pressure, in pascals."""

    observation_space = gym.spaces.Box(np.array([250, 250, 250, 90_000]), np.array([350, 350, 350, 110_000]))
    pressure = 101_325.0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.pressure = self.np_random.uniform(99_000, 103_000)
        return self.observe(), {}

    def observe(self) -> np.ndarray:
        return np.append(super().observe(), np.float32(self.pressure))
