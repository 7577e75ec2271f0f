import pytest
import torch

from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import r2d2 as ex


def legal(q, mask):
    return q.masked_fill(~mask, -torch.inf)


def one_hot(q):
    return torch.nn.functional.one_hot(q.argmax(-1), q.shape[-1])


def explore(random=lambda m: m / m.sum(-1, keepdim=True), best=lambda q, m: one_hot(legal(q, m))):
    return lambda q, mask, epsilon: epsilon * random(mask) + (1 - epsilon) * best(q, mask)


def others_only(q, mask, epsilon):
    return torch.where(one_hot(legal(q, mask)) > 0, 1 - epsilon, epsilon * mask / (mask.sum(-1, True) - 1))


def next_value(choose=lambda online, target, m: legal(online, m), judge=lambda online, target: target):
    def value(online, target, mask):
        return (one_hot(choose(online, target, mask)) * judge(online, target)).sum(-1) * mask.any(-1)

    return value


def priority(size=torch.abs, top=lambda row, real: row[real].max(), mean=lambda row, real: row[real].mean()):
    def of(errors, valid, eta):
        rows = zip(size(errors), valid, strict=True)
        return torch.stack([eta * top(*row) + (1 - eta) * mean(*row) for row in rows])

    return of


def gap(scale=lambda q, other: q.max().abs(), power=0.5):
    def of(q, reference):
        pairs = zip(q, reference, strict=True)
        return torch.stack([((a - b) ** 2).sum(-1) ** power / scale(a, b) for a, b in pairs])

    return of


def stub(*arguments):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("exercise", "another_way"),
    [
        (ex.exploring, explore()),
        (ex.bootstrap, next_value()),
        (ex.priority, priority()),
        (ex.staleness, gap()),
    ],
)
def test_right_answers_pass_and_a_stub_does_not(exercise, another_way):
    assert exercise.verdict(exercise.reference) is None
    assert exercise.verdict(another_way) is None
    assert exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(
    ("exercise", "answer", "message"),
    [
        (ex.exploring, explore(random=lambda m: 1 / m.shape[-1]), "lands on illegal"),
        (ex.exploring, explore(random=lambda m: m / m.shape[-1]), "less than 1"),
        (ex.exploring, explore(random=lambda m: m / m.sum()), "all rows together"),
        (ex.exploring, explore(best=lambda q, m: one_hot(q)), "Mask before"),
        (ex.exploring, explore(best=lambda q, m: one_hot(q * m)), "negative"),
        (ex.exploring, explore(best=lambda q, m: q == legal(q, m).amax(-1, True)), "tie"),
        (ex.exploring, explore(best=lambda q, m: one_hot(q.masked_fill_(~m, -1e9))), "in place"),
        (ex.exploring, others_only, "best action too"),
        (ex.exploring, lambda q, m, e: explore()(q, m, 1 - e), "random share, not"),
        (ex.exploring, lambda *given: explore()(*given).numpy(), "tensor"),
        (ex.bootstrap, next_value(lambda o, t, m: o * m), "still there"),
        (ex.bootstrap, next_value(lambda o, t, m: o), "no part"),
        (ex.bootstrap, next_value(lambda o, t, m: legal(o, ~m)), "wrong way round"),
        (ex.bootstrap, next_value(lambda o, t, m: legal(t, m)), "target network both"),
        (ex.bootstrap, next_value(judge=lambda o, t: o), "online network both"),
        (ex.bootstrap, next_value(lambda o, t, m: torch.where(m, o, -10)), "low enough"),
        (ex.bootstrap, next_value(lambda o, t, m: o.masked_fill_(~m, -1e9)), "in place"),
        (ex.priority, priority(top=lambda r, _: r.max(), mean=lambda r, _: r.mean()), "in your priority"),
        (ex.bootstrap, lambda *given: next_value()(*given).numpy(), "tensor"),
        (ex.bootstrap, lambda o, t, m: (one_hot(legal(o, m)) * t).sum(-1), "worth 0"),
        (ex.priority, priority(mean=lambda r, _: r.mean()), "in your mean"),
        (ex.staleness, lambda q, r: (q - r).abs().sum(-1) / q.amax((1, 2)).abs()[:, None], "Square the"),
        (ex.priority, priority(top=lambda r, _: r.max()), "in your maximum"),
        (ex.priority, priority(mean=lambda r, real: (r * real).mean()), "window's length"),
        (ex.priority, priority(size=torch.clone), "absolute"),
        (ex.priority, lambda e, v, eta: priority()(e, v, 1 - eta), "goes with the maximum"),
        (ex.priority, lambda *given: priority()(*given).numpy(), "tensor"),
        (ex.staleness, gap(lambda q, _: q.amax(-1).abs()), "each step's"),
        (ex.staleness, lambda q, other: (q - other).norm(dim=-1) / q.max(), "all windows"),
        (ex.staleness, gap(lambda q, _: q.abs().max()), "maximum first"),
        (ex.staleness, gap(lambda q, _: q.max()), "negative distance"),
        (ex.staleness, gap(power=1), "square root"),
        (ex.staleness, gap(lambda _, other: other.max().abs()), "not from the reference"),
    ],
)
def test_each_mistake_gets_its_own_message(exercise, answer, message):
    assert message in exercise.verdict(answer)


def choosers(masked):
    """Both exercises that pick a best legal action, each with an answer that masks in this way."""
    return [
        (ex.exploring, explore(best=lambda q, m: one_hot(masked(q, m)))),
        (ex.bootstrap, next_value(lambda online, target, m: masked(online, m))),
    ]


@pytest.mark.parametrize(
    "masked",
    [
        lambda q, m: q.masked_fill(~m, -1e9),
        lambda q, m: q.masked_fill(~m, -1e8),
        lambda q, m: torch.where(m, q, torch.finfo(q.dtype).min),
        lambda q, m: torch.where(m, q, q.min() - 1),
        lambda q, m: q + m.float().log(),
        lambda q, m: q - 1e9 * ~m,
        lambda q, m: (q - q.min() + 1) * m,
    ],
)
def test_any_sound_way_to_mask_passes(masked):
    assert [exercise.verdict(answer) for exercise, answer in choosers(masked)] == [None, None]


@pytest.mark.parametrize(
    ("masked", "message"),
    [
        (lambda q, m: (q - q.min()) * m, "the two tie"),
        (lambda q, m: (q - q.amin(-1, keepdim=True)) * m, "the two tie"),
        (lambda q, m: torch.where(m, q, q.min()), "the two tie"),
        (lambda q, m: (q + 100) * m, "low enough"),
        (lambda q, m: q.masked_fill(~m, -100), "low enough"),
        (lambda q, m: q.masked_fill(~m, -1e4), "low enough"),
        (lambda q, m: q.exp() * m, "low enough"),
        (lambda q, m: q - 1000 * ~m, "high enough"),
        (lambda q, m: q.softmax(-1) * m, "high enough"),
    ],
)
def test_a_mask_that_holds_only_for_some_values_is_refused(masked, message):
    for exercise, answer in choosers(masked):
        assert message in exercise.verdict(answer)


def test_a_greedy_share_may_be_split_between_ties():
    def shared(q, mask):
        best = legal(q, mask) == legal(q, mask).amax(-1, keepdim=True)
        return best / best.sum(-1, keepdim=True)

    assert ex.exploring.verdict(explore(best=shared)) is None
