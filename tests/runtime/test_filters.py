import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, FlattenObservations, MeanStdFilter

import rltutor
from rltutor.algorithms import RNNSACConfig

SPACE = gym.spaces.Box(-np.inf, np.inf, (2,))


def pipeline(connectors):
    made = EnvToModulePipeline(SPACE, SPACE, connectors=[connector() for connector in connectors])
    made.get_state()  # It makes its filters when first asked.
    return made


@pytest.mark.parametrize("connectors", [[MeanStdFilter], [FlattenObservations, MeanStdFilter]])
def test_pooled_statistics_are_those_of_all_that_the_runners_saw(ray_session, connectors):
    rng, seen = np.random.default_rng(0), []
    driver, *runners = (pipeline(connectors) for _ in range(3))

    def show(to, count, mean):
        for obs in rng.normal(mean, [1, 20], (count, 2)):
            seen.append(obs)
            to.connectors[-1]._filters[None](obs)

    show(driver, 9, 90)  # As when it resumes from a run without remote runners.
    for _ in range(3):
        for runner, count, mean in zip(runners, (5, 30), (100, 110), strict=True):
            runner.set_state(driver.get_state())
            show(runner, count, mean)
        driver.set_state(driver.merge_states([runner.get_state() for runner in runners]))
    stats = driver.connectors[-1]._filters[None].running_stats
    (stats,) = np.ravel(stats)
    assert stats.n == len(seen)
    assert np.allclose(stats.mean, np.mean(seen, 0)) and np.allclose(stats.std, np.std(seen, 0, ddof=1))


def test_an_agent_gets_the_statistics_of_a_remote_runner(build):
    def far_from_zero():
        space = gym.spaces.Box(-np.inf, np.inf, (3,))
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs + 100, space)

    config = RNNSACConfig().environment(far_from_zero).reporting(min_sample_timesteps_per_iteration=100)
    algo = build(config.env_runners(num_env_runners=1, env_to_module_connector=lambda *_: MeanStdFilter()))
    rltutor.train(algo, iterations=3, progress=False)
    (step,) = rltutor.load_agent(algo).policy_of().preprocessing
    assert np.allclose(step["mean"], 100, atol=3)
