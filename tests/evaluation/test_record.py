import itertools

import gymnasium as gym
import numpy as np
import pytest

from rltutor import Agent, Choice, load_dataset, record
from rltutor.modules.streak import streak_module


def short_cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def biased_coin(stop=None, error=KeyboardInterrupt):
    rng, calls = np.random.default_rng(0), itertools.count()

    def push(obs):
        if next(calls) == stop:
            raise error
        right = rng.random() < 0.7
        return Choice(int(right), np.log(0.7 if right else 0.3))

    return push


def test_a_recording_replays_in_the_env():
    data = record(biased_coin(), short_cart_pole, episodes=8, seed=5)
    assert {episode.terminated for episode in data} == {True, False}
    assert data.provenance.items() >= {"env": "CartPole-v1", "policy": "push", "seed": 5}.items()
    env = short_cart_pole()
    for index, episode in enumerate(data):
        observations = [env.reset(seed=5 + index)[0]]
        for action in episode.actions:
            obs, _, terminated, _, _ = env.step(action)
            observations.append(obs)
        np.testing.assert_array_equal(episode.observations, observations)
        assert (episode.terminated, episode.truncated) == (terminated, not terminated)
        np.testing.assert_allclose(np.exp(episode.action_logp), np.where(episode.actions, 0.7, 0.3))


def test_an_interrupt_or_a_crash_keeps_the_finished_episodes(tmp_path):
    whole = record(biased_coin(), short_cart_pole, episodes=3)
    stop = whole[:2].num_steps + 3
    with pytest.warns(UserWarning, match="keeping 2 of 100"):
        assert record(biased_coin(stop), short_cart_pole).returns.tolist() == whole.returns[:2].tolist()
    with pytest.raises(ZeroDivisionError):
        record(biased_coin(stop, ZeroDivisionError), short_cart_pole, path=tmp_path / "a.parquet")
    assert load_dataset(tmp_path / "a.parquet").returns.tolist() == whole.returns[:2].tolist()


class Uneven(gym.Wrapper):
    """Episodes 0 to 3 last 9, 2, 8 and 1 steps, and pay their number. Step 5 calls `look`."""

    def __init__(self, look):
        super().__init__(gym.make("rltutor/Maintenance-v0"))
        self.look = look

    def reset(self, *, seed=None, options=None):
        self.number, self.steps = seed, 0
        return self.env.reset(seed=seed)

    def step(self, action):
        self.steps += 1
        if self.steps == 5:
            self.look()
        return self.env.step(action)[0], self.number, self.steps == [9, 2, 8, 1][self.number], False, {}


def numbers(data):
    return [episode.rewards[0] for episode in data]


def test_an_agents_episodes_are_journalled_as_they_end_and_saved_in_order(tmp_path):
    agent, journalled = Agent.from_module(streak_module([0.5] * 3)), []

    def look():
        journalled.append(numbers(load_dataset(tmp_path / "a.unfinished")))

    data = record(agent, lambda: Uneven(look), episodes=4, path=tmp_path / "a")
    assert journalled == [[3, 1], [3, 1]]
    assert numbers(data) == numbers(load_dataset(tmp_path / "a")) == [0, 1, 2, 3]


def test_an_interrupted_agent_keeps_what_had_ended_and_spares_an_older_log(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    agent = Agent.from_module(streak_module([0.5] * 3))
    record(agent, "rltutor/Maintenance-v0", episodes=7, path=tmp_path / "a")
    with pytest.warns(UserWarning, match="keeping 2 of 4.*longer ones"), pytest.warns(match="a.kept-1"):
        data = record(agent, lambda: Uneven(interrupt), episodes=4, path=tmp_path / "a")
    assert numbers(data) == numbers(load_dataset(tmp_path / "a.kept-1")) == [1, 3]
    assert len(load_dataset(tmp_path / "a")) == 7


def test_tuple_observations_are_stored_flat_and_unknown_probabilities_stay_unknown():
    (episode,) = record(lambda obs: 0, "Blackjack-v1", episodes=1)
    env = gym.make("Blackjack-v1")
    assert gym.spaces.unflatten(env.observation_space, episode.observations[0]) == env.reset(seed=0)[0]
    assert episode.action_logp is None
