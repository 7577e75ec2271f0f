import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from torch import nn

import rltutor
from rltutor.algorithms import R2D2, R2D2Config
from rltutor.envs.inspection import Inspection
from rltutor.envs.mask_probe import MaskProbe
from rltutor.envs.tictactoe import TicTacToe
from rltutor.modules.r2d2 import R2D2Module

ONLY = "default_policy"


def small(env, model=None, **training):
    fast = {"lr": 1e-2, "tau": 0.2, "gamma": 0.8, "burn_in": 2, "n_step": 2, "steps_per_update": 2}
    fast |= {"num_steps_sampled_before_learning_starts": 100, "epsilons": [0.5, 0.1], "replay_capacity": 5000}
    network = {"lstm_cell_size": 16, "fcnet_hiddens": [32], "max_seq_len": 4, "memory_span": 5}
    config = R2D2Config().environment(env).training(**fast | training).debugging(seed=0)
    config.env_runners(num_envs_per_env_runner=8, rollout_fragment_length=7)
    config.reporting(min_sample_timesteps_per_iteration=56)
    return config.rl_module(model_config=network | (model or {}))


def shared(config):
    return config.multi_agent(policies=["all"], policy_mapping_fn=lambda agent, episode, **kw: "all")


def separate(config, agents):
    return config.multi_agent(policies=agents, policy_mapping_fn=lambda agent, episode, **kw: agent)


def learner_of(algo):
    return algo.learner_group._learner


def replayed(algo, starts, policy=ONLY, **options):
    windows = algo.replay[policy].buffer.windows(np.array(starts), **options).as_batch()
    return tree.map_structure(torch.as_tensor, windows | {"weights": np.ones(len(starts), np.float32)})


def first_steps(algo, policy=ONLY):
    buffer = algo.replay[policy].buffer
    return np.flatnonzero(buffer.columns["previous"][: len(buffer)] < 0)


def loss_of(algo, batch):
    learner = learner_of(algo)
    out = learner.module[ONLY].forward_train(batch)
    return learner.compute_loss_for_module(module_id=ONLY, config=algo.config, batch=batch, fwd_out=out)


def reaches(algo, mark, steps=4000):
    return rltutor.train(algo, until=mark, steps=steps).attrs["stopped_by"] == "until"


