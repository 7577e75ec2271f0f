import csv
import random

import numpy as np
import pytest
import torch
from ray.rllib.algorithms import Algorithm
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule

import rltutor
from rltutor.teaching.builds.marwil import build as kit
from rltutor.teaching.exercise import NOT_STARTED

example = kit.example
STEPS = [step.name for step in kit.steps]


def other_write_log(path, env, logger, episodes, seed):
    rng, rows = random.Random(seed), []
    for episode in range(episodes):
        seen = [env.reset(seed=seed if episode == 0 else None)[0]]
        for t in range(10**6):
            probs = logger(episode, list(seen))
            [action] = rng.choices(range(len(probs)), probs)
            obs, reward, *flags, _ = env.step(action)
            rows.append([*seen[-1], *obs, *map(int, flags), reward, action, probs[action], t, episode])
            seen.append(obs)
            if any(flags):
                break
    header = [f"{name}_{i}" for name in ("obs", "next_obs") for i in range(len(obs))]
    header += ["terminated", "truncated", "reward", "action", "action_prob", "t", "episode"]
    np.savetxt(path, rows, delimiter=",", header=",".join(header), comments="")


class OtherPolicy(TorchRLModule):
    def setup(self):
        size, actions = self.observation_space.shape[0], self.action_space.n
        self.embed, self.gru = torch.nn.Embedding(actions + 1, 5), torch.nn.GRU(size + 5, 16)
        self.pi, self.v = torch.nn.Linear(16, actions), torch.nn.Linear(size, 1)

    def scaled(self, batch):
        return (batch["obs"] - torch.tensor(self.model_config["obs_mean"])) / torch.tensor(
            self.model_config["obs_std"]
        )

    def get_initial_state(self):
        return {"memory": torch.zeros(1, 16)}

    def _forward(self, batch, **kwargs):
        inputs = torch.cat([self.scaled(batch), self.embed(batch["prev_action"] + 1)], -1)
        out, h = self.gru(inputs.transpose(0, 1), batch["state_in"]["memory"].transpose(0, 1))
        return {
            "action_dist_inputs": self.pi(out.transpose(0, 1)),
            "state_out": {"memory": h.transpose(0, 1)},
        }

    def compute_values(self, batch, embeddings=None):
        return self.v(self.scaled(batch)).squeeze(-1) * self.model_config["value_scale"]


def episodes_of(log):
    return torch.arange(len(log["t"])).tensor_split(torch.where(log["t"] == 0)[0][1:])


def other_returns(log, next_values, gamma):
    returns = []
    for rows in episodes_of(log):
        terms = torch.cat([log["reward"][rows], (next_values * ~log["terminated"])[rows[-1:]]])
        returns += [terms[t:] @ gamma ** torch.arange(len(terms) - t) for t in range(len(rows))]
    return torch.stack(returns)


def other_windows(log, length):
    pieces = [piece for rows in episodes_of(log) for piece in rows.split(length)]
    columns = log | {"valid": log["t"] >= 0}
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad([x[piece] for piece in pieces], batch_first=True) for name, x in columns.items()}


@torch.no_grad()
def other_states(module, windows):
    before = []
    for row in range(len(windows["t"])):
        if windows["t"][row, 0] == 0:
            state = {name: x[None] for name, x in module.get_initial_state().items()}
        before.append(state)
        state = module.forward_train(example.take(windows, [row]) | {"state_in": state})["state_out"]
    return {name: torch.cat([state[name] for state in before]) for name in state}


class OtherLearner(TorchLearner):
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        def mean(x):
            return (x * batch["valid"]).sum() / batch["valid"].sum()

        logits = fwd_out["action_dist_inputs"].transpose(1, 2)
        nll = torch.nn.functional.cross_entropy(logits, batch["action"], reduction="none")
        errors = self.module[module_id].compute_values(batch) - batch["returns"]
        exponents = -config.beta * errors / (mean(errors**2) + 1e-8).sqrt()
        weights = exponents.clamp(max=np.log(config.max_weight)).exp().detach()
        return mean(weights * nll + 0.5 * errors**2)


def other_estimate(module, log, gamma):
    whole = example.cut_windows(log, int(log["t"].max()) + 1)
    out = module.forward_train(whole | {"state_in": other_states(module, whole)})
    probs = out["action_dist_inputs"].detach().softmax(2).gather(2, whole["action"][..., None])[..., 0]
    weights, value, sizes = torch.ones(len(probs)), 0.0, []
    for t in range(probs.shape[1]):
        weights = weights * torch.where(whole["valid"][:, t], probs[:, t] / whole["action_prob"][:, t], 1)
        weights = weights / weights.sum()
        value += gamma**t * float(weights @ whole["reward"][:, t])
        sizes.append(1 / (weights @ weights))
    return value, torch.stack(sizes)


