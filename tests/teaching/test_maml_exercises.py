import warnings

import pytest
import torch

from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import maml as ex


def mean(terms, valid):
    return torch.stack([row[real].mean() for row, real in zip(terms, valid, strict=True)])


def inner(term=lambda new, old, a: (new - old).exp() * a, reduce=mean):
    return lambda new, old, a, valid: reduce(term(new, old, a), valid)


def outer(term):
    def objective(new, old, a, valid, clip):
        ratio = (new - old).exp()
        return mean(term(ratio, ratio.clamp(1 - clip, 1 + clip), a), valid)

    return objective


def smaller_mean(new, old, a, valid, clip):
    ratio = (new - old).exp()
    return torch.minimum(mean(ratio * a, valid), mean(ratio.clamp(1 - clip, 1 + clip) * a, valid))


def straight_line(new, old, a):
    return (new - old).exp().detach() * (1 + new - new.detach()) * a


def step(total=torch.sum, update=lambda w, change: w + change, **options):
    def take(weights, objective, lr):
        gradients = torch.autograd.grad(total(objective), weights.values(), **options)
        return {name: update(weights[name], lr * g) for name, g in zip(weights, gradients, strict=True)}

    return take


def step_by_backward(weights, objective, lr):
    with warnings.catch_warnings(action="ignore"):
        objective.sum().backward(create_graph=True, inputs=list(weights.values()))
    return {name: w + lr * w.grad for name, w in weights.items()}


def stub(*arguments):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("exercise", "another_way"),
    [
        (ex.GAP, lambda r: min((r.max(0) - row).mean() for row in r)),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: new.exp() / old.exp() * a)),
        (ex.INNER_OBJECTIVE, lambda new, old, a, v: ((new - old).exp() * a.mul_(v)).sum(1) / v.sum(1)),
        (ex.GAP, lambda r: float(sum(map(max, r.T)) - max(map(sum, r))) / r.shape[1]),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: t.masked_fill(~v, torch.nan).nanmean(1))),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: (new.double() - old.detach()).exp() * a)),
        (ex.INNER_STEP, step(lambda j: j.mean() * len(j), create_graph=True)),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: -torch.maximum(-a * r, -a * c))),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: torch.stack([r * a, c * a]).min(0).values)),
        (ex.INNER_STEP, step(create_graph=True, retain_graph=True)),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: a * torch.where(a > 0, r.minimum(c), r.maximum(c)))),
    ],
)
def test_right_answers_pass_and_a_stub_does_not(exercise, another_way):
    assert exercise.verdict(exercise.reference) is None
    assert exercise.verdict(another_way) is None
    assert exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(
    ("exercise", "answer", "message"),
    [
        (ex.GAP, lambda r: r.mean(1).max() - r.max(0).mean(), "sign"),
        (ex.GAP, lambda r: r.max(0).mean() - r.mean(), "average policy"),
        (ex.GAP, lambda r: r.max(1).mean() - r.mean(0).max(), "axes"),
        (ex.GAP, lambda r: r.max() - r.mean(1).max(), "best entry"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: new * a), "curvature"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: (new - old) * a), "log of the ratio"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: new / old * a), "divide log"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: (old - new).exp() * a), "upside down"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: -mean(t, v)), "a loss"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: t.mean(1)), "Padding counts"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: (t * v).mean(1)), "padded length"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: (t * v).sum(1)), "sum over steps"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: t[v].mean()), "pool"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: mean(t, v).mean()), "average over tasks"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: mean(t, v).detach()), "no gradient"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: t.sum(1) / v.sum(1)), "in your sum"),
        (ex.INNER_OBJECTIVE, inner(reduce=lambda t, v: list(mean(t, v))), "torch.stack"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: torch.minimum(r * a, r.clamp(-0.3, 0.3) * a)), "round 1"),
        (ex.INNER_STEP, step(retain_graph=True), "autograd misjudges"),
        (ex.INNER_STEP, step(), "autograd misjudges"),
        (ex.INNER_STEP, step(create_graph=True, retain_graph=False), "needs this graph again"),
        (ex.INNER_STEP, step_by_backward, "twice as far"),
        (ex.GAP, lambda r: round(r.max(0).mean() - r.mean(1).max()), "2.25"),
        (ex.INNER_STEP, step(torch.mean, create_graph=True), "Sum them"),
        (ex.INNER_STEP, step(update=lambda w, change: w - change, create_graph=True), "downhill"),
        (ex.INNER_STEP, step(update=lambda w, change: (w + change).detach()), "cut off"),
        (ex.INNER_STEP, lambda weights, objective, lr: list(weights.values()), "Return a dict"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: r * a), "Nothing is clipped"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: c * a), "Clipping alone"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: torch.maximum(r * a, c * a)), "larger term"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: torch.minimum(r, c) * a), "before the minimum"),
        (ex.OUTER_OBJECTIVE, smaller_mean, "smaller of two means"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: torch.minimum(r * a, r.minimum(c) * a)), "from above"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: (r * a).minimum((r * a).clamp(0.7, 1.3))), "the product"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: (r * a).minimum(r.clamp(0.7, 1.3) * a)), "clip at 0.3"),
        (ex.OUTER_OBJECTIVE, outer(lambda r, c, a: (r * a).minimum(r.clamp(0.8, 1.2) * a)), "clip at 0.2"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: (new - new.detach()).exp() * a), "always 1"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: new.exp() * a), "new probability alone"),
        (ex.INNER_OBJECTIVE, inner(lambda new, old, a: (new - old).exp()), "advantages are missing"),
        (ex.INNER_OBJECTIVE, inner(straight_line), "second derivative"),
        (ex.GAP, lambda r: r.max(0).mean(), "first term alone"),
        (ex.GAP, lambda r: r.max(0).sum() - r.sum(1).max(), "sum over tasks"),
        (ex.GAP, lambda r: (r.max(0) - r).mean(1).max(), "worst single"),
        (ex.GAP, lambda r: r.max(0, initial=0).mean() - r.mean(1).max(initial=0), "the answer is"),
    ],
)
def test_each_mistake_is_named(exercise, answer, message):
    assert message in exercise.verdict(answer)
