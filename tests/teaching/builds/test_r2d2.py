"""Build 14's checks, and the facts about its env that the mark rests on."""

import itertools
import random
import re
from copy import deepcopy

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import make_multi_agent

from rltutor.teaching.builds.r2d2 import build as r2d2
from rltutor.teaching.exercise import NOT_STARTED

example = r2d2.example


def td_target(rewards, next_values, terminated, gamma):
    return rewards + gamma * (1 - terminated.float()) * next_values


def n_step_target(rewards, next_values, terminated, valid, gamma, n):
    targets = torch.zeros_like(rewards)
    for row, first in valid.nonzero().tolist():
        t = first
        while t - first < n and t < valid.shape[1] and valid[row, t]:
            targets[row, first] += gamma ** (t - first) * rewards[row, t]
            t += 1
        if not terminated[row, t - 1]:
            targets[row, first] += gamma ** (t - first) * next_values[row, t - 1]
    return targets


def epsilon_greedy(q, mask, epsilon):
    drawn = torch.distributions.Categorical(logits=torch.where(mask, 0.0, -1e9)).sample()
    return torch.where(torch.rand(drawn.shape) < epsilon, drawn, torch.where(mask, q, -1e9).argmax(-1))


def double_q_value(q_online, q_target, mask):
    best = torch.nn.functional.one_hot(torch.where(mask, q_online, -1e9).argmax(-1), mask.shape[-1])
    return (q_target * best * mask).sum(-1)


class R2D2Module(TorchRLModule):
    def setup(self):
        sizes = int(np.prod(self.observation_space["observation"].shape)), self.action_space.n, 16
        self.online, self.target = example.QNetwork(*sizes), example.QNetwork(*sizes)
        self.target.load_state_dict(self.online.state_dict())

    def get_initial_state(self):
        return {key: np.zeros(16, np.float32) for key in "hc"}

    def _forward(self, batch, epsilon=0.0, **kwargs):
        q, state = self.online(batch["obs"]["observation"], batch["state_in"])
        actions = epsilon_greedy(q, batch["obs"]["action_mask"] > 0, epsilon)
        return {"actions": actions, "state_out": state, "q": q}

    def _forward_exploration(self, batch, **kwargs):
        return self._forward(batch, example.EPSILON)

    def _forward_train(self, batch, **kwargs):
        with torch.no_grad():
            q_target, _ = self.target(batch["obs"]["observation"], batch["state_in"])
        return self._forward(batch) | {"q_target": q_target}


def cut_windows(piece, initial_state, length, burn_in):
    def rows(array, start, count):
        part = np.asarray(array)[start : start + count]
        return np.concatenate([part, np.zeros((count - len(part), *part.shape[1:]), part.dtype)])

    windows, start, covered = [], 0, 0
    while covered < len(piece):
        at_reset = piece.t_started == start == 0
        windows.append(
            {
                "obs": {key: rows(part, start, length + 1) for key, part in piece.get_observations().items()},
                "actions": rows(piece.get_actions(), start, length),
                "rewards": rows(np.float64(piece.get_rewards()), start, length),
                "terminated": rows([False] * (len(piece) - 1) + [piece.is_terminated], start, length),
                "valid": rows(np.arange(len(piece)) >= covered, start, length),
                "state_in": initial_state
                if at_reset
                else piece.get_extra_model_outputs("state_out", start - 1, neg_index_as_lookback=True),
            }
        )
        covered = start + length
        start = covered - burn_in
    return windows[::-1]


class R2D2Learner(example.TorchLearner):
    def configure_optimizers_for_module(self, module_id, config):
        params = [weights for weights in self.module[module_id].parameters() if weights.requires_grad]
        self.register_optimizer(
            module_id=module_id,
            optimizer=torch.optim.Adam(params),
            params=params,
            lr_or_lr_schedule=config.lr,
        )

    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        q, valid, mask = fwd_out["q"], batch["valid"], batch["obs"]["action_mask"] == 1
        with torch.no_grad():
            values = double_q_value(q[:, 1:], fwd_out["q_target"][:, 1:], mask[:, 1:])
            targets = n_step_target(batch["rewards"], values, batch["terminated"], valid, config.gamma, 3)
        errors = q[:, :-1].take_along_dim(batch["actions"][..., None], -1).squeeze(-1) - targets
        return 0.5 * (errors**2 * valid).sum() / valid.sum()

    def after_gradient_based_update(self, *, timesteps):
        for module in self.module.values():
            new, old = module.online.state_dict(), module.target.state_dict()
            module.target.load_state_dict(
                {key: old[key] + example.TAU * (new[key] - old[key]) for key in old}
            )


