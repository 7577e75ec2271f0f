"""The exercises of lessons 04 and 05: each wrong answer gets its own message."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import marwil_lstm as four
from rltutor.teaching.exercises import off_policy_evaluation as five

right_returns = four.returns.reference


def states_by_loop(reset="before", stop=-1, keep="before"):
    def answer(forward, initial, windows):
        start = state = {name: part[None] for name, part in initial.items()}
        kept = []
        for row, t in enumerate(windows["t"][:, 0]):
            if reset == "terminated" and row and windows["terminated"][row - 1].any():
                state = start
            before = state = start if reset == "always" or reset == "before" and t == 0 else state
            state = start if reset == "late" and t == 0 else state
            state = forward({"obs": windows["obs"][row : row + 1, :stop], "state_in": state})["state_out"]
            kept.append(before if keep == "before" else state)
        return {name: torch.cat([state[name] for state in kept]) for name in initial}

    return answer


def states_reset_by(is_new, restart=lambda state, fresh: fresh):
    def answer(forward, initial, windows):
        fresh = state = {name: part[None] for name, part in initial.items()}
        kept, last = [], -1
        for row, t in enumerate(windows["t"][:, 0]):
            state = restart(state, fresh) if row and is_new(t, last) else state
            kept.append(state)
            state = forward({"obs": windows["obs"][row : row + 1, :-1], "state_in": state})["state_out"]
            last = t
        return {name: torch.cat([state[name] for state in kept]) for name in initial}

    return answer


def returns_into_rewards(rewards, last_value, terminated, gamma):
    future = 0 if terminated else last_value
    for t in reversed(range(len(rewards))):
        rewards[t] = future = rewards[t] + gamma * future
    return rewards


def returns_by_division(rewards, last_value, terminated, gamma):
    rewards = torch.cat([rewards, last_value[None] * (not terminated)])
    discounts = gamma ** torch.arange(len(rewards))
    return ((rewards * discounts).flip(0).cumsum(0).flip(0) / discounts)[:-1]


def core(fault=None):
    class Plain(nn.Module):
        output_size = 4

        def __init__(self, inputs):
            super().__init__()
            self.lstm = nn.LSTM(inputs, 4, batch_first=fault != "time first")

        def initial_state(self, *batch):
            sizes = () if fault == "no batch" else batch
            return {"h": torch.zeros(*sizes, 4), "c": torch.zeros(*sizes, 4)}

        def forward(self, batch, state):
            obs, start = batch["obs"], (state["h"][None], state["c"][None])
            obs = obs.diff(dim=1, prepend=obs[:, :1]) if fault == "change within window" else obs
            out, (h, c) = self.lstm(obs, None if fault == "ignores state" else start)
            after = {"h": h, "c": c} if fault == "layer axis" else {"h": h[0], "c": c[0]}
            changed = {
                "last step": (out[:, -1], after),
                "tuple": (out, (h, c)),
                "old state": (out, state),
                "squeezed": (out, {"h": h.squeeze(), "c": c.squeeze()}),
                "detached": (out.detach(), after),
                "no memory": (nn.functional.pad(obs, (0, 1)), after),
            }
            return changed.get(fault, (out, after))

    return Plain


class Cell(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.cell, self.drop, self.output_size = nn.GRUCell(inputs + 1, 8), nn.Dropout(), 8

    def initial_state(self, *batch):
        return {"trace": torch.ones(*batch, 8)}

    def forward(self, batch, state):
        traces = [state["trace"]]
        for step in torch.cat([batch["obs"], batch["prev_actions"][..., None]], -1).unbind(1):
            traces.append(self.cell(step, traces[-1]))
        return self.drop(torch.stack(traces[1:], 1)), {"trace": traces[-1]}


def scaled_in_place(log_weights, returns):
    weights = np.exp(log_weights - log_weights.max())
    returns *= weights
    return returns.sum() / weights.sum()


def own_array_in_place(log_weights, rewards, gamma):
    terms = np.exp(log_weights)
    terms *= rewards * gamma ** np.arange(len(rewards))
    return terms.sum()


def round_by_loop(future=lambda q, p, s, a, n: p[n] @ q[n], reduce=np.mean, unseen=lambda old: 0):
    def answer(q, now, actions, rewards, after, policy, gamma):
        new = np.zeros_like(q)
        for cell in np.ndindex(q.shape):
            steps = np.flatnonzero((now == cell[0]) & (actions == cell[1]))
            targets = [rewards[i] + gamma * future(q, policy, *cell, after[i]) for i in steps]
            new[cell] = reduce(targets) if targets else unseen(q[cell])
        return new

    return answer


log_sum = np.logaddexp.reduce
RIGHT = [
    (four.states, states_reset_by(lambda t, last: t <= last)),
    (four.returns, lambda r, v, t, g: returns_into_rewards(r.clone(), v, t, g)),
    (four.loss, lambda p, w, v: torch.where(v, -p * w, 0).sum() / v.sum()),
    (four.memory, core()),
    (four.memory, Cell),
    (five.weighted, lambda w, r: scaled_in_place(w, r.copy())),
    (five.per_decision, own_array_in_place),
    (five.fitted_q, round_by_loop()),
    (four.loss, lambda p, w, v: -(p * w * v).sum() / v.sum()),
    (four.weights, lambda a, s, b, m: torch.exp(b * a / s).clamp(max=m)),
    (
        four.returns,
        lambda r, v, t, g: torch.tensor(
            [sum(g**k * x for k, x in enumerate([*r[i:], v * (not t)])) for i in range(len(r))]
        ),
    ),
    (four.weights, lambda a, s, b, m: torch.as_tensor(np.minimum(np.exp((b * a / s).numpy()), m))),
    (four.states, states_by_loop()),
    (five.log_weights, lambda t, b: t.cumsum() - b.cumsum()),
    (five.weighted, lambda w, r: np.exp(w - np.logaddexp.reduce(w)) @ r),
    (five.per_decision, lambda w, r, g: sum(g**t * np.exp(w[t]) * r[t] for t in range(len(r)))),
    (five.sample_size, lambda w: np.exp(2 * np.logaddexp.reduce(w) - np.logaddexp.reduce(2 * w))),
]
WRONG = [
    (four.states, states_reset_by(lambda t, last: t < last), "0 twice"),
    (four.states, states_reset_by(lambda t, _: t == 0, lambda s, f: s | {"h": f["h"]}), "only `h`"),
    (
        four.states,
        states_reset_by(lambda t, _: t == 0, lambda s, f: {k: 0 * s[k] for k in s}),
        "not be zeros",
    ),
    (four.returns, returns_into_rewards, "`rewards` in place"),
    (four.returns, lambda r, v, t, g: right_returns(r, v, t, 0.5), "gamma 0.9"),
    (four.weights, lambda a, s, b, m: a.mul_(b / s).exp().clamp(max=m), "`advantages` in place"),
    (four.weights, lambda a, s, b, m: (b * a / s).exp().clamp(max=20), "not always 20"),
    (four.loss, lambda p, w, v: -(p * w.mul_(v)).sum() / v.sum(), "`weights` in place"),
    (four.memory, core("time first"), "batch_first"),
    (four.memory, core("no batch"), "axis of 4"),
    (four.memory, core("ignores state"), "a step at a time"),
    (four.memory, core("old state"), "a step at a time"),
    (four.memory, core("change within window"), "a step at a time"),
    (four.memory, core("layer axis"), "for its layers"),
    (four.memory, core("squeezed"), "and no other"),
    (four.returns, returns_by_division, "long episode"),
    (four.memory, core("last step"), "every step"),
    (four.memory, core("tuple"), "as a dict"),
    (four.memory, core("detached"), "No gradient"),
    (four.memory, core("no memory"), "no memory"),
    (five.weighted, lambda w, r: np.exp(log_sum(w + np.log(r)) - log_sum(w)), "returns below 0"),
    (five.weighted, lambda w, r: np.exp(log_sum(w + [*map(math.log, r)]) - log_sum(w)), "returns below 0"),
    (five.weighted, lambda w, r: five.weighted.reference(w, abs(r)), "both signs"),
    (five.weighted, scaled_in_place, "`returns` in place"),
    (five.per_decision, lambda w, r, g: np.exp(w + np.log(r)) @ g ** np.arange(3), "rewards below 0"),
    (five.per_decision, lambda w, r, g: r.__imul__(np.exp(w)) @ g ** np.arange(3), "`rewards` in place"),
    (five.sample_size, lambda w: five.sample_size.reference(w.__isub__(w.max())), "`log_weights` in place"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: q[n].max()), "Q-learning"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: q[n].mean()), "not equally"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: q[n, p[n].argmax()]), "likeliest"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: p[s] @ q[s]), "the one it left"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: p[s] @ q[n]), "read `policy` there"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: q[n, a]), "repeat the logged"),
    (five.fitted_q, round_by_loop(lambda q, p, s, a, n: 2 * p[n] @ q[n]), "not discounted"),
    (five.fitted_q, round_by_loop(unseen=lambda old: np.nan), "0 by 0"),
    (five.fitted_q, round_by_loop(unseen=lambda old: old), "old value"),
    (five.fitted_q, round_by_loop(reduce=sum), "their mean"),
    (five.fitted_q, round_by_loop(reduce=lambda targets: targets[-1]), "last step"),
    (five.fitted_q, lambda q, *rest: np.copyto(q, five.fqe_round(q, *rest)) or q, "`q` in place"),
    (four.states, states_by_loop(reset="terminated"), "time limit"),
    (five.log_weights, lambda t, b: np.subtract(t, b, out=t).cumsum(), "in place"),
    (five.weighted, lambda w, r: np.average(r, weights=np.exp(w)), "round to 0"),
    (five.weighted, lambda w, r: np.average(r, weights=np.exp(w - w.min())), "overflow"),
    (five.weighted, lambda w, r: np.average(r, weights=np.exp(w - w.mean())), "overflow"),
    (four.loss, lambda p, w, v: (p * w)[v].mean(), "sign"),
    (four.loss, lambda p, w, v: -(p * w).mean(), "padding is in"),
    (four.loss, lambda p, w, v: -(p * w * v).mean(), "still divide"),
    (four.loss, lambda p, w, v: -(p * w)[v].sum(), "a sum"),
    (four.loss, lambda p, w, v: -p[v].mean(), "not used"),
    (four.loss, lambda p, w, v: -(p * w)[v].sum() / w[v].sum(), "sum of the weights"),
    (four.loss, lambda p, w, v: -((p * w * v).sum(1) / v.sum(1)).mean(), "each window first"),
    (four.loss, lambda p, w, v: -(p * w)[v].mean().item(), "no gradient"),
    (four.returns, lambda r, v, t, g: right_returns(r, v, False, g), "after a terminal"),
    (four.returns, lambda r, v, t, g: right_returns(r, v, t, g).flip(0), "reverse"),
    (four.returns, lambda r, v, t, g: right_returns(r, v, t, 1), "not discounted."),
    (four.returns, lambda r, v, t, g: right_returns(r * g ** torch.arange(3), v, t, 1), "episode's start"),
    (four.returns, lambda r, v, t, g: g * right_returns(r, v, t, g), "own reward"),
    (four.returns, lambda r, v, t, g: right_returns(r, v, True, g), "time limit"),
    (four.returns, lambda r, v, t, g: right_returns(r, v / g, t, g), "once more"),
    (four.returns, lambda *args: right_returns(*args).tolist(), "one tensor"),
    (four.weights, lambda a, s, b, m: (b * a / s).exp(), "not capped"),
    (four.weights, lambda a, s, b, m: (b * a / s).clamp(max=m).exp(), "not capped"),
    (four.weights, lambda a, s, b, m: (b * a).exp().clamp(max=m), "units"),
    (four.weights, lambda a, s, b, m: (a / s / b).exp().clamp(max=m), "temperature"),
    (four.weights, lambda a, s, b, m: (a / s).exp().clamp(max=m), "not used"),
    (four.weights, lambda *args: four.weights.reference(*args).numpy(), "as a tensor"),
    (four.states, states_by_loop(reset="never"), "first episode only"),
    (four.states, states_by_loop(reset="always"), "remembers nothing"),
    (four.states, states_by_loop(reset="late"), "too late"),
    (four.states, states_by_loop(stop=None), "twice"),
    (four.states, states_by_loop(keep="after"), "states after"),
    (four.states, lambda *args: [], "Return a dict"),
    (five.log_weights, lambda t, b: np.cumsum(b - t), "upside down"),
    (five.log_weights, lambda t, b: t - b, "single steps"),
    (five.log_weights, lambda t, b: np.cumprod(np.exp(t - b)), "Return their logarithms"),
    (five.log_weights, lambda t, b: np.sum(t - b), "running total"),
    (five.log_weights, lambda t, b: np.cumsum(t / b), "subtracting"),
    (five.log_weights, lambda t, b: np.log(np.cumprod(np.exp(t - b))), "underflows"),
    (five.weighted, lambda w, r: np.mean(np.exp(w) * r), "number of episodes"),
    (five.weighted, lambda w, r: np.exp(w) @ r, "Divide by the sum"),
    (five.weighted, lambda w, r: w @ r / w.sum(), "logarithms"),
    (five.weighted, lambda w, r: np.exp(w) @ r / np.exp(w).sum(), "round to 0"),
    (
        five.per_decision,
        lambda w, r, g: five.per_decision.reference(np.r_[0, w[:-1]], r, g),
        "ignores the target policy",
    ),
    (five.per_decision, lambda w, r, g: five.per_decision.reference(w[-1], r, g), "whole episode"),
    (five.per_decision, lambda w, r, g: np.exp(w) @ r, "not discounted"),
    (five.per_decision, lambda w, r, g: g * five.per_decision.reference(w, r, g), "first reward"),
    (five.sample_size, lambda w: 1 / five.sample_size.reference(w), "upside down"),
    (five.sample_size, lambda w: np.exp(w).mean() ** 2 / np.exp(2 * w).mean(), "share"),
    (five.sample_size, lambda w: w.sum() ** 2 / (w**2).sum(), "logarithms"),
    (five.sample_size, lambda w: np.exp(w).sum() ** 2 / np.exp(2 * w).sum(), "round to 0"),
]


def stub(*args):
    raise NotImplementedError


@pytest.mark.parametrize(("exercise", "another_way"), RIGHT)
def test_right_answers_pass_and_the_stub_does_not(exercise, another_way):
    assert exercise.verdict(exercise.reference) is None
    assert exercise.verdict(another_way) is None
    assert exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(("exercise", "answer", "words"), WRONG)
def test_each_mistake_is_named(exercise, answer, words):
    assert words in exercise.verdict(answer)
