import gc
from pathlib import Path

import gymnasium as gym
import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rltutor import Dataset, Episode, InputError

# Written by the OfflineSingleAgentEnvRunner of Ray 2.61, in two calls of `sample`. Its files for each
# call are joined into one. The JSON log is one batch of PPO on the old API stack, with `output` set.
RECORDED = Path(__file__).parents[2] / "fixtures" / "rllib_recordings"


def write(path, *episodes):
    pq.write_table(
        pa.table({"item": [msgpack.packb(e.get_state(), default=msgpack_numpy.encode) for e in episodes]}),
        path,
    )


def test_rllibs_episodes_load_without_the_copies_it_writes(load):
    data, warning = load(RECORDED / "cartpole_episodes")
    assert [(len(e), e.terminated) for e in data] == [(11, True), (31, True), (15, True), (14, True)]
    assert data.observation_space == gym.make("CartPole-v1").observation_space
    assert "2 of 6 episodes are left out as copies" in warning


def test_rllibs_packed_columns_hold_the_same_episodes(load, assert_same):
    data, _ = load(RECORDED / "cartpole_columns")
    assert [(len(e), e.terminated) for e in data] == [(11, True), (31, True), (11, True), (7, False)]
    assert_same(data[:2], load(RECORDED / "cartpole_episodes")[0][:2])


def test_rescaled_actions_are_the_ones_the_env_was_given(load):
    env = gym.make("Pendulum-v1").unwrapped
    (episode,), _ = load(RECORDED / "pendulum_columns", action_space=env.action_space)
    for (cos, sin, speed), action, reward in zip(
        episode.observations, episode.actions, episode.rewards, strict=False
    ):
        env.state = np.array([np.arctan2(sin, cos), speed])
        assert env.step(action)[1] == pytest.approx(reward, abs=1e-5)


def test_a_json_log_of_unclipped_actions_replays_in_the_env(load):
    """Pendulum's actions were rescaled to -10 to 10, so that every logged number lies within the bounds."""
    (episode, *_), warning = load(RECORDED / "pendulum_wide.json", action_space=gym.spaces.Box(-10, 10))
    assert np.abs(episode.actions).max() > 10 and "env was given the bound" in warning
    env = gym.make("Pendulum-v1").unwrapped
    for t, (cos, sin, speed) in enumerate(episode.observations[:-1]):
        env.state = np.array([np.arctan2(sin, cos), speed])
        np.testing.assert_allclose(
            env.step(episode.actions[t] / 5)[0], episode.observations[t + 1], atol=1e-5
        )


def test_chunks_with_a_lookback_are_joined(tmp_path, load):
    first = SingleAgentEpisode(
        observations=[0, 1, 2], actions=[0, 1], rewards=[1.0, 2.0], len_lookback_buffer=0
    )
    second = first.cut(len_lookback_buffer=1)
    second.add_env_step(3, 1, 4.0, terminated=True)
    write(tmp_path / "a", second.to_numpy(), first)
    (episode,), _ = load(tmp_path / "a")
    assert (episode.observations.tolist(), episode.rewards.tolist()) == ([0, 1, 2, 3], [1, 2, 4])
    assert episode.terminated


def test_objects_are_not_unpickled(tmp_path, load, monkeypatch):
    episode = SingleAgentEpisode(
        observations=[np.array([{}], object)] * 2, actions=[0], rewards=[1.0], len_lookback_buffer=0
    )
    write(tmp_path / "a", episode)
    monkeypatch.setattr("pickle.loads", lambda *_: pytest.fail("unpickled"))
    with pytest.raises(InputError, match="row 1: .*observations"):
        load(tmp_path / "a")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stock_rllib_clones_a_policy_from_the_export(tmp_path, build, load):
    """The logger pushes with 3 when it sees -1 and with 9 when it sees 1, in a space of 2 to 10."""
    rng = np.random.default_rng(0)
    seen = rng.choice(np.float32([-1, 1]), (40, 9, 1))
    episodes = [
        Episode(obs, 6 + 3 * obs[:-1] + rng.normal(0, 0.2, (8, 1)), np.ones(8), np.full(8, -0.5), True)
        for obs in seen
    ]
    data = Dataset(episodes, gym.spaces.Box(-1, 1), gym.spaces.Box(2, 10))
    data.save(tmp_path / "export.parquet", format="rllib")
    back, _ = load(tmp_path / "export.parquet")
    np.testing.assert_allclose(back[0].actions, data[0].actions, rtol=1e-6)
    np.testing.assert_allclose(back[0].action_logp, -0.5)

    algo = build(
        BCConfig()
        .environment(observation_space=data.observation_space, action_space=data.action_space)
        .offline_data(
            input_=[str(tmp_path / "export.parquet")],
            input_read_episodes=True,
            input_read_method_kwargs={"override_num_blocks": 1},
            input_read_batch_size=40,
            dataset_num_iters_per_learner=150,
            map_batches_kwargs={"concurrency": 1, "num_cpus": 0.1},
            materialize_data=True,
            materialize_mapped_data=True,
        )
        .training(train_batch_size_per_learner=64, lr=0.01)
        .rl_module(model_config={"fcnet_hiddens": [16]})
        .debugging(seed=0)
    )
    algo.train()
    learner = algo.learner_group._learner
    # Ray Data's iterators report to Ray as they go, so they must go while it is still running.
    algo.offline_data.batch_iterators = learner.iterator = None
    gc.collect()
    module = learner.module["default_policy"]
    means = module.forward_inference({"obs": torch.tensor([[-1.0], [1.0]])})["action_dist_inputs"][:, 0]
    assert (6 + 4 * means).tolist() == pytest.approx([3, 9], abs=0.5)
