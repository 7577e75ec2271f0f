"""Envs that fail, give numbers that are not finite, or never end."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import tree
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor
from ray.rllib.env.env_runner import EnvRunner

import rltutor
from rltutor.algorithms import MaskedPPOConfig, R2D2Config, RNNSACConfig
from rltutor.envs.tictactoe import TicTacToe

pytestmark = pytest.mark.filterwarnings("ignore:No policy is given an action mask", "ignore:.*WARN")


class Faulty(gym.Env):
    """Episodes of a random length. `fault(obs, reward)` has a say in every fifth step."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(2)

    def __init__(self, fault=None, lengths=(6, 12), ended=None):
        self.fault, self.lengths, self.ended = fault, lengths, [] if ended is None else ended

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(*self.lengths)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.t += 1
        obs, reward = self.np_random.random(2, np.float32), 1.0
        if self.fault and self.t == 5:
            obs, reward = self.fault(obs, reward)
        if self.t == self.length:
            self.ended.append(self.t)
        return obs, reward, bool(self.t == self.length), False, {}


def small(kind, env):
    config = kind().environment(env).env_runners(num_envs_per_env_runner=2).debugging(seed=0)
    if kind is MaskedPPOConfig:
        config.rl_module(model_config={"fcnet_hiddens": [8]})
        return config.training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)
    config.training(num_steps_sampled_before_learning_starts=0, steps_per_update=40)
    return config.reporting(min_sample_timesteps_per_iteration=80)


@pytest.mark.parametrize("kind", [MaskedPPOConfig, R2D2Config, RNNSACConfig])
def test_a_number_that_is_not_finite_stops_the_run_and_harms_nothing(build, kind):
    faults = [lambda *sound: sound]
    config = small(kind, lambda: Faulty(lambda *step: faults[-1](*step)))
    algo = build(
        config
        if kind is MaskedPPOConfig
        else config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    )
    for value in (np.nan, np.inf):
        for what, fault in {
            "an observation": lambda obs, reward, value=value: (obs * np.float32(value), reward),
            "a reward": lambda obs, reward, value=value: (obs, value),
        }.items():
            faults.append(fault)
            with pytest.raises(rltutor.TrainingError, match=f"{what} that is {value}"):
                algo.train()
            faults.pop()
            assert np.isfinite(rltutor.train(algo, iterations=1, progress=False)["total_loss"]).all()
    stored = tree.flatten([algo.get_state().get("replay"), algo.learner_group.get_weights()])
    assert all(np.isfinite(leaf).all() for leaf in stored if isinstance(leaf, np.ndarray))


def test_a_team_is_checked_too(build):
    poison = []
    config = small(MaskedPPOConfig, lambda: TicTacToe(payout=lambda board, mover: {mover: sum(poison)}))
    algo = build(config.multi_agent(policies=["p"], policy_mapping_fn=lambda *args, **kwargs: "p"))
    poison.append(np.nan)
    with pytest.raises(rltutor.TrainingError, match="a reward that is nan"):
        algo.train()


class FillGaps(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return np.nan_to_num(observation)


def test_a_readers_connector_may_fill_in_missing_values(build):
    config = small(R2D2Config, lambda: Faulty(lambda obs, reward: (obs * np.nan, reward)))
    config.environment(disable_env_checking=True).env_runners(env_to_module_connector=lambda *_: FillGaps())
    assert np.isfinite(rltutor.train(build(config), iterations=1, progress=False)["total_loss"]).all()


def test_seeded_remote_runners_share_no_env_and_repeat_from_run_to_run(build):
    def starts():
        config = small(MaskedPPOConfig, "CartPole-v1").env_runners(num_env_runners=2)
        sampled = build(config).env_runner_group.foreach_env_runner(
            lambda runner: [episode.get_observations(0) for episode in runner.sample(num_timesteps=2)],
            local_env_runner=False,
        )
        return np.concatenate(sampled)

    first = starts()
    assert len(np.unique(first, axis=0)) == 4 and np.array_equal(first, starts())


def test_restarted_envs_are_seeded_and_do_not_repeat_themselves(build):
    def starts():
        calls = []

        def fault(obs, reward):
            calls.append(obs)
            return (obs, reward) if len(calls) % 7 else 1 / 0

        config = small(R2D2Config, lambda: Faulty(fault)).environment(disable_env_checking=True)
        algo = build(config.fault_tolerance(restart_failed_sub_environments=True))
        algo.train()
        return np.array(calls)

    first, second = starts(), starts()
    assert len(first) > 7 and np.array_equal(first, second) and len(np.unique(first, axis=0)) == len(first)


@pytest.mark.parametrize("kind", [MaskedPPOConfig, R2D2Config])
def test_return_mean_is_that_of_the_episodes_that_ended_in_the_iteration(build, kind):
    ended = []
    config = small(kind, lambda: Faulty(lengths=(1, 70), ended=ended))
    algo = build(config.reporting(metrics_num_episodes_for_smoothing=1))
    for _ in range(6):
        ended.clear()
        (mean,) = rltutor.train(algo, iterations=1, progress=False)["return_mean"]
        assert mean == pytest.approx(np.mean(ended) if ended else np.nan, nan_ok=True)


def test_an_env_that_never_ends_hangs_nothing(build, tmp_path, monkeypatch):
    monkeypatch.setattr("rltutor.runtime.stepping._LEAST_PATIENCE", 50)
    algo = build(small(R2D2Config, lambda: Faulty(lengths=(10**9, 10**10))))
    with pytest.warns(UserWarning, match="passed 50 steps.*TimeLimit"):
        table = rltutor.train(algo, iterations=2, until=5, best_checkpoint=tmp_path / "best", progress=False)
    assert table["greedy_return"].isna().all() and table.attrs["stopped_by"] == "iterations"
    with pytest.warns(UserWarning, match="no result"):
        assert algo.evaluate() == {}
    with pytest.raises(rltutor.InputError, match="passed 30 steps"):
        rltutor.evaluate(lambda obs: 0, lambda: Faulty(lengths=(31, 32)), max_steps=30)
    assert rltutor.evaluate(lambda obs: 0, lambda: Faulty(lengths=(30, 31)), max_steps=30).mean == 30

    limited = build(small(R2D2Config, lambda: gym.wrappers.TimeLimit(Faulty(lengths=(10**9, 10**10)), 60)))
    assert rltutor.train(limited, iterations=1, until=99, progress=False)["greedy_return"][0] == 60
    assert limited.evaluate()["env_runners"]["episode_return_mean"] == 60


def test_an_algorithm_starts_no_thread_and_still_reports_the_load(build):
    build(small(R2D2Config, Faulty)).train()
    before = set(threading.enumerate())
    assert "ram_util_percent" in build(small(R2D2Config, Faulty)).train()["perf"]
    assert not set(threading.enumerate()) - before


def test_without_repairs_rllib_is_as_it_comes(ray_session):
    def homes():
        methods = (EnvRunner._try_env_step, MeanStdFilter.set_state, Algorithm.restore_from_path)
        return ["rllib" in method.__code__.co_filename for method in methods]

    try:
        rltutor.start(repairs=False)
        assert all(homes())
    finally:
        rltutor.start()
    assert not any(homes())
