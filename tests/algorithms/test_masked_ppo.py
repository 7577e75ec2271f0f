import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rltutor
from rltutor import InputError
from rltutor.algorithms import MaskedPPO, MaskedPPOConfig, RNNSACConfig
from rltutor.envs.mask_probe import MaskProbe
from rltutor.envs.tictactoe import TicTacToe
from rltutor.modules.masked import MaskedPPOModule


class StrictProbe(MaskProbe):
    """Raises at an illegal action, so that one on a remote runner fails the test too."""

    def step(self, action):
        result = super().step(action)
        assert self.illegal_actions == 0
        return result


class MaskInInfo(gym.Wrapper):
    def __init__(self):
        super().__init__(StrictProbe())
        self.observation_space = self.env.observation_space["observation"]

    def reset(self, **kwargs):
        obs, _ = self.env.reset(**kwargs)
        return obs.pop("observation"), obs

    def step(self, action):
        obs, *rest, _ = self.env.step(action)
        return obs.pop("observation"), *rest, obs


class Probes(MultiAgentEnv):
    """A probe for each agent, with `sizes` actions, played at once."""

    def __init__(self, sizes=(8, 5)):
        super().__init__()
        self.probes = {agent: StrictProbe(actions=n) for agent, n in zip(["red", "blue"], sizes, strict=True)}
        self.agents = self.possible_agents = list(self.probes)
        self.observation_spaces = {agent: probe.observation_space for agent, probe in self.probes.items()}
        self.action_spaces = {agent: probe.action_space for agent, probe in self.probes.items()}

    def reset(self, *, seed=None, options=None):
        return {agent: probe.reset(seed=seed)[0] for agent, probe in self.probes.items()}, {}

    def step(self, actions):
        steps = {agent: self.probes[agent].step(action) for agent, action in actions.items()}
        obs, rewards, over = ({agent: step[i] for agent, step in steps.items()} for i in range(3))
        return obs, rewards, {"__all__": over["red"]}, {}, {}


def small(env, config=None, **model):
    return (
        (config or MaskedPPOConfig())
        .environment(env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=4, lr=0.01, gamma=0.0)
        .rl_module(model_config={"fcnet_hiddens": [16], "lstm_cell_size": 8, "max_seq_len": 3, **model})
        .debugging(seed=0)
    )


def team(config, mapping, **kwargs):
    policies = set(mapping.values())
    return config.multi_agent(policies=policies, policy_mapping_fn=lambda agent, _: mapping[agent], **kwargs)


def weights(algo, policy):
    return torch.nn.utils.parameters_to_vector(algo.get_module(policy).pi.parameters()).detach().clone()


def learns(algo, mark):
    """A random legal player earns 2 an agent, and the best 4."""
    return rltutor.train(algo, steps=4000, until=mark, progress=False).attrs["stopped_by"] == "until"


@pytest.mark.parametrize("lstm", [False, True])
def test_it_learns_the_probe(build, lstm):
    assert learns(build(small(StrictProbe, use_lstm=lstm)), 3.8)


def test_the_module_learns_in_a_plain_ppo_config(build):
    config = small(StrictProbe, PPOConfig()).rl_module(rl_module_spec=RLModuleSpec(MaskedPPOModule))
    assert learns(build(config.environment(rltutor.as_rllib(StrictProbe))), 3.8)


def test_a_mask_in_info_is_obeyed_in_training_evaluation_and_act(build):
    algo = build(small(MaskInInfo))
    assert learns(algo, 3.8)
    agent, env = rltutor.load_agent(algo), MaskInInfo()
    assert rltutor.evaluate(agent, MaskInInfo).mean > 3.5
    obs, info = env.reset(seed=0)
    assert all(info["action_mask"][agent.act(obs, info=info, explore=True)] for _ in range(20))
    for bad, message in [(None, "info=info"), (np.zeros(8), "no action"), (np.full(8, 0.9), "other than 0")]:
        with pytest.raises(InputError, match=message):
            agent.act(obs, info=None if bad is None else {"action_mask": bad})


