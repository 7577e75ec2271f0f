import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms import Algorithm
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import SampleBatch
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence

from rltutor.teaching.builds.maml import build as kit
from rltutor.teaching.exercise import NOT_STARTED

example = kit.example


class OtherPolicy(TorchRLModule):
    def setup(self):
        last = torch.nn.Linear(20, self.action_space.n, bias=False)
        torch.nn.init.zeros_(last.weight)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(self.observation_space.shape[0], 20), torch.nn.ELU(), last
        )

    def logits(self, weights, obs):
        if obs.ndim == 3:
            return torch.vmap(self.logits)(weights, obs)
        return torch.func.functional_call(self, weights, obs)

    def forward(self, obs):
        return self.net(obs)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.net(batch["obs"])}


@torch.inference_mode()
def other_play(module, weights, envs):
    def episode(own, env):
        rows, over, (obs, _) = [], False, env.reset()
        while not over:
            seen = torch.tensor(obs)
            policy = Categorical(logits=module.logits(own, seen[None])[0], validate_args=False)
            action = policy.sample()
            obs, reward, *flags, _ = env.step(action.item())
            rows.append((seen, action, policy.log_prob(action), torch.tensor(reward), torch.tensor(True)))
            over = any(flags)
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    names = ("obs", "actions", "logp", "rewards", "valid")
    tasks = [[episode(own, env) for env in row] for own, row in zip(weights, envs, strict=True)]
    return [
        {name: pad_sequence([e[i] for e in task], batch_first=True) for i, name in enumerate(names)}
        for task in tasks
    ]


def other_to_steps(episodes, gamma):
    valid, ticks = episodes["valid"].T, torch.arange(episodes["valid"].shape[1])
    returns = (gamma ** (ticks - ticks[:, None])).triu() @ (episodes["rewards"].T * valid)
    steps = {name: column.transpose(0, 1)[valid] for name, column in episodes.items()}
    gap = returns[valid] - example.linear_baseline(
        steps["obs"], valid.nonzero()[:, 0].float(), returns[valid]
    )
    return steps | {"advantages": (gap - gap.mean()) / (gap.std() + 1e-8)}


def other_ratios(module, weights, steps):
    probs = module.logits(weights, steps["obs"]).softmax(1)
    return probs[torch.arange(len(probs)), steps["actions"]] / steps["logp"].exp()


def other_inner_step(module, weights, steps, lr):
    def loss(weights):
        return -(other_ratios(module, weights, steps) @ steps["advantages"]) / len(steps["obs"])

    return {name: weights[name] - lr * g for name, g in reversed(torch.func.grad(loss)(weights).items())}


class OtherLearner(TorchLearner):
    def rows(self, batch, task, adapted):
        keep = (batch["task"] == task) & (batch["adapted"] == adapted)
        return {name: column[keep] for name, column in batch.items()}

    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        module, loss = self.module[module_id], 0
        for task in range(config.tasks_per_iteration):
            before, after = self.rows(batch, task, False), self.rows(batch, task, True)
            adapted = other_inner_step(module, dict(module.named_parameters()), before, config.inner_lr)
            ratio, gain = other_ratios(module, adapted, after), after["advantages"]
            low, high = ratio.clamp(min=1 - config.clip_param), ratio.clamp(max=1 + config.clip_param)
            loss = loss - (torch.where(gain > 0, high, low) * gain).mean() / config.tasks_per_iteration
        return loss


def other_play_on_runners(group, tasks, weights, episodes):
    ids = group.healthy_worker_ids()[: len(tasks)]
    n, played = max(len(ids), 1), [None] * len(tasks)
    jobs = [lambda runner, i=i: runner.play_tasks(tasks[i::n], weights[i::n], episodes) for i in range(n)]
    if not ids:
        return jobs[0](group.local_env_runner)
    for i, part in enumerate(group.foreach_env_runner(jobs, remote_worker_ids=ids, local_env_runner=False)):
        played[i::n] = part
    return played