OTHER_ALGORITHM = {
    "self.log = take(log, ~log[": "self.rng = np.random.default_rng(config.seed)\n"
    "        self.rows = take(log, ~log[",
    "self.log": "self.rows",
    "rng = np.random.default_rng([config.seed, self.iteration])": "rng = self.rng",
    'rng.integers(len(windows["t"]), size=config.windows_per_update)': (
        'torch.randint(len(windows["t"]), [config.windows_per_update])'
    ),
}
OTHERS = {
    "write_log": other_write_log,
    "LSTMPolicy": OtherPolicy,
    "discounted_returns": other_returns,
    "cut_windows": other_windows,
    "rebuild_states": other_states,
    "MARWILLearner": OtherLearner,
    "RecurrentMARWIL": kit.altered("RecurrentMARWIL", OTHER_ALGORITHM),
    "estimate_value": other_estimate,
}

# step: [(words of the message, text of the solution, its replacement, ...)]
MISTAKES = {
    "write_log": [
        ("what the action led to", "enumerate(seen[-1])", "enumerate(next_obs)"),
        ("a log-probability", "probs[action]", "np.log(probs[action])"),
        ("action that was taken", "probs[action]", "probs.max()"),
        ("Draw each action", "rng.choice(len(probs), p=probs)", "probs.argmax()"),
        ("Draw each action", ", p=probs", ""),
        ("apart", "int(terminated)", "int(terminated or truncated)"),
        ("plain number", "int(truncated)", "truncated"),
        ("start alike", "int(rng.integers(2**31))", "seed"),
        ("should decide the file", "default_rng(seed)", "default_rng(0)"),
        ("is over", "terminated or truncated", "terminated"),
        ("from its first", "logger(episode, seen)", "logger(episode, seen[-1:])"),
    ],
    "LSTMPolicy": [
        ("in two parts", ', (state["h"][None], state["c"][None])', ""),
        ("keys and shapes", '{"h": h[0], "c": c[0]}', '{"h": h, "c": c}'),
        ("no memory", "[memory, obs]", "[0 * memory, obs]"),
        ("depend on `prev_action`", "[obs, prev_action]", "[obs, 0 * prev_action]"),
        ("a real action", '"prev_action"] + 1', '"prev_action"].clamp(min=0)'),
        ("no last axis", "[..., 0]", ""),
        ("which axis", "[..., 0]", ".squeeze()"),
        ("which axis", "h[0]", "h.squeeze()"),
        ("probabilities", ": logits,", ": logits.softmax(-1),"),
        ("shares weights", "self.critic(obs)", "self.head(torch.cat([self.critic[0](obs), obs], -1))"),
        ("The policy should see", "/ self.obs_std, batch", ", batch"),
        ("`value_scale`", 'self.model_config["value_scale"] * ', ""),
    ],
    "discounted_returns": [
        ("next episode's", "if terminated or truncated:", "if not returns:"),
        ("next episode's", "if terminated or truncated:", "if terminated or not returns:"),
        ("a truncated one too", "else value", "else future + value"),
        ("time limit as the end", "0.0 if terminated else value", "0.0"),
        ("after a terminated", "0.0 if terminated else value", "value"),
        ("both flags", "0.0 if terminated else value", "value if truncated else 0.0"),
        ("discounted too", "else value", "else value / gamma"),
        ("not discounted", "gamma * future", "future"),
        ("reverse", "returns[::-1]", "returns"),
    ],
    "cut_windows": [
        ("two episodes", 'log["t"] % length', 'torch.arange(len(log["t"])) % length'),
        ("only padding", "int(window[-1]) + 1", "int(window[-1]) + 2"),
        ("are lost", "return windows", 'return take(windows, windows["valid"].all(1))'),
        ("bools", ", dtype=torch.bool", ""),
        ("dtype", "= column\n", '= column\n    windows["row"] = windows["row"].float()\n'),
    ],
    "rebuild_states": [
        (
            "crosses from one episode",
            "range(length, int(start.max()) + 1, length)",
            "range(1, len(start))",
            "torch.where(start == t)[0]",
            "torch.tensor([t])",
        ),
        ("Every window starts", "states[name][rows] = x", "pass"),
        ("only the window before", "range(length, int(start.max()) + 1, length)", "range(9, 0, -3)"),
        (
            "after each window",
            "return states",
            'return module.forward_train(windows | {"state_in": states})["state_out"]',
        ),
        ("need not be zeros", "[x] * len(start)", "[0 * x] * len(start)"),
        ("carry a gradient", "forward_inference", "forward_train"),
    ],
    "MARWILLearner": [
        ("through the weights", "no_grad", "enable_grad"),
        ("through the weights", "no_grad", "enable_grad", "beta * advantages", "beta * advantages.detach()"),
        ("No gradient reaches", "policy_loss + critic_loss", "policy_loss"),
        ("squared error", "+ critic_loss", "+ advantages.abs().mean()"),
        ("sign", "-(weights", "(weights"),
        ("plain cloning", "config.beta", "0"),
        ("no cap", ".clamp(max=config.max_weight)", ""),
        ("reward's units", " / (critic_loss.sqrt() + 1e-8)", ""),
        ("leave out `config.beta`", "config.beta * ", ""),
        ("badly", "config.beta", "-config.beta"),
        ("wrong weights", "critic_loss.sqrt()", "critic_loss"),
        ("Padding", "[valid]", ""),
        ("Padding", "* logp).mean()", "* logp).sum() / valid.numel()"),
        ("Padding", "critic_loss.sqrt()", "(advantages.square().sum() / valid.numel()).sqrt()"),
        ("not sums", "* logp).mean()", "* logp).sum()"),
        ("0 by 0", " + 1e-8", ""),
    ],
    "RecurrentMARWIL": [
        ("super().setup", "super().setup(config)", "pass"),
        ("held_out", 'take(log, ~log["held_out"])', "log"),
        ("not of `obs`", 'log["next_obs"]', 'log["obs"]'),
        ("returns are wrong", "log, next_values,", "log, 0 * next_values,"),
        (
            "before cutting windows",
            "discounted_returns(log,",
            'discounted_returns(log | {"terminated": log["terminated"] | (log["t"] % 2 == 1)},',
        ),
        ("returns come from the network as it was", "module.compute_values", "type(module)().compute_values"),
        (
            "states come from the network as it was",
            "rebuild_states(module,",
            "rebuild_states(type(module)(),",
        ),
        ("do not fit", "(module, windows)", '(module, windows | {"t": 0 * windows["t"]})'),
        ("`valid` steps only", '["valid"].sum()', '["valid"].numel()'),
        ("earlier updates", "self.iteration * config.updates_per_iteration + update", "update"),
        ("same batch", "rng.integers", "np.random.default_rng(0).integers"),
        ("same episodes", "[config.seed, self.iteration]", "config.seed"),
        ("only `episodes_per_iteration`", "[: config.episodes_per_iteration]", ""),
        ("have gaps", '["episode"].unique().numpy()', '["episode"].unique().numel()'),
        (
            "without replacement",
            'permutation(self.log["episode"].unique().numpy())',
            'choice(self.log["episode"].unique().numpy(), 100)',
        ),
        (
            "starts again",
            "super().setup(config)",
            "super().setup(config)\n        self.clock = iter(range(100))",
            "self.iteration * config.updates_per_iteration + update",
            "next(self.clock)",
        ),
        ("a `train` of its own", "self.log", "self.train"),
        ("`offline_data` of its own", "self.log", "self.offline_data"),
        ("aggregate", 'self.metrics.aggregate(results, key="learners")', "pass"),
    ],
    "estimate_value": [
        ("logger's own", ".cumsum(dim=1)", ".mul(0)"),
        ("own ratio alone", ".cumsum(dim=1)", ""),
        ("that earned it", ".cumsum(dim=1)", '.cumsum(dim=1).sub(episodes["log_ratio"])'),
        ("came after", ".cumsum(dim=1)", ".sum(dim=1, keepdim=True)"),
        ("upside down", ".cumsum(dim=1)", ".cumsum(dim=1).neg()"),
        ("drop out", ".softmax(", '.where(episodes["valid"], -torch.inf).softmax('),
        ("not discounted", "gamma **", "1 **"),
        ("by their sum", ".softmax(dim=0)", ".exp() / 4"),
        ("remembers", "(module, windows)", '(module, windows | {"t": 0 * windows["t"]})'),
        (
            "carry a gradient",
            "@torch.no_grad()\n",
            "",
            "forward_inference",
            "forward_train",
            "* rewards)",
            "* rewards.detach())",
        ),
        (
            "number as its row",
            'cut_windows(steps, int(log["t"].max()) + 1)',
            '{k: torch.sparse_coo_tensor(torch.stack([log["episode"], log["t"]]), x, check_invariants=True)'
            ".to_dense() for k, x in steps.items()}",
        ),
        ("overflow", ".softmax(dim=0)", ".exp()\n    shares = shares / shares.sum(dim=0)"),
    ],
}