def test_a_team_whose_spaces_differ_learns_and_comes_back_from_every_store(build, tmp_path):
    algo = build(team(small(Probes), {"red": "big", "blue": "little"}))
    assert learns(algo, 7.6)
    live = rltutor.load_agent(algo)
    folder = algo.save_to_path(tmp_path / "checkpoint")
    agents = [rltutor.load_agent(folder), rltutor.load_agent(live.export(tmp_path / "team.safetensors"))]
    (tmp_path / "checkpoint" / "agent.safetensors").unlink()
    agents.append(rltutor.load_agent(folder))
    restored = MaskedPPO.from_checkpoint(folder)
    agents.append(rltutor.load_agent(restored))
    assert restored.train()["env_runners"]["episode_return_mean"] > 5
    restored.stop()
    want = rltutor.evaluate(live, Probes, explore=True).by_agent
    for agent in agents:
        np.testing.assert_equal(rltutor.evaluate(agent, Probes, explore=True).by_agent, want)

    obs, _ = Probes().reset(seed=0)
    obs["blue"]["action_mask"][:] = 0  # as when blue has just finished
    assert list(live.act(obs)) == ["red"]
    mixed = rltutor.evaluate({"red": live, "blue": lambda obs: obs["action_mask"].argmax()}, Probes)
    assert mixed.by_agent["red"].mean() > 3.5 and mixed.by_agent["blue"].mean() == 0
    with pytest.raises(InputError, match="acts in Discrete"):
        rltutor.evaluate(live, lambda: Probes((5, 8)))


def test_a_shared_policy_learns_for_both(build):
    assert learns(build(team(small(lambda: Probes((8, 8))), {"red": "both", "blue": "both"})), 7.6)


def test_turn_based_with_memory_against_a_frozen_policy(build):
    algo = build(team(small(TicTacToe, use_lstm=True), {"x": "x", "o": "o"}, policies_to_train=["x"]))
    before = {side: weights(algo, side) for side in "xo"}
    table = rltutor.train(algo, iterations=4, progress=False)
    assert torch.equal(weights(algo, "o"), before["o"]) and not torch.equal(weights(algo, "x"), before["x"])
    assert np.allclose(table["x/return_mean"], -table["o/return_mean"]) and table["x/return_mean"].any()
    algo.evaluate()
    envs = [*algo.env_runner.env.envs, *algo.eval_env_runner.env.envs]
    assert sum(env.unwrapped.env.illegal_actions for env in envs) == 0

    agent, env = rltutor.load_agent(algo), rltutor.as_rllib(TicTacToe)()
    obs = env.step(agent.act(env.reset()[0]))[0]
    waiting = agent.state["x"]
    agent.act(obs)
    np.testing.assert_equal(agent.state["x"], waiting)


def test_a_policy_that_varies_by_episode_has_to_be_chosen(build, tmp_path):
    def league(agent, episode):
        return "main" if agent == "x" or int(episode.id_[:4], 16) % 2 else "old"

    algo = build(small(TicTacToe).multi_agent(policies=["main", "old"], policy_mapping_fn=league))
    folder = algo.save_to_path(tmp_path)
    with pytest.raises(InputError, match="varied by episode"):
        rltutor.evaluate(rltutor.load_agent(folder), TicTacToe)
    agent = rltutor.load_agent(folder, policy_mapping={"x": "main", "o": "old"})
    assert rltutor.evaluate(agent, TicTacToe).mean == 0


def two_probes(connectors):
    return team(small(Probes), {"red": "a", "blue": "b"}).env_runners(env_to_module_connector=connectors)


def test_a_stock_teams_filters_are_repeated_agent_by_agent(build):
    def connectors(env, spaces, device):
        return [FlattenObservations(multi_agent=True), MeanStdFilter(multi_agent=True)]

    config = team(small(rltutor.as_rllib(TicTacToe), PPOConfig()), {"x": "x", "o": "o"})
    algo = build(config.env_runners(env_to_module_connector=connectors))
    algo.train()
    agent, filters = rltutor.load_agent(algo), algo.env_runner._env_to_module.connectors[1]._filters
    for side in "xo":
        flatten, normalise = agent.policy_of(side).preprocessing
        assert flatten == {"kind": "flatten"} and np.allclose(
            normalise["mean"], filters[side].running_stats.mean
        )
    assert agent.act(rltutor.as_rllib(TicTacToe)().reset()[0])["x"] in range(9)


