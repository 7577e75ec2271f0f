"""Build 11's checks pass right answers and name each likely mistake, and its task needs what it says."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rltutor.teaching.builds.rnnsac import build
from rltutor.teaching.exercise import NOT_STARTED

OTHER_RIGHT_ANSWERS = {
    "squash": {
        "-0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)": (
            "torch.distributions.Normal(mean, log_std.exp()).log_prob(raw)"
        ),
        "2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))": "(1 - raw.tanh() ** 2 + 1e-6).log()",
    },
    "Memory": {"self.lstm": "self.rnn", "[outputs, inputs]": "[inputs, outputs]"},
    "SACModule": {
        '"action"': '"last"',
        "self.head": "self.actor",
        "math.log(0.01)": "np.log(0.01)",
    },
    "cut_window": {"(start <= steps) & (steps < stop)": "np.isin(steps, range(start, stop))"},
    "Replay": {
        "self.episodes.pop(piece.id_, ": "self.episodes.get(piece.id_, ",
        "self.rng.integers(starts[chosen]) - (window - 1)": (
            "[self.rng.integers(1 - window, len(episodes[i]['rewards'])) for i in chosen]"
        ),
    },
    "n_step_targets": {"return targets": "return targets * mask"},
    "sac_losses": {
        "module.log_alpha * (": "module.log_alpha.exp() * (",
        ".square().mean(0)[mask].mean()": ".square().mul(mask).sum() / (2 * mask.sum())",
    },
    "SACLearner": {", fused=True": "", "slow.lerp_(fast, self": "slow += (fast - slow) * (self"},
    "RecurrentSAC": {
        "math.ceil(": "round(",
        "self.learner_group)": "self.learner_group, inference_only=True)",
    },
}

# step, a part of the solution, what a reader might write instead, words of the message
MISTAKES = [
    ("squash", "return raw.tanh(),", "return raw,", "not squashed"),
    ("squash", "log_std.exp() * noise", "log_std * noise", "by `log_std`"),
    ("squash", "gaussian - log_slope", "gaussian", "before tanh"),
    ("squash", "gaussian - log_slope", "gaussian + log_slope", "wrong sign"),
    ("squash", ".sum(-1)", "", "Sum the log-density"),
    ("squash", ".sum(-1)", ".mean(-1)", "You average"),
    ("squash", "- log_slope", "- log_slope.detach()", "wrong gradient"),
    ("squash", "- log_slope", "- (1 - raw.tanh() ** 2).log()", "not finite"),
    ("Memory", ", batch_first=True)", ")", "batch_first"),
    ("Memory", "h[0]", "h", "Take off the axis"),
    ("Memory", "c[0]", "c.squeeze()", "loses its batch axis"),
    ("Memory", "obs.float()", "obs", "float64"),
    ("Memory", "None if state is None", "None if True", "A step at a time"),
    ("Memory", '"h": h[0], "c": c[0]', '"h": c[0], "c": h[0]', "A step at a time"),
    ("Memory", "prev_actions], dim", "0 * prev_actions], dim", "earlier action"),
    ("Memory", "[outputs, inputs]", "[outputs, 0 * inputs]", "own observation"),
    ("Memory", "nn.init.uniform_(", "(", "as small as"),
    ("SACModule", "copy.deepcopy(self.critic)", "self.critic", "deep copy"),
    ("SACModule", ".requires_grad_(False)", "", "Freeze"),
    ("SACModule", "math.log(0.01)", "0.01", "log of 0.01"),
    ("SACModule", "torch.zeros(shape)", "np.zeros(shape, np.float32)", "`torch.zeros`"),
    ("SACModule", "actions[:, 0]", "actions.squeeze()", "With a batch axis"),
    ("SACModule", "torch.randn_like", "torch.rand_like", "standard normal"),
    ("SACModule", "nn.init.zeros_(parameter)", "pass", "Zero the head"),
    ("SACModule", "explore: bool = False", "explore: bool = True", "no noise"),
    ("SACModule", "explore=True", "explore=False", "should act with the noise"),
    ("SACModule", '"bands": bands', '"bands": state["bands"]', "afresh"),
    ("SACModule", '"action": actions[:, 0]', '"action": actions', "no time axis"),
    ("SACModule", '"action": actions[:, 0]', '"action": state["action"]', "not the policy that is trained"),
    ("SACModule", "[:, None], state)", "[:, None])", "not the policy that is trained"),
    ("SACModule", "else mean.tanh()", "else mean", "not squashed"),
    ("SACModule", "torch.randn_like", "torch.zeros_like", "fresh actions"),
    ("SACModule", ".clamp(-5, 2)", "", "between -5 and 2"),
    ("cut_window", "start - burn_in, 0", "start, 0", "begin at step 3"),
    ("cut_window", "first + extra] = column[first : stop + extra]", "first] = column[first:stop]", "missing"),
    ("cut_window", "(start <= steps) & ", "", "on the burn-in"),
    ("cut_window", " & (steps < stop)", "", "beyond the steps"),
    ("cut_window", "start <= steps", "start < steps", "leaves out"),
    ("cut_window", ", column.dtype)", ")", "dtype"),
    ("Replay", "piece.id_", "0", "into another"),
    ("Replay", "piece.id_", "(piece.id_, piece.t_started)", "spans two pieces"),
    ("Replay", '"obs": obs[1:]', '"obs": obs[:-1]', "comes twice"),
    ("Replay", "0 * actions[:1]", "actions[:1]", "zeros at an episode's start"),
    ("Replay", "piece.is_terminated", "piece.is_done", "time limit"),
    ("Replay", "(np.arange(len(piece)) == len(piece) - 1)", "np.ones(len(piece), bool)", "last step of"),
    ("Replay", "(starts[chosen]) - (window - 1)", "(starts[chosen] - window + 1)", "first step"),
    ("Replay", " + window - 1 for", " for", "last step is"),
    ("Replay", " + window - 1 for", " + window for", "no step to train on"),
    ("Replay", ", p=starts / starts.sum()", "", "more than others"),
    ("Replay", "default_rng(seed)", "default_rng()", "same seed"),
    ("Replay", "> self.capacity", "> 999", "newest two"),
    ("Replay", "while self.steps", "if self.steps", "several short episodes"),
    ("n_step_targets", "gamma * ~terminated", "gamma", "past a termination"),
    ("n_step_targets", "~terminated", "nn.functional.pad(mask[:, 1:], (0, 1))", "time limit"),
    ("n_step_targets", "pad(mask[:, 1:]", "pad(mask[:, 1:] | True", "into the padding"),
    ("n_step_targets", "range(n - 1)", "range(n)", "too many"),
    ("n_step_targets", "range(n - 1)", "range(n - 2)", "too few"),
    ("sac_losses", "module.critic.requires_grad_(False)", "pass", "actor loss reaches the critic"),
    ("sac_losses", "features.detach()", "features", "actor loss reaches the critic"),
    ("sac_losses", "module.critic.requires_grad_(True)", "pass", "left frozen"),
    ("sac_losses", "with torch.no_grad()", "if True", "critic loss reaches the actor"),
    ("sac_losses", "log_alpha.detach()", "log_alpha", "actor loss reaches the alpha"),
    ("sac_losses", "entropy.detach()", "entropy", "alpha loss reaches the actor"),
    ("sac_losses", "-q_policy[mask]", "-q_policy.detach()[mask]", "wrong gradient"),
    ("sac_losses", "mean(0)[mask]", "mean(0)", "burn-in count in the critic"),
    ("sac_losses", "[:, :-1][mask]", "[:, :-1]", "burn-in count in the actor"),
    ("sac_losses", "mean(0)[mask]", "mean(0).mul(mask)", "Padding changes the critic"),
    ("sac_losses", "q_policy[mask]", "(q_policy * mask)", "Padding changes the actor"),
    ("sac_losses", 'batch["terminated"]', "mask & False", "past a termination"),
    ("sac_losses", 'batch["terminated"]', "~nn.functional.pad(mask[:, 1:], (0, 1))", "time limit"),
    ("sac_losses", "config.reward_scale * ", "", "reward_scale"),
    ("sac_losses", "module.target", "module.critic", "from `module.target`"),
    ("sac_losses", "module.target.memory", "module.critic.memory", "from `module.target.memory`"),
    ("sac_losses", " - alpha * log_prob", "", "values lack the entropy"),
    ("sac_losses", "actions).amin(0)", "actions).mean(0)", "target should take the lower"),
    ("sac_losses", ":-1]).amin(0)", ":-1]).mean(0)", "actor should go by the lower"),
    ("sac_losses", '"prev_actions"][:, 1:]', '"prev_actions"][:, :-1]', "step `t` go with"),
    ("sac_losses", "- alpha * entropy", "+ alpha * entropy", "bonus has the wrong sign"),
    ("sac_losses", "-actions.shape[-1]", "-1", "above -2"),
    ("SACLearner", "if p.requires_grad", "if p.requires_grad and p.ndim", "`log_alpha` did not move"),
    ("SACLearner", "lr=config.lr, ", "", "config.lr"),
    ("SACLearner", "slow.lerp_(fast, self.config.tau)", "pass", "did not move after"),
    ("SACLearner", "self.config.tau", "1 - self.config.tau", "critic's share"),
    ("SACLearner", "key=module_id, ", "", "What you log"),
    ("RecurrentSAC", 'self.metrics.aggregate(metrics, key="env_runners")', "pass", "not counted"),
    ("RecurrentSAC", "< config.warm_up", "< 0", "learns before"),
    ("RecurrentSAC", "sum(map(len, pieces))", "self.replay.steps", "pay for 4 updates"),
    ("RecurrentSAC", "config.window, config.burn_in", "config.burn_in, config.window", "then `burn_in`"),
    ("RecurrentSAC", "self.env_runner_group.sync_weights", "dict", "old weights"),
]


def verdict(request, name, answer):
    if name == "RecurrentSAC":
        request.getfixturevalue("ray_session")
    return build.verdict(name, answer)


@pytest.mark.parametrize("name", [step.name for step in build.steps])
def test_right_answers_pass_and_a_stub_does_not(request, name):
    def stub(*args, **kwargs):
        raise NotImplementedError

    solution = getattr(build.example, name)
    if isinstance(solution, type):
        methods = {key: stub for key, value in vars(solution).items() if callable(value)}
        stub = type(name, solution.__bases__, methods | {"__module__": __name__})
    assert verdict(request, name, solution) is None
    assert verdict(request, name, build.altered(name, OTHER_RIGHT_ANSWERS[name])) is None
    assert verdict(request, name, stub) == NOT_STARTED


@pytest.mark.parametrize(("name", "old", "new", "words"), MISTAKES)
def test_each_mistake_is_named(request, name, old, new, words):
    assert words in str(verdict(request, name, build.altered(name, {old: new})))


def test_the_task_is_gymnasiums_with_only_the_position_shown():
    hidden, full = build.example.Task({"velocity": False}), gym.make("MountainCarContinuous-v0")
    hidden.reset(seed=0)
    full.reset(seed=0)
    for push in np.random.default_rng(0).uniform(-1, 1, (50, 1)).astype(np.float32):
        (obs, *rest), (state, *same) = hidden.step(push), full.step(push)
        assert obs == pytest.approx([(state[0] + 0.3) / 0.9], abs=1e-5)
        assert rest == same
    assert full.spec.reward_threshold == build.example.MARK


@pytest.mark.parametrize("push", [-1, 0, 1])
def test_no_constant_push_earns_anything(push):
    env = build.example.Task({"velocity": False})
    module = build.example.SACModule(
        observation_space=env.observation_space, action_space=env.action_space, inference_only=True
    )
    torch.nn.init.constant_(module.head[-1].bias, 20 * push)
    assert build.example.play(module, lambda: env, range(1)) == pytest.approx(-99.9 * push**2)
