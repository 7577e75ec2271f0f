"""The checks and figures of lesson 02."""

import math

import nbformat
import numpy as np
import pytest
import torch

import rltutor
from rltutor.cli.lessons import NOTEBOOKS
from rltutor.losses.returns import n_step_target
from rltutor.losses.sac import squashed_log_prob
from rltutor.teaching.exercises import rnnsac
from rltutor.teaching.figures.rnnsac import squashed_entropy


def stub(*args):
    raise NotImplementedError


def slow_target(rewards, next_values, terminated, valid, gamma, n):
    target = torch.zeros_like(rewards)
    for b, t in valid.nonzero().tolist():
        steps = min(n, int(valid[b, t:].sum()))
        end = t + steps - 1
        target[b, t] = sum(gamma**k * rewards[b, t + k] for k in range(steps))
        target[b, t] += 0 if terminated[b, end] else gamma**steps * next_values[b, end]
    return target


def recursive_target(rewards, next_values, terminated, valid, gamma, n):
    after = next_values.clone()
    if n > 1:
        later = recursive_target(rewards, next_values, terminated, valid, gamma, n - 1)
        after[:, :-1] = torch.where(valid[:, 1:], later[:, 1:], after[:, :-1])
    return rewards + gamma * (1 - terminated.float()) * after


def ends_at(columns):
    """A target that stops bootstrapping at a window's last real step, if that is among `columns`."""

    def target(rewards, next_values, terminated, valid, gamma, n):
        steps = torch.arange(valid.shape[1])
        last = (steps == valid.sum(1, keepdim=True) - 1) & torch.isin(steps, steps[columns])
        return n_step_target(rewards, next_values, terminated | last, valid, gamma, n)

    return target


def wraps_round(rewards, next_values, terminated, valid, gamma, n):
    target = rewards + gamma * ~terminated * next_values
    for _ in range(n - 1):
        target = rewards + gamma * ~terminated * torch.where(
            valid.roll(-1, 1), target.roll(-1, 1), next_values
        )
    return target


def errors(q, y):
    return (q - y.detach()) ** 2