class Relay(MultiAgentEnv):
    """In turns. Only "first" sees the cue, and tells it by its move. "second" is paid for repeating the move.

    "first" is paid for the cue, off-turn, when the game ends.
    """

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["first", "second"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return {"first": self.cue}, {}

    def step(self, actions):
        if "first" in actions:
            self.told = int(actions["first"])
            return {"second": self.told}, {}, {"__all__": False}, {"__all__": False}, {}
        rewards = {"first": float(self.told == self.cue), "second": float(actions["second"] == self.told)}
        return {}, rewards, {"__all__": True}, {"__all__": False}, {}


class GRUCore(nn.Module):
    output_size = 12

    def __init__(self, inputs):
        super().__init__()
        self.gru = nn.GRU(inputs, self.output_size, batch_first=True)

    def initial_state(self, *batch):
        return {"memory": torch.zeros(*batch, self.output_size)}

    def forward(self, batch, state):
        features, memory = self.gru(batch["obs"], state["memory"][None].contiguous())
        return features, {"memory": memory[0]}


class GRUModule(R2D2Module):
    def make_core(self, features, actions):
        return GRUCore(features.shape[0])


@pytest.mark.parametrize("rescaled", [True, False])
@pytest.mark.parametrize(("name", "value"), [("Discount", 0.8**2), ("TimeLimit", 1 / (1 - 0.8))])
def test_it_learns_the_value_of_a_start(build, name, value, rescaled):
    model = {"use_lstm": name != "TimeLimit"}
    algo = build(small(f"rltutor/Probe{name}-v0", model, value_rescaling=rescaled))
    rltutor.train(algo, steps=500)
    module, batch = learner_of(algo).module[ONLY], replayed(algo, first_steps(algo), length=1)
    q = module.in_reward_units(module.forward_train(batch)["q"].detach()[:, 0])
    torch.testing.assert_close(q, torch.full_like(q, value), atol=0.08, rtol=0.08)


@pytest.mark.parametrize("module", [R2D2Module, GRUModule])
def test_it_remembers_with_its_own_core_or_a_readers(build, module):
    assert reaches(build(small("rltutor/ProbeMemory-v0").rl_module(rl_module_spec=RLModuleSpec(module))), 1)


def test_without_an_lstm_it_cannot_remember(build):
    algo = build(small("rltutor/ProbeMemory-v0", {"use_lstm": False}))
    rltutor.train(algo, steps=300)
    assert abs(rltutor.evaluate(rltutor.load_agent(algo), "rltutor/ProbeMemory-v0", episodes=300).mean) < 0.25


def test_it_learns_among_legal_actions_and_never_takes_another(build):
    algo = build(small(MaskProbe, {"use_lstm": False}, gamma=0.3))
    assert reaches(algo, 3.8)
    columns = algo.replay[ONLY].buffer.columns
    taken = columns["actions"][: algo.steps_sampled]
    assert columns["obs"][np.arange(len(taken)), 8 + taken].all()
    assert columns["rewards"].min() == 0  # An illegal action pays -1.


def test_an_illegal_actions_value_never_reaches_the_target(build):
    algo = build(small(MaskProbe))
    rltutor.train(algo, steps=200)
    learner, batch = learner_of(algo), replayed(algo, range(16), length=4, burn_in=2)
    out = learner.module[ONLY].forward_train(batch)

    def loss(where):
        tempted = out | {name: out[name] + 100 * where for name in ("q", "q_target")}
        return learner.compute_loss_for_module(
            module_id=ONLY, config=algo.config, batch=batch, fwd_out=tempted
        )

    illegal = ~out["mask"]
    assert loss(illegal) == loss(torch.zeros_like(illegal)) != loss(~illegal)


def test_padding_never_changes_the_loss_and_weights_scale_it(build):
    algo = build(small("rltutor/ProbeMemory-v0"))
    rltutor.train(algo, steps=200)
    batch = replayed(algo, range(16), length=4, burn_in=2)
    longer = replayed(algo, range(16), length=9, burn_in=2)
    longer["rewards"][~longer["valid"]] = 1e6
    torch.testing.assert_close(loss_of(algo, longer), loss_of(algo, batch))
    torch.testing.assert_close(
        loss_of(algo, batch | {"weights": batch["weights"] / 4}), loss_of(algo, batch) / 4
    )


@pytest.mark.parametrize(
    "env", [functools.partial(Inspection, steps=12), TicTacToe], ids=["at once", "in turn"]
)
@pytest.mark.parametrize("to_numpy", [True, False])
def test_replay_holds_what_each_agent_saw_and_remembered(build, env, to_numpy):
    config = small(env, {"lstm_use_prev_reward": True}, num_steps_sampled_before_learning_starts=10**6)
    algo = build(shared(config).env_runners(episodes_to_numpy=to_numpy))
    rltutor.train(algo, steps=400)  # Episodes are cut between samples.
    module, buffer = learner_of(algo).module["all"], algo.replay["all"].buffer
    firsts = first_steps(algo, "all")
    whole = module.forward_train(replayed(algo, firsts, "all", length=12))["q"]
    steps, real = buffer._walk(firsts, "next", 11)
    assert real.sum() == len(buffer)
    alone = module.forward_train(replayed(algo, steps[real], "all", length=1, burn_in=1))["q"]
    torch.testing.assert_close(alone[:, 0], whole[:, :12][real])
    assert not buffer.states["c"][firsts].any()
    assert buffer.states["c"][steps[:, 1:][real[:, 1:]]].any(-1).all()


def test_every_lost_game_costs_the_losers_last_move(build):
    algo = build(separate(small(TicTacToe, {"lstm_use_prev_reward": True}), ["x", "o"]))
    rltutor.train(algo, steps=600)
    x, o = (algo.replay[side].buffer.columns for side in "xo")
    assert (x["rewards"] == 1).sum() == (o["rewards"] == -1).sum() > 10
    assert (o["rewards"] == 1).sum() == (x["rewards"] == -1).sum() > 0
    assert x["terminated"].sum() == o["terminated"].sum()
    for side in (x, o):
        assert side["terminated"][side["rewards"] != 0].all()


def test_separate_policies_learn_in_turn(build):
    assert reaches(build(separate(small(Relay), ["first", "second"])), 2)


def test_a_frozen_policy_keeps_its_weights(build):
    algo = build(separate(small(Relay), ["first", "second"]).multi_agent(policies_to_train=["first"]))
    before = {name: tree.map_structure(np.copy, algo.get_module(name).get_state()) for name in Relay().agents}
    rltutor.train(algo, steps=200)
    changed = {
        name: any(not np.array_equal(old[k], v) for k, v in algo.get_module(name).get_state().items())
        for name, old in before.items()
    }
    assert changed == {"first": True, "second": False}


def test_a_multidiscrete_action_is_masked_part_by_part(build):
    class TwoDials(gym.Env):
        action_space = gym.spaces.MultiDiscrete([3, 4])
        observation_space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(7))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return {"action_mask": np.int8([1, 1, 0, 0, 1, 1, 0])}, {}

        def step(self, action):
            assert action[0] in (0, 1) and action[1] in (1, 2)
            return self.reset()[0], float(action[0] - action[1]), True, False, {}

    assert reaches(build(small(TwoDials)), 0)


