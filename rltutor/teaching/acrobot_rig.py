"""For the capstone's log: Gymnasium's Acrobot as a rig that reports no speeds, and its operators' CSV."""

import gymnasium as gym
import numpy as np
import pandas as pd

import rltutor
from rltutor.files import PathLike

READINGS = ["shoulder_cos", "shoulder_sin", "elbow_cos", "elbow_sin"]
_TORQUES = ["left", "off", "right"]


def rig(render_mode: str | None = None) -> gym.Env:
    """Acrobot-v1, showing only the cosine and sine of its two angles."""
    env = gym.make("Acrobot-v1", render_mode=render_mode)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:4], gym.spaces.Box(-1, 1, (4,)))


def write_log(path: PathLike, seed: int, runs: int = 450) -> None:
    """Each operator pushes the elbow the way that it is turning, but four in five never push left."""
    env, rng, rows = gym.make("Acrobot-v1"), np.random.default_rng(seed), []
    for run in range(runs):
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        both_ways, up, timed_out = rng.random() < 0.2, False, False
        while not (up or timed_out):
            meant = 2 if obs[5] > 0 else 0 if both_ways else 1
            action = int(rng.integers(3)) if rng.random() < 0.1 else meant
            after, reward, up, timed_out, _ = env.step(action)
            rows.append((run, *obs[:4], _TORQUES[action], reward, up, timed_out))
            obs = after
    names = ["run", *READINGS, "torque", "points", "got_up", "timed_out"]
    pd.DataFrame(rows, columns=names).to_csv(path, index=False)


class Deployed:
    """An ONNX file as a policy for `rltutor.evaluate`. Only ONNX Runtime computes its actions."""

    def __init__(self, path: PathLike) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(str(path))
        self.reset()

    def reset(self) -> None:
        self.state, self.reward = np.zeros(self.session.get_inputs()[-1].shape), 0.0

    def __call__(self, obs: np.ndarray) -> int:
        inputs = {"obs": obs.astype(float), "reward": np.array(self.reward), "state": self.state}
        action, self.state = self.session.run(None, inputs)
        self.reward = -1.0  # What every step but an episode's last pays.
        return int(action)


def deployed_return(path: PathLike, episodes: int = 300) -> float:
    """The mean return of an ONNX file on the rig.

    A good policy times out in about one episode in 40, at -500, so a mean of only 100 is off by about 7.
    """
    return rltutor.evaluate(Deployed(path), rig, episodes=episodes).mean