def unwritten(*args, **kwargs):
    raise NotImplementedError


class PolicyStub(TorchRLModule):
    def setup(self):
        raise NotImplementedError


class LearnerStub(TorchLearner):
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        raise NotImplementedError


class AlgorithmStub(Algorithm):
    def setup(self, config):
        raise NotImplementedError


STUBS = {"LSTMPolicy": PolicyStub, "MARWILLearner": LearnerStub, "RecurrentMARWIL": AlgorithmStub}


@pytest.mark.parametrize("step", STEPS)
def test_right_answers_pass_and_the_stub_does_not(step):
    assert kit.verdict(step, getattr(example, step)) is None
    assert kit.verdict(step, OTHERS[step]) is None
    assert kit.verdict(step, STUBS.get(step, unwritten)) == NOT_STARTED


def test_a_policy_may_keep_its_scales_as_frozen_parameters():
    frozen = {
        'register_buffer("obs_std", ': 'register_parameter("obs_std", nn.Parameter(',
        '["obs_std"]))': '["obs_std"]), requires_grad=False))',
    }
    assert kit.verdict("LSTMPolicy", kit.altered("LSTMPolicy", frozen)) is None


@pytest.mark.parametrize(("step", "mistake"), [(step, one) for step in STEPS for one in MISTAKES[step]])
def test_each_mistake_is_named(step, mistake):
    words, *edits = mistake
    answer = kit.altered(step, dict(zip(edits[::2], edits[1::2], strict=True)))
    assert words in (kit.verdict(step, answer) or "It passes.")


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("marwil") / "log.csv"
    example.write_log(path, example.make_env(), example.logger, 50, 0)
    return path