class R2D2(example.Algorithm):
    def setup(self, config):
        self.windows = {}
        super().setup(config)

    def training_step(self):
        episodes = self.env_runner.sample()
        self.metrics.aggregate([self.env_runner.get_metrics()], key="env_runners")
        for piece in itertools.chain.from_iterable(episode.agent_episodes.values() for episode in episodes):
            state = self.get_module(piece.module_id).get_initial_state()
            stored = self.windows.get(piece.module_id, []) + cut_windows(piece, state, 16, 4)
            self.windows[piece.module_id] = stored[-example.CAPACITY :]
        for key, windows in self.windows.items():
            for _ in range(sum(episode.env_steps() for episode in episodes) // example.STEPS_PER_UPDATE):
                batch = example.SampleBatch(example.stack(random.choices(windows, k=example.BATCH_SIZE)))
                self.learner_group.update(batch=example.MultiAgentBatch({key: batch}, len(batch)))
        self.env_runner_group.sync_weights(from_worker_or_learner_group=self.learner_group)


def rollout(modules, env, seeds):
    returns = np.zeros(len(seeds))
    for i, seed in enumerate(seeds):
        obs, states = env.reset(seed=seed)[0], {}
        while True:
            actions = {}
            for agent, seen in obs.items():
                module = modules[agent]
                state = states.get(agent) or example.stack([module.get_initial_state()])
                batch = {"obs": seen[None, None], "state_in": state}
                out = module.forward_inference(example.convert_to_torch_tensor(batch))
                states[agent] = out["state_out"]
                if "actions" not in out:
                    chances = module.get_inference_action_dist_cls().from_logits(out["action_dist_inputs"])
                    out["actions"] = chances.to_deterministic().sample()
                actions[agent] = out["actions"].numpy()[0, 0]
            obs, rewards, terminated, truncated, _ = env.step(actions)
            returns[i] += sum(rewards.values())
            if terminated["__all__"] or truncated["__all__"]:
                break
            obs = {a: seen for a, seen in obs.items() if not (terminated.get(a) or truncated.get(a))}
    return returns


BOOTSTRAP = "torch.where(terminated, 0.0, next_values)"
MASKED = "scores.masked_fill(~mask, -torch.inf)"
NEXT_VALUES = 'double_q_value(q, fwd_out["q_target"], mask)[:, 1:]'
TRAINED = "(steps < size) & (steps >= (start + burn_in if start else 0))"
STATES = "states = {agent: stack([module.get_initial_state()]) for agent, module in modules.items()}"
# step: {part of the message: the replacements that make the mistake}
MISTAKES = {
    "td_target": {
        "past a terminal": {BOOTSTRAP: "next_values"},
        "still pays": {"return rewards": "return rewards * ~terminated"},
        "not discounted": {"gamma * ": ""},
        "only where": {"0.0, next_values": "next_values, 0.0"},
    },
    "n_step_target": {
        "in place": {".clone()": ""},
        "take in padding": {"valid[:, 1:]": "valid[:, 1:] | True"},
        "past a terminal": {"terminated, gamma)": "terminated & False, gamma)"},
        "too many": {"n - 1": "n"},
        "too few": {"n - 1": "n - 2"},
        "only if that step is valid": {"valid[:, 1:]": "valid[:, :-1]"},
        "the bootstrap is wrong": {
            "td_target(rewards, next_values,": "td_target(rewards, next_values / gamma,"
        },
        "and next values [": {"targets[:, 1:]": "targets[:, 1:] / gamma"},
        "the last ones too": {"return targets": "return targets[:, :-n]"},
    },
    "epsilon_greedy": {
        "chosen greedily": {MASKED: "scores"},
        "in exploration": {MASKED: "scores", "(q), q)": "(q), q.masked_fill(~mask, -torch.inf))"},
        "Multiplying": {MASKED: "(scores * mask)"},
        "All rows explore": {"torch.rand_like(q[..., :1])": "torch.rand(())"},
        "15% of choices": {"< epsilon": "< epsilon**2"},
        "as likely": {"torch.rand_like(q), q": "torch.arange(5.0), q"},
        "no legal action": {"    return": "    mask.flatten(0, -2).float().multinomial(1)\n    return"},
        "in place": {"    return": "    q.masked_fill_(~mask, -9)\n    return"},
    },
    "double_q_value": {
        "can pick an illegal": {"epsilon_greedy(q_online, mask, 0.0)": "q_online.argmax(-1)"},
        "Multiplying": {"epsilon_greedy(q_online, mask, 0.0)": "(q_online * mask).argmax(-1)"},
        "single Q-learning": {"greedy(q_online": "greedy(q_target"},
        "online network both": {"q_target.gather": "q_online.gather"},
        "swapped": {"q_target.gather": "q_online.gather", "greedy(q_online": "greedy(q_target"},
        "worth 0": {"mask.any(-1)": "mask.any(-1) | True"},
    },
    "R2D2Module": {
        "share their weights": {"deepcopy(self.online).requires_grad_(False)": "self.online"},
        "start with the online": {"deepcopy(self.online)": "QNetwork(8, 5)"},
        "reach the target network": {".requires_grad_(False)": ""},
        "two spaces": {"self.action_space.n": "7"},
        "no batch axis": {"self.online.initial_state()": "stack([self.online.initial_state()])"},
        "illegal action was chosen in greedy": {".bool()": ".bool() | (epsilon == 0)"},
        "illegal action was chosen in exploration": {".bool()": ".bool() | (epsilon > 0)"},
        "never remembers": {'"state_out": state': '"state_out": batch["state_in"]'},
        "target network is acting": {"state = self.online(": "state = self.target("},
        "always take the best": {"float = 0.0": "float = 0.1"},
        "at the rate": {"batch, EPSILON": "batch"},
        "wrong network": {"self.target(*inputs)": "self.online(*inputs)"},
        "stored state": {'batch["state_in"]\n': '{k: 0 * v for k, v in batch["state_in"].items()}\n'},
        "is masked": {"online(*inputs)[0]": 'online(*inputs)[0] + batch["obs"]["action_mask"].log()'},
        "no gradient": {"online(*inputs)[0]": "online(*inputs)[0].detach()"},
    },
    "cut_windows": {
        "length + 1": {"start + length + 1": "start + length"},
        "floats for": {".astype(np.float32)": ""},
        "chosen on observation t": {"get_rewards().take(steps,": "get_rewards().take(steps + 1,"},
        "Padding is marked": {"(steps < size) & ": ""},
        "only warm": {TRAINED: "steps < size"},
        "has no burn-in": {"start + burn_in if start else 0": "start + burn_in"},
        "until the piece is covered": {"length - burn_in):": "length):"},
        "two windows": {"length - burn_in):": "length - burn_in - 1):"},
        "no valid step": {"max(size - burn_in, 1)": "size"},
        "no termination": {"piece.is_terminated": "piece.is_done"},
        "the one before it": {"start - 1": "start"},
        "mind `t_started`": {"piece.t_started + start": "start"},
        "end of the piece": {", neg_index_as_lookback=True": ""},
    },
    "R2D2Learner": {
        "all of the online": {"].online.parameters()": "].online.head.parameters()"},
        "learning rate": {"lr=config.lr, ": ""},
        "Only the valid steps count": {"taken[valid], targets[valid]": "taken, targets"},
        "divide by the number": {"taken[valid], targets[valid]": "taken * valid, targets * valid"},
        "from itself": {"mask)[:, 1:]": "mask)[:, :-1]"},
        "illegal action": {".bool()": ".bool() | True"},
        "mask of step t": {NEXT_VALUES: 'double_q_value(q[:, 1:], fwd_out["q_target"][:, 1:], mask[:, :-1])'},
        "single Q-learning": {"double_q_value(q,": 'double_q_value(fwd_out["q_target"],'},
        "should come from `q_target`": {'fwd_out["q_target"]': "q"},
        "not from `GAMMA`": {"config.gamma": "GAMMA"},
        "only one target network": {"self.module.values()": '[self.module["team"]]'},
        "one-step targets": {"N_STEP": "1"},
        "towards the target network": {".detach()": ""},
        "never moves": {"lerp_": "lerp"},
        "jumps": {"online, TAU": "online, 1.0"},
        "share that it keeps": {"online, TAU": "online, 1 - TAU"},
        "online network moved": {"target.lerp_(online": "online.lerp_(target"},
    },
    "R2D2": {
        "only one is trained": {"agent_episodes.values()": "agent_episodes.get(0), "},
        "Count env steps": {"sum(map(len, episodes))": "sum(e.agent_steps() for e in episodes)"},
        "`BATCH_SIZE` windows": {"k=BATCH_SIZE": "k=3"},
        "another's windows": {"choices(windows": 'choices(self.replay["0"]'},
        "Only the newest": {"        for episode in": "        self.replay.clear()\n        for episode in"},
        "same batch": {"self.rng.choices": "random.Random(0).choices"},
        "Seed the draws": {"Random(config.seed)": "Random()"},
        "never dropped": {"maxlen=CAPACITY": ""},
        "old weights": {"self.env_runner_group.sync_weights": "dict"},
        "has not counted": {'self.metrics.aggregate(metrics, key="env_runners")': "pass"},
    },
    "rollout": {
        "shared between agents": {
            "states[agent]": "states[id(modules[agent])]",
            "{agent: stack": "{id(module): stack",
        },
        "kept across episodes": {
            "    returns = []": f"    returns = []; {STATES}",
            f"        {STATES}\n": "",
        },
        "lost its state": {'states[agent] = out["state_out"]': "pass"},
        "another's module": {"modules[agent].forward": 'modules["a"].forward'},
        "stock module": {'"actions" in out': "True"},
        "the largest of": {".argmax(-1)": ".softmax(-1)[0].multinomial(1)"},
        "greedily": {"forward_inference": "forward_exploration"},
        "time axis": {"stack([stack([obs[agent]])])": "stack([obs[agent]])"},
        "takes tensors": {"convert_to_torch_tensor(inputs)": "inputs"},
        "plain integer": {".item()": ""},
        "neither terminated nor": {"obs.keys() - done": "obs"},
        "after the end": {"if over}": 'if over and not truncated["__all__"]}'},
        "only when": {'"__all__" not in done': "not done"},
        "reset(seed=seed)": {"seed=seed": ""},
    },
}


def case(step, *rest):
    """The check of the training step builds an Algorithm, which needs Ray."""
    return pytest.param(step, *rest, marks=[pytest.mark.slow] * (step == "R2D2"))


@pytest.fixture
def verdict(step, request):
    if step == "R2D2":
        request.getfixturevalue("ray_session")
    return lambda answer: r2d2.verdict(step, answer)


@pytest.mark.parametrize("step", [case(step.name) for step in r2d2.steps])
def test_right_answers_pass_and_the_stub_does_not(step, verdict):
    solution = getattr(example, step)
    assert verdict(solution) is None
    assert verdict(globals()[step]) is None
    body = " " * (8 if isinstance(solution, type) else 4) + "raise NotImplementedError\n"
    stub = r2d2.altered(step, {head: head + body for head in re.findall("-> .*:\n", r2d2.solution(step))})
    assert verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(("step", "message"), [case(s, message) for s in MISTAKES for message in MISTAKES[s]])
def test_each_mistake_gets_its_own_message(step, message, verdict):
    assert message in (verdict(r2d2.altered(step, MISTAKES[step][message])) or "It passed.")


def legal_at_random(obs, rng):
    return {agent: rng.choice(np.flatnonzero(seen["action_mask"])) for agent, seen in obs.items()}


@pytest.mark.parametrize("seed", range(20))
def test_without_memory_the_expected_return_is_exactly_zero(seed):
    """Give a twin env the opposite orders, which are as likely. All that differs later is the pay's sign.

    A team with no memory has no choice on the first step, so it plays both alike, and the returns cancel.
    """
    env, rng = example.Patrol(), np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    assert all(seen["action_mask"].tolist() == [0] * 6 + [1] for seen in obs.values())
    twin = deepcopy(env)
    twin.orders, paid = [~order for order in env.orders], 0
    for _ in range(env.STEPS):
        actions = legal_at_random(obs, rng)
        (obs, rewards, _, truncated, _), (twins_obs, twins_rewards, *_) = (
            env.step(actions),
            twin.step(actions),
        )
        np.testing.assert_equal(obs, twins_obs)
        assert rewards == {agent: -reward for agent, reward in twins_rewards.items()}
        assert all(env.observation_spaces[agent].contains(seen) for agent, seen in obs.items())
        paid += np.count_nonzero(list(rewards.values()))
    assert truncated["__all__"] and paid


def test_orders_are_drawn_evenly_and_apart_from_the_start():
    env, counts = example.Patrol(), {}
    for seed in range(4000):
        env.reset(seed=seed)
        order = tuple(np.roll(env.orders[0], -env.positions[0]))
        counts[order] = counts.get(order, 0) + 1
    assert len(counts) == 20 and all(sum(order) == 3 and 150 < n < 250 for order, n in counts.items())


def test_one_controller_that_knows_both_orders_earns_about_33():
    """By dynamic programming over the drones' two sites."""
    env, best = example.Patrol(), []
    a, b = np.indices((env.SITES, env.SITES))
    for seed in range(500):
        env.reset(seed=seed)
        pay, value, options = np.where(env.orders, 1.0, -1.0), np.zeros(a.shape), []
        for move_a, move_b in itertools.product((-1, 0, 1), repeat=2):
            to_a, to_b = (a + move_a) % env.SITES, (b + move_b) % env.SITES
            paid = abs(move_a) * pay[0, to_a] + abs(move_b) * pay[1, to_b]
            options.append((np.where((to_a != b) & (to_b != a) & (to_a != to_b), paid, -1e9), to_a, to_b))
        for _ in range(env.STEPS - 1):
            value = np.max([paid + value[to_a, to_b] for paid, to_a, to_b in options], 0)
        best.append(value[tuple(env.positions)])
    assert np.mean(best) == pytest.approx(33, abs=0.5)


def test_an_illegal_action_raises():
    env, rng = example.Patrol(), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        for agent, seen in obs.items():
            for action in np.flatnonzero(seen["action_mask"] == 0):
                with pytest.raises(ValueError, match="illegal action"):
                    deepcopy(env).step({agent: action, 1 - agent: env.SITES})
        obs, *_ = env.step(legal_at_random(obs, rng))


def test_agents_that_take_turns_keep_their_states_across_cuts(build):
    class Turns(example.Patrol):
        def reset(self, **kwargs):
            return {0: super().reset(**kwargs)[0][0]}, {}

        def step(self, actions):
            obs, rewards, terminated, truncated, infos = super().step(
                {0: self.SITES, 1: self.SITES} | actions
            )
            return (
                obs if truncated["__all__"] else {self.t % 2: obs[self.t % 2]},
                rewards,
                terminated,
                truncated,
                infos,
            )

    algo = build(
        example.make_config(Turns, 0).env_runners(num_envs_per_env_runner=1, rollout_fragment_length=7)
    )
    initial, last, carried = algo.get_module("team").get_initial_state(), {}, 0
    for _ in range(3):
        for agent, piece in algo.env_runner.sample()[0].agent_episodes.items():
            (window,) = example.cut_windows(piece, initial, 8, 0)
            np.testing.assert_equal(window["state_in"]["h"], np.asarray(last.get(agent, initial)["h"]))
            carried += agent in last
            last[agent] = piece.get_extra_model_outputs("state_out", -1)
    assert carried == 4


def test_the_rollout_plays_a_stock_checkpoint_as_rllibs_own_runner_does(build, tmp_path):
    played = []

    class Carts(make_multi_agent("CartPole-v1")):
        def reset(self, *, seed=None, options=None):
            played.clear()
            obs, infos = super().reset(seed=0)
            return obs | {1: self.envs[1].reset(seed=1)[0]}, infos

        def step(self, actions):
            played.append({agent: int(action) for agent, action in actions.items()})
            return super().step(actions)

    algo = build(
        PPOConfig()
        .environment(Carts, env_config={"num_agents": 2})
        .multi_agent(policies={"team"}, policy_mapping_fn=example.policy_of)
        .env_runners(num_env_runners=0)
        .rl_module(model_config={"use_lstm": True, "lstm_cell_size": 16, "fcnet_hiddens": [16]})
        .debugging(seed=0)
    )
    network, generator = algo.learner_group._learner.module["team"], torch.Generator().manual_seed(0)
    for weights in network.parameters():  # Large weights, so that the actions depend on the state.
        weights.data = torch.randn(weights.shape, generator=generator)
    algo.env_runner_group.sync_weights(from_worker_or_learner_group=algo.learner_group)
    (episode,) = algo.env_runner.sample(num_episodes=1, explore=False)
    algo.save_to_path(tmp_path)

    policies = MultiRLModule.from_checkpoint(tmp_path / "learner_group/learner/rl_module")
    assert example.team_return(policies, Carts({"num_agents": 2}), range(1)) == episode.get_return()
    for agent, piece in episode.agent_episodes.items():
        assert [step[agent] for step in played if agent in step] == list(piece.get_actions())
        assert set(piece.get_actions()) == {0, 1}