def test_evaluation_in_parallel_with_training(build):
    config = team(small(Probes), {"red": "big", "blue": "little"})
    config.evaluation(
        evaluation_interval=1,
        evaluation_num_env_runners=1,
        evaluation_parallel_to_training=True,
        evaluation_duration=5,
    )
    table = rltutor.train(build(config), iterations=8, progress=False)
    assert table["evaluation_return"].iloc[-1] > 6.5


def test_tune(ray_session, tmp_path):
    config = team(small(Probes), {"red": "big", "blue": "little"})
    run = tune.RunConfig(stop={"training_iteration": 8}, storage_path=str(tmp_path), verbose=0)
    (result,) = tune.Tuner(
        MaskedPPO, param_space=config.training(lr=tune.grid_search([0.02])), run_config=run
    ).fit()
    assert rltutor.evaluate(rltutor.load_agent(result.checkpoint.path), Probes).mean > 6.5


def test_an_env_without_masks_trains_with_a_warning(build):
    with pytest.warns(UserWarning, match="No policy is given an action mask"):
        algo = build(small("Pendulum-v1"))
    assert np.isfinite(algo.train()["learners"]["default_policy"]["total_loss"])


def wrong_size():
    env = MaskProbe()
    env.action_space = spaces.Discrete(100)
    return env


@pytest.mark.parametrize(
    "config, message",
    [
        (lambda: small(wrong_size), "The env MaskProbe has"),
        (lambda: RNNSACConfig().environment(wrong_size), "8 entries, but there are 100"),
        (lambda: RNNSACConfig().environment(Probes), "trains one agent"),
        (lambda: small(Probes), "say which policy acts"),
        (lambda: small(Probes).multi_agent(policies=["red", "blue"]), "policy_mapping_fn is missing"),
        (
            lambda: team(small(Probes), {"red": "a", "blue": "b"}).multi_agent(policies=["a"]),
            "the policy 'b'",
        ),
        (lambda: team(small(Probes), {"red": "a", "blue": "a"}), "their spaces differ"),
        (lambda: team(small(MaskProbe), {"red": "a"}), "has one agent"),
        (lambda: small(MaskProbe).env_runners(env_to_module_connector=lambda *_: MeanStdFilter()), "rescale"),
        (
            lambda: small(MaskProbe).env_runners(env_to_module_connector=lambda *_: FlattenObservations()),
            "bury",
        ),
        (lambda: two_probes(lambda env, spaces, device: [MeanStdFilter(multi_agent=True)]), "rescale"),
        (lambda: two_probes(lambda env: MeanStdFilter()), "rescale"),
        (lambda: two_probes(lambda *_: FlattenObservations()), "bury"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_before_training(build, config, message):
    with pytest.raises(InputError, match=message):
        build(config())


@pytest.mark.parametrize(
    "actions",
    [gym.spaces.Discrete(3, start=-1), gym.spaces.Tuple([gym.spaces.MultiDiscrete([2], start=[1])])],
)
def test_choices_that_do_not_start_at_zero_are_refused_without_a_mask_too(build, actions):
    def env():
        return gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda action: 0, actions)

    with pytest.raises(rltutor.InputError, match="start at 0"):
        build(MaskedPPOConfig().environment(env).env_runners(num_envs_per_env_runner=1))


@pytest.mark.parametrize("size", [1.0, float("nan")])
def test_gradients_move_the_weights_as_in_stock_ppo(build, size):
    algo = build(MaskedPPOConfig().environment(MaskProbe))
    learner = algo.learner_group._learner
    before = {key: param.detach().clone() for key, param in learner._params.items()}
    learner.apply_gradients({key: torch.full_like(param, size) for key, param in before.items()})
    step = algo.config.lr if size == 1 else 0  # Adam's first step is its rate, and RLlib makes a NaN 0.
    for key, param in learner._params.items():
        torch.testing.assert_close(param.detach(), before[key] - step)