def rewritten(source, folder, change):
    with open(source, newline="") as file:
        rows = list(csv.DictReader(file))
    change(rows)
    with open(path := folder / "changed.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_the_log_is_poor_but_holds_good_episodes_and_opens_in_the_package(log_path):
    env = example.make_env()
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    returns = rltutor.load_dataset(log_path, **spaces).returns
    assert returns.mean() < example.LOG_MARK
    assert returns[::25].min() > example.MARK > 3 * np.delete(returns, [0, 25]).max()


def test_rows_may_come_in_any_order_under_any_names(log_path, tmp_path):
    def shuffle(rows):
        rows.sort(key=lambda row: (row["t"] != "0", -int(row["t"])))
        for row in rows:
            row["episode"] = str(2**60 + int(row["episode"]))

    log, again = example.read_log(log_path), example.read_log(rewritten(log_path, tmp_path, shuffle))
    assert all(torch.equal(log[name], again[name]) for name in log)
    assert (log["prev_action"] == -1).equal(log["t"] == 0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.pop(3), "episode 0 .* t must count"),
        (lambda rows: rows.pop(), "episode 49 .* the last row"),
        (lambda rows: rows[3].update(terminated=1), "and no other"),
        (lambda rows: rows[3].update(action=0.5), "whole number"),
        (lambda rows: rows[3].update(action_prob=-0.7), "above 0"),
        (lambda rows: rows[3].update(reward="nan"), "column reward"),
        (lambda rows: rows[3].update(obs_1=""), "column obs_1"),
        (lambda rows: [row.pop("truncated") for row in rows], "column truncated"),
        (lambda rows: [row.pop("episode") for row in rows], "column episode"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(log_path, tmp_path, change, words):
    with pytest.raises(ValueError, match=words):
        example.read_log(rewritten(log_path, tmp_path, change))


def test_a_log_that_does_not_fit_the_env_is_refused_before_training(log_path, tmp_path):
    narrow = rewritten(log_path, tmp_path, lambda rows: [row.pop("obs_1") for row in rows])
    with pytest.raises(ValueError, match="--no-env"):
        example.run(0, log=narrow)


def test_a_restored_run_goes_on_as_the_original_does(build, log_path, tmp_path):
    config = example.make_config(log_path, 1)
    config.updates_per_iteration = 2
    algo = build(config)
    assert algo.env_runner_group is None and algo.eval_env_runner_group is None
    algo.train()
    restored = Algorithm.from_checkpoint(algo.save_to_path(tmp_path))
    for one in (algo, restored):
        one.train()
    assert all(map(torch.equal, algo.get_module().parameters(), restored.get_module().parameters()))
    restored.stop()


def test_a_log_needs_no_env_and_no_probabilities(ray_session, log_path, tmp_path, monkeypatch, capsys):
    def make_config(path, seed, make_config=example.make_config):
        return make_config(path, seed).update_from_dict({"iterations": 1, "updates_per_iteration": 2})

    monkeypatch.setattr(example, "make_config", make_config)
    monkeypatch.setattr(example, "make_env", unwritten)
    bare = rewritten(log_path, tmp_path, lambda rows: [row.pop("action_prob") for row in rows])
    result = example.run(0, log=bare, env=False)
    assert result["steps"] > 0 and result["passed"] is None and "estimate" not in result
    assert "No estimate" in capsys.readouterr().out