# exercise: (right answers unlike the reference, {part of a message: the wrong answer that earns it})
ANSWERS = {
    "drift": (
        rnnsac.DRIFT,
        [
            lambda x, k, e: x * k + e * k.acos().sin(),
            lambda x, k, e: x.mul_(k).add_(e * ((1 - k) * (1 + k)) ** 0.5),
        ],
        {
            "weighted average": lambda x, k, e: k * x + (1 - k) * e,
            "variance grow": lambda x, k, e: k * x + e,
            "square root": lambda x, k, e: k * x + (1 - k**2) * e,
            "not of `keep`": lambda x, k, e: k * x + (1 - k) ** 0.5 * e,
            "swapped": lambda x, k, e: k * e + (1 - k**2) ** 0.5 * x,
            "not its square root": lambda x, k, e: k**0.5 * x + (1 - k) ** 0.5 * e,
            "dividing the sum": lambda x, k, e: (k * x + (1 - k) * e) / (k**2 + (1 - k) ** 2) ** 0.5,
            "of your own": lambda x, k, e: k * x + (1 - k**2) ** 0.5 * torch.randn_like(x),
            "torch tensor": lambda x, k, e: (k * x + (1 - k**2) ** 0.5 * e).numpy(),
            "takes one": lambda x, k, e: k * x + math.sqrt(1 - k**2) * e,
        },
    ),
    "soft value": (
        rnnsac.SOFT_VALUE,
        [
            lambda q, p, a: q.min(dim=0).values - p * a,
            lambda q, p, a: (q - a * p).amin(0),
            lambda q, p, a: torch.where(q[0] < q[1], q[0], q[1]) - a * p,
        ],
        {
            "higher": lambda q, p, a: q.amax(0) - a * p,
            "average": lambda q, p, a: q.mean(0) - a * p,
            "one critic": lambda q, p, a: q[0] - a * p,
            "over everything": lambda q, p, a: q.min() - a * p,
            "wrong sign": lambda q, p, a: q.amin(0) + a * p,
            "missing": lambda q, p, a: q.amin(0),
            "not weighted": lambda q, p, a: q.amin(0) - p,
            "bonus alone": lambda q, p, a: a * (q.amin(0) - p),
            "minus the probability": lambda q, p, a: q.amin(0) - a * p.exp(),
            "over the batch": lambda q, p, a: q.amin(0) - a * p.mean(),
            "values and indices": lambda q, p, a: q.min(dim=0) - a * p,
            "entry by entry": lambda q, p, a: min(q[0], q[1]) - a * p,
            "detach": lambda q, p, a: q.amin(0).detach() - a * p,
        },
    ),
    "target": (
        rnnsac.N_STEP_TARGET,
        [slow_target, recursive_target, lambda r, v, d, m, g, n: n_step_target(r, v, d, m, g, n) * m],
        {
            "past a terminal": lambda r, v, d, m, g, n: n_step_target(r, v, d & False, m, g, n),
            "last real step": ends_at(slice(None)),
            "goes on after": ends_at(slice(-1, None)),
            "follow a time limit": ends_at(slice(-1)),
            "write into": lambda r, v, d, m, g, n: n_step_target(r, v.masked_fill_(d, 0), d, m, g, n),
            "NaN": lambda r, v, d, m, g, n: n_step_target(r, v, d, m, g, n) / m,
            "wraps round": wraps_round,
            "into the padding": lambda r, v, d, m, g, n: n_step_target(r, v, d, m | True, g, n),
            "one step ahead": lambda r, v, d, m, g, n: r + g * ~d * v,
            "one too many": lambda r, v, d, m, g, n: n_step_target(r, v, d, m, g, n + 1),
            "once more than the last": lambda r, v, d, m, g, n: n_step_target(r, v / g, d, m, g, n),
            "shape": lambda r, v, d, m, g, n: r[:, 0],
        },
    ),
    "critic loss": (
        rnnsac.CRITIC_LOSS,
        [
            lambda q, y, m: errors(q, y)[:, m].mean(),
            lambda q, y, m: (errors(q, y) * m).sum() / (2 * m.sum()),
            lambda q, y, m: sum(torch.nn.functional.mse_loss(one[m], y[m].detach()) for one in q) / 2,
        ],
        {
            "both critics are wrong": lambda q, y, m: errors(q.mean(0), y)[m].mean(),
            "lower critic only": lambda q, y, m: errors(q.amin(0), y)[m].mean(),
            "first critic": lambda q, y, m: errors(q[0], y)[m].mean(),
            "can cancel": lambda q, y, m: (q - y.detach())[:, m].mean() ** 2,
            "Halving": lambda q, y, m: errors(q, y)[:, m].mean() / 2,
            "grows with the batch": lambda q, y, m: (errors(q, y) * m).sum(),
            "padding still counts": lambda q, y, m: errors(q, y).mean(),
            "divisor": lambda q, y, m: (errors(q, y) * m).mean(),
            "errors of both": lambda q, y, m: (errors(q, y) * m).sum() / m.sum(),
            "each window first": lambda q, y, m: ((errors(q, y) * m).sum(-1) / m.sum(-1)).mean(),
            "reaches the target": lambda q, y, m: ((q - y) ** 2)[:, m].mean(),
            "No gradient": lambda q, y, m: errors(q, y)[:, m].mean().item(),
        },
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_right_answers_pass_and_each_mistake_gets_its_own_message(name):
    exercise, right, wrong = ANSWERS[name]
    assert exercise.verdict(exercise.reference) is None
    assert [exercise.verdict(answer) for answer in right] == [None] * len(right)
    assert exercise.verdict(stub) == "Not started."
    verdicts = {part: exercise.verdict(answer) for part, answer in wrong.items()}
    assert {part: verdict for part, verdict in verdicts.items() if part not in (verdict or "")} == {}
    assert len(set(verdicts.values())) == len(wrong)


def test_a_gradient_that_misses_one_critic_is_refused():
    def second_detached(q):
        return torch.stack([q[0], q[1].detach()])

    assert "detach" in rnnsac.SOFT_VALUE.verdict(lambda q, p, a: second_detached(q).amin(0) - a * p)
    assert "detach" in rnnsac.CRITIC_LOSS.verdict(lambda q, y, m: errors(second_detached(q), y)[:, m].mean())


@pytest.mark.parametrize("sigma", [0.2, 0.9, 3.0])
def test_the_sliders_entropy_is_that_of_the_learners_log_probability(sigma):
    raw = sigma * torch.special.ndtri((torch.arange(20_000.0) + 0.5) / 20_000)[:, None]
    log_prob = squashed_log_prob(raw, torch.zeros(1), torch.tensor([math.log(sigma)]))
    assert squashed_entropy(sigma) == pytest.approx(-log_prob.mean().item(), abs=2e-3)


def test_the_squashed_entropy_peaks_where_the_lesson_says_and_below_the_uniforms():
    peak = max(np.linspace(0.2, 3, 281), key=squashed_entropy)
    assert round(peak, 1) == 0.9 and squashed_entropy(peak) < math.log(2)


def test_the_lesson_goes_on_after_a_stop_that_comes_before_the_first_checkpoint(ray_session, capsys):
    cells = nbformat.read(NOTEBOOKS / "02_rnnsac_mountaincar.ipynb", 4).cells
    answers = (rnnsac.SOFT_VALUE, rnnsac.N_STEP_TARGET, rnnsac.CRITIC_LOSS)
    lesson = {"seed": 0} | {one.reference.__name__: one.reference for one in answers}

    def run(part):
        (source,) = [cell.source for cell in cells if cell.cell_type == "code" and part in cell.source]
        exec(source, lesson)

    def stop(algo):
        raise KeyboardInterrupt

    run("rltutor.start()")
    run("RNNSACConfig()")
    algo, best = lesson["algo"], lesson["best"]
    rltutor.train(algo, until=stop, best_checkpoint=best.name, progress=False)
    run("from_checkpoint")
    assert "stopped before its first check" in capsys.readouterr().out and len(lesson["played"]) == 10
    lesson["restored"].stop()

    # What the lesson saved in place of a best checkpoint gives way when training goes on.
    rltutor.train(algo, iterations=1, best_checkpoint=best.name, progress=False)
    restored = type(algo).from_checkpoint(best.name)
    assert restored.iteration == algo.iteration
    restored.stop()
    algo.stop()
    best.cleanup()