class OtherMAML(example.MAML):
    def training_step(self):
        tasks = self.env_runner.draw_tasks(self.config.tasks_per_iteration, 7 + 3 * self.iteration)
        _, *rounds = self.adapt(tasks)
        parts = []
        for task, adapted in np.ndindex(len(tasks), 2):
            steps = other_to_steps(rounds[adapted][task], self.config.gamma)
            ones = torch.ones_like(steps["actions"])
            parts.append(steps | {"task": task * ones, "adapted": (adapted * ones).bool()})
        batch = SampleBatch({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        for _ in range(self.config.num_epochs):
            self.learner_group.update(batch=batch.as_multi_agent())
        self.get_module().set_state(self.learner_group.get_weights()["default_policy"])
        for name, played in zip(("return_before", "episode_return_mean"), rounds, strict=True):
            self.metrics.log_value(("env_runners", name), example.mean_return(played), window=1)
        self.metrics.log_value(("env_runners", example.STEPS), len(batch), reduce="lifetime_sum")


def stub(*args, **kwargs):
    raise NotImplementedError


class StubPolicy(TorchRLModule):
    setup = logits = _forward = stub


class StubLearner(TorchLearner):
    compute_loss_for_module = stub


class StubMAML(Algorithm):
    adapt = training_step = stub

    @classmethod
    def get_default_config(cls):
        return example.MAMLConfig(cls)


ANSWERS = {
    "Policy": (OtherPolicy, StubPolicy),
    "play": (other_play, stub),
    "to_steps": (other_to_steps, stub),
    "ratios": (other_ratios, stub),
    "inner_step": (other_inner_step, stub),
    "MAMLLearner": (OtherLearner, StubLearner),
    "play_on_runners": (other_play_on_runners, stub),
    "MAML": (OtherMAML, StubMAML),
}
RATIO = "ratios(module, weights, steps)"
MISTAKES = [
    ("Policy", "nn.ModuleList(", "list(", "no parameters"),
    ("Policy", "*self.observation_space.shape", "4", "input size"),
    ("Policy", "int(self.action_space.n)", "6", "logits of shape"),
    ("Policy", "0.01", "1", "already prefers"),
    ("Policy", " / layer.in_features**0.5", "", "saturates"),
    ("Policy", "std=gain", "std=0 * gain", "not zeros"),
    ("Policy", 'weights[f"layers.{i}.bias"]', "self.layers[i].bias", "module's own weights"),
    ("Policy", "return obs", "return obs.detach()", "No gradient"),
    ("Policy", "return obs", "return obs.softmax(-1)", "before any softmax"),
    ("Policy", "obs.tanh()", "obs", "linear"),
    ("Policy", "bias.unsqueeze(-2)", "bias", "mixed up"),
    ("Policy", "Columns.ACTION_DIST_INPUTS", "'logits'", "action_dist_inputs"),
    ("play", "env.reset()", "env.reset(seed=0)", "without a seed"),
    ("play", "terminated or truncated", "terminated", "said `truncated`"),
    ("play", "while live.any()", "while live.all()", "unfinished"),
    ("play", "rewards, valid))", "rewards, live.copy()))", "the last included"),
    ("play", "obs.copy()", "obs", "later wrote over"),
    ("play", "each[name] for", "weights[0][name] for", "that task's weights"),
    ("play", " + np.random.gumbel(size=logits.shape)", "", "greedy"),
    ("play", "np.random.gumbel(", "np.random.normal(scale=0.7, ", "as often as"),
    ("to_steps", 'np.where(valid, episodes["rewards"], 0)', 'episodes["rewards"].numpy()', "on the padding"),
    ("to_steps", "episodes[name][valid]", "episodes[name][valid] * 2", "row for row"),
    ("to_steps", "- advantages.mean()", "- returns.mean()", "amount of padding"),
    ("to_steps", " / (advantages.std(correction=0) + 1e-6)", "", "standard deviation 1"),
    ("to_steps", "gamma * ", "", "not discounted"),
    ("to_steps", "gamma * ", "0 * ", "later rewards"),
    ("to_steps", ' - linear_baseline(steps["obs"], time, targets)', "", "less the baseline"),
    ("to_steps", "valid.nonzero()[:, 1]", "torch.arange(valid.sum())", "start again at 0"),
    (
        "to_steps",
        'np.where(valid, episodes["rewards"], 0)',
        'episodes["rewards"].mul_(valid).numpy()',
        "a copy",
    ),
    ("to_steps", " + 1e-6", "", "NaN"),
    ("ratios", ".exp()", "", "logarithm of the ratio"),
    ("ratios", ' - steps["logp"]).exp()', ")", "log-probability, not the ratio"),
    ("ratios", ' - steps["logp"]', "", "Divide by"),
    ("ratios", ".exp()", ".neg().exp()", "upside down"),
    ("ratios", ".exp()", ".exp().detach()", "detached"),
    ("inner_step", ", create_graph=True", "", "first-order"),
    ("inner_step", "lr * g", "lr * g.detach()", "first-order"),
    ("inner_step", RATIO, f"{RATIO}.log()", "log-probability in place of the ratio"),
    ("inner_step", "w + lr * g", "(w + lr * g).detach()", "cut off"),
    ("inner_step", "w + lr * g", "w.data.add_(lr * g)", "writes over"),
    ("inner_step", "w + lr", "w - lr", "downhill"),
    ("inner_step", ".mean()", ".sum()", "not the sum"),
    ("inner_step", "lr * g", "g", "does not use `lr`"),
    ("MAMLLearner", "-torch.stack", "torch.stack", "minimises"),
    ("MAMLLearner", "(objectives).mean()", "(objectives).sum()", "not the sum"),
    ("MAMLLearner", "inner_step(module, start, before, config.inner_lr)", "start", "Adapt them first"),
    ("MAMLLearner", "clipped * ", "ratio * ", "not clipped"),
    ("MAMLLearner", "min(ratio * ", "min(clipped * ", "lesser of two terms"),
    ("MAMLLearner", "before, after = ", "after, before = ", "swapped"),
    ("MAMLLearner", "== task)", ">= 0)", "share one inner step"),
    ("MAMLLearner", "torch.stack(objectives)", "torch.tensor([x.item() for x in objectives])", "no gradient"),
    (
        "MAMLLearner",
        "inner_step(module, start, before, config.inner_lr)",
        "{k: start[k] + (w - start[k]).detach() for k, w in inner_step(module, start, before, 0.4).items()}",
        "second-order",
    ),
    ("play_on_runners", "[: len(tasks)]", "", "sent no tasks"),
    ("play_on_runners", "range(len(tasks))", "range(len(tasks) // len(ids) * len(ids))", "exactly once"),
    ("play_on_runners", "[weights[i] for", "[weights[0] for", "belong to other tasks"),
    ("play_on_runners", "in parts", "in reversed(parts)", "tasks' order"),
    ("play_on_runners", "if not ids", "if True", "as evenly"),
    ("play_on_runners", ", local_env_runner=False", "", "local_env_runner=False"),
    ("MAML", "config.outer_episodes", "config.inner_episodes", "play its tasks twice"),
    (
        "MAML",
        "tasks, weights, config.outer",
        "tasks, [start] * len(tasks), config.outer",
        "second round needs",
    ),
    ("MAML", "dict(module.named_parameters())", "module.state_dict()", "needs gradients"),
    ("MAML", "return weights, before,", "return before, weights,", "weights first"),
    ("MAML", " + self.iteration", "", "same tasks"),
    ("MAML", ", num_epochs=config.num_epochs", "", "num_epochs"),
    ("MAML", "(False, before), (True, after)", "(True, before), (False, after)", "each real step once"),
    ("MAML", "self.env_runner_group.sync_weights", "dict", "old weights"),
    ("MAML", "mean_return(after)", "mean_return(before)", "second round's mean"),
    ("MAML", "len(batch)", "len(parts)", "real steps of both rounds"),
]


def case(name, *rest):
    return pytest.param(name, *rest, marks=[pytest.mark.slow] * (name == "MAML"))


@pytest.fixture
def verdict(request, name):
    if name == "MAML":  # Its check builds an Algorithm.
        request.getfixturevalue("ray_session")
    return lambda answer: kit.verdict(name, answer)


@pytest.mark.parametrize("name", [case(step.name) for step in kit.steps])
def test_right_answers_pass_and_the_stub_does_not(verdict, name):
    other, unwritten = ANSWERS[name]
    assert verdict(getattr(example, name)) is None
    assert verdict(other) is None
    assert verdict(unwritten) == NOT_STARTED


@pytest.mark.parametrize("name, old, new, words", [case(*mistake) for mistake in MISTAKES])
def test_a_mistake_is_named(verdict, name, old, new, words):
    assert words in str(verdict(kit.altered(name, {old: new})))


def test_the_outer_gradient_matches_a_finite_difference():
    torch.manual_seed(0)
    cart = example.GearedCart()
    module = example.Policy(observation_space=cart.observation_space, action_space=cart.action_space)
    names, values = zip(*module.double().named_parameters(), strict=True)
    before, after = (
        {"obs": torch.randn(9, 4).double(), "actions": torch.randint(6, (9,)), "logp": -torch.rand(9)}
        | {"advantages": torch.randn(9)}
        for _ in range(2)
    )

    def outer(*values):
        adapted = example.inner_step(module, dict(zip(names, values, strict=True)), before, 2.0)
        return example.ratios(module, adapted, after).mean()

    assert torch.autograd.gradcheck(outer, values, fast_mode=True)


@pytest.mark.parametrize("mass, action", [(0.03, 2), (1.0, 4), (30.0, 0)])
def test_the_cart_has_gymnasiums_physics(mass, action):
    cart, stock = example.GearedCart(), gym.make("CartPole-v1").unwrapped
    cart.set_task(mass)
    cart.reset(seed=0)
    stock.masspole, stock.total_mass, stock.polemass_length = mass / 10, 1.1 * mass, mass / 20
    stock.force_mag, stock.state = cart.FORCES[action], np.array(cart.state)
    for _ in range(3):
        want = stock.step(1)[0]
    np.testing.assert_allclose(cart.step(action)[0], want * [1, 1, 10, 2], rtol=1e-5)


def test_masses_cover_the_range_and_follow_the_seed():
    cart, draws = example.GearedCart(), []
    for seed in (0, 0, 1):
        cart.reset(seed=seed)
        draws.append(cart.sample_tasks(30))
    assert draws[0] == draws[1] and not set(draws[0]) & set(draws[2])
    assert np.histogram(draws[0], [0.03, 0.3, 3, 30])[0].tolist() == [10, 10, 10]


def test_a_feedback_rule_reaches_the_mark_only_if_its_gear_suits_the_mass():
    def episode(mass, gear, seed):
        cart, over = example.GearedCart(), False
        cart.set_task(mass)
        obs, _ = cart.reset(seed=seed)
        while not over:
            obs, _, *flags, _ = cart.step(3 + gear if obs @ [0.1, 0.3, 0.6, 0.5] > 0 else 2 - gear)
            over = any(flags)
        return cart.time

    masses = np.exp(np.linspace(math.log(0.03), math.log(30), 25))
    returns = np.mean([[[episode(m, g, seed) for m in masses] for g in range(3)] for seed in range(5)], 0)
    assert returns.mean(axis=1).max() < example.PASS_MARK and returns.max(axis=0).mean() > example.STOP_MARK