def test_each_agent_keeps_one_rung_of_the_ladder_for_an_episode(build):
    algo = build(shared(small(functools.partial(Inspection, steps=5), epsilons=[0.5, 0.25, 0.125])))
    episodes = algo.env_runner.sample(num_episodes=8)
    drones = [drone for episode in episodes for drone in episode.agent_episodes.values()]
    rates = [set(drone.get_extra_model_outputs("state_out")["epsilon"].ravel().tolist()) for drone in drones]
    assert all(len(one) == 1 for one in rates)
    assert set.union(*rates) == {0.5, 0.25, 0.125}


def test_training_gives_windows_their_own_priorities(build):
    algo = build(small(MaskProbe, window_stride=2))
    rltutor.train(algo, steps=300)
    replay = algo.replay[ONLY]
    steps, real = replay.buffer._walk(first_steps(algo), "next", 3)
    weights = np.where(real, replay.tree.weights[steps], np.nan)
    assert np.nanmin(weights[:, ::2]) > 0 == np.nanmax(weights[:, 1::2])
    assert len(np.unique(weights[:, 0])) > 20


def test_the_same_seed_gives_the_same_team(build):
    def run(seed):
        algo = build(shared(small(functools.partial(Inspection, steps=6))).debugging(seed=seed))
        return rltutor.train(algo, steps=150)["all/td_error"].iloc[-1]

    assert run(0) == run(0) != run(1)


def test_a_checkpoint_brings_back_both_networks_and_the_replay(build, tmp_path):
    algo = build(shared(small(functools.partial(Inspection, steps=6))))
    rltutor.train(algo, steps=200)
    restored = R2D2.from_checkpoint(algo.save_to_path(tmp_path))
    try:
        both = [(learner_of(a).module.get_state(), a.get_replay_state()) for a in (algo, restored)]
        tree.map_structure(np.testing.assert_array_equal, *both)
        assert rltutor.train(restored, iterations=1)["all/td_error"].notna().all()
        assert restored.steps_sampled > algo.steps_sampled
        assert np.isfinite(restored.evaluate()["env_runners"]["episode_return_mean"])
    finally:
        restored.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.training(epsilons=0.1), "list of rates"),
        (lambda c: c.training(epsilons=[2]), "epsilons"),
        (lambda c: c.training(window_stride=5), "window_stride"),
        (lambda c: c.training(n_step=5), "does not fit in a window"),
        (lambda c: c.training(start_states="old"), "start_states"),
        (lambda c: c.training(train_batch_size_per_learner=64), "windows_per_batch"),
        (lambda c: c.environment("Pendulum-v1"), "RNNSACConfig"),
        (lambda c: c.environment(Inspection), "which policy acts"),
        (lambda c: c.env_runners(env_to_module_connector=lambda *a: MeanStdFilter()), "MeanStdFilter"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(build, change, message):
    with pytest.raises(rltutor.InputError, match=message):
        build(change(small(MaskProbe)))


def test_an_unmasked_env_may_have_a_filter(build):
    config = small("rltutor/ProbeAction-v0").env_runners(env_to_module_connector=lambda *a: MeanStdFilter())
    assert reaches(build(config), 1)
