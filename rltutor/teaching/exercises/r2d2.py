"""The exercises of lesson 07."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltutor.losses.masking import mask_logits
from rltutor.losses.q_learning import double_q_value, epsilon_greedy, window_priority
from rltutor.teaching.exercise import Exercise, Mistake, expect

Answer = Callable[..., Any]
_TOO_LOW = (
    "An illegal action still wins when the legal values are low enough. A fixed fill or shift, such as 100, "
    "is too small for some env. Fill in `-torch.inf`."
)


def discrepancy(q: Tensor, q_reference: Tensor) -> Tensor:
    """`[B, T]`: the distance between two sets of Q-values, as a share of each window's largest in `q`."""
    return (q - q_reference).norm(dim=-1) / q.amax(dim=(1, 2)).abs()[:, None]


def _test_best_legal(choose: Callable[[Tensor, Tensor], Any]) -> None:
    """`choose(q, mask)` gives the index of the best legal action, for values that defeat a near miss."""
    traps = {
        "An illegal action wins when the only legal one has the lowest value. If you shift the values and "
        "multiply by the mask, or fill in their minimum, the two tie. Fill in `-torch.inf`.": (
            [3.0, 2.0, -1.0, 4.0],
            [0, 0, 1, 0],
        ),
        _TOO_LOW: ([-3e6, -2e6, -1e6, -4e6], [0, 1, 1, 0]),
        "An illegal action still wins when its value is high enough. Replace that value with `-torch.inf`, "
        "so that its size plays no part.": ([1e7, -1e3, 1e3, 0.0], [0, 1, 1, 0]),
    }
    for message, (q, mask) in traps.items():
        if choose(torch.tensor([[q]]), torch.tensor([[mask]]).bool()) != 2:
            raise Mistake(message)


def _test_epsilon_greedy(answer: Answer) -> None:
    q = torch.tensor([[[9.0, 1.0, 2.0, 0.5]], [[-3.0, 5.0, -1.0, -2.0]]])
    mask = torch.tensor([[[False, True, True, True]], [[True, False, False, True]]])
    epsilon = torch.tensor([[[0.3]], [[0.5]]])
    uniform, greedy = mask / mask.sum(-1, keepdim=True), epsilon_greedy(q, mask, 0 * epsilon)

    def mix(explore: Tensor = uniform, exploit: Tensor = greedy) -> Tensor:
        return epsilon * explore + (1 - epsilon) * exploit

    def best_of(values: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(values.argmax(-1), 4)

    mistakes = {
        "Your random share lands on illegal actions too.": mix(explore=torch.tensor(0.25)),
        "Your rows add up to less than 1. Divide by the number of legal actions.": mix(explore=mask / 4),
        "You count the legal actions of all rows together.": mix(explore=mask / mask.sum()),
        "Your greedy action can be illegal. Mask before the argmax.": mix(exploit=best_of(q)),
        "Your greedy action is illegal when all legal values are negative.": mix(exploit=best_of(q * mask)),
        "The random draw can land on the best action too.": torch.where(
            greedy > 0, 1 - epsilon, epsilon * mask / (mask.sum(-1, keepdim=True) - 1)
        ),
        "`epsilon` is the random share, not the greedy one.": epsilon_greedy(q, mask, 1 - epsilon),
    }
    given = q.clone()
    got = answer(given, mask.clone(), epsilon.clone())
    expect(got, mix(), mistakes=mistakes, case="For two drones")
    if not isinstance(got, Tensor) or got.dtype != q.dtype:
        raise Mistake("The numbers are right. Return them as a float32 tensor.")
    if not torch.equal(given, q):
        raise Mistake("You change `q` in place. Leave it as it is.")
    tied = answer(torch.zeros(1, 1, 3), torch.ones(1, 1, 3, dtype=torch.bool), torch.zeros(1, 1, 1))
    if abs(float(tied.sum()) - 1) > 1e-4:
        raise Mistake("When two values tie, your probabilities add up to more than 1. `argmax` picks one.")
    _test_best_legal(lambda q, mask: _certain_of(answer(q, mask, torch.zeros(1, 1, 1))))


def _certain_of(probabilities: Tensor) -> int | None:
    return int(probabilities.argmax()) if probabilities.max() > 0.999 else None


def _test_next_value(answer: Answer) -> None:
    online = torch.tensor([[[9.0, 1.0, 2.0], [4.0, -1.0, -2.0]], [[-30.0, -20.0, 7.0], [1.0, 2.0, 3.0]]])
    target = torch.tensor([[[8.0, 6.0, 3.0], [5.0, -4.0, -0.5]], [[-1.5, -7.0, 2.5], [1.0, 1.0, 1.0]]])
    mask = torch.tensor([[[0, 1, 1], [0, 1, 1]], [[1, 1, 0], [0, 0, 0]]]).bool()

    def valued(chooser: Tensor, judge: Tensor = target) -> Tensor:
        return judge.gather(-1, chooser.argmax(-1, keepdim=True))[..., 0] * mask.any(-1)

    mistakes = {
        "The bug is still there. Some next states get the wrong value, and some the right one.": valued(
            online * mask
        ),
        "An illegal action wins, so the mask plays no part in the choice, or is the wrong way round. It is "
        "True where an action is legal.": valued(online),
        "Your target network both chooses and judges. The online network chooses.": valued(
            mask_logits(target, mask)
        ),
        "Your online network both chooses and judges. The target network judges.": valued(
            mask_logits(online, mask), online
        ),
        _TOO_LOW: valued(online.masked_fill(~mask, -10)),
        "A state with no legal action must be worth 0. Keep the last line.": double_q_value(
            online, target, mask | ~mask.any(-1, keepdim=True)
        ),
    }
    given = online.clone()
    got = answer(given, target.clone(), mask.clone())
    expect(got, double_q_value(online, target, mask), mistakes=mistakes, case="For four next states")
    if not torch.equal(given, online):
        raise Mistake("You change `q_online` in place, and the loss still needs it. Make a new tensor.")
    if not isinstance(got, Tensor):
        raise Mistake("The numbers are right. Return them as a tensor.")
    _test_best_legal(lambda q, mask: answer(q, torch.arange(4.0).view(1, 1, 4), mask))


def _test_priority(answer: Answer) -> None:
    errors = torch.tensor([[1.0, -4.0, 2.0, 0.5], [-1.0, 0.2, 9.0, 9.0]])
    valid = torch.tensor([[True] * 4, [True, True, False, False]])
    size, count = errors.abs() * valid, valid.sum(-1)
    for eta in (0.9, 0.3):

        def mix(largest: Tensor, mean: Tensor, eta: float = eta) -> Tensor:
            return eta * largest + (1 - eta) * mean

        top, mean, signed = size.amax(-1), size.sum(-1) / count, errors * valid
        mistakes = {
            "Padding takes part in your priority.": mix(errors.abs().amax(-1), errors.abs().mean(-1)),
            "Padding takes part in your maximum.": mix(errors.abs().amax(-1), mean),
            "Padding takes part in your mean.": mix(top, errors.abs().mean(-1)),
            "Your mean divides by the window's length. Divide by its real steps.": mix(top, size.mean(-1)),
            "A negative error is as much of a surprise. Take absolute values.": mix(
                signed.amax(-1), signed.sum(-1) / count
            ),
            "`eta` goes with the maximum, and `1 - eta` with the mean.": mix(mean, top),
        }
        got = answer(errors.clone(), valid.clone(), eta)
        expect(got, mix(top, mean), mistakes=mistakes, case=f"For two windows and eta = {eta}")
        if not isinstance(got, Tensor):
            raise Mistake("The numbers are right. Return them as a tensor.")


def _test_discrepancy(answer: Answer) -> None:
    q = torch.tensor([[[1.0, 2.0], [4.0, -6.0], [0.0, 1.0]], [[-2.0, -3.0], [-5.0, -4.0], [-9.0, -8.0]]])
    gaps = torch.tensor([[[3.0, 4.0], [0.0, 1.0], [1.0, 1.0]], [[1.0, 0.0], [-6.0, 8.0], [0.0, 0.0]]])
    distance, scale = gaps.norm(dim=-1), torch.tensor([[4.0], [2.0]])
    mistakes = {
        "You divide by each step's largest value. Take the largest of the whole window.": distance
        / q.amax(-1).abs(),
        "You divide by the largest value of all windows. Each has its own.": distance / 4,
        "Take the maximum first, and then its absolute value.": distance / torch.tensor([[6.0], [9.0]]),
        "A window of negative values gets a negative distance. Divide by the absolute value.": distance
        / torch.tensor([[4.0], [-2.0]]),
        "The distance is the square root of the summed squares.": distance**2 / scale,
        "Square the differences before you add them, and then take the root.": gaps.abs().sum(-1) / scale,
        "The scale comes from `q`, not from the reference.": discrepancy(q + gaps, q),
    }
    expect(answer(q.clone(), q + gaps), distance / scale, mistakes=mistakes, case="For two windows")


exploring = Exercise(
    epsilon_greedy,
    _test_epsilon_greedy,
    [
        "Mix two distributions: one is even over the legal actions, and one is certain of the best.",
        "For the best, use `masked_fill(~mask, -torch.inf)`, then take `argmax(-1)`.",
        "`torch.nn.functional.one_hot(best, q.shape[-1])` turns that index into a distribution.",
    ],
)
bootstrap = Exercise(
    double_q_value,
    _test_next_value,
    [
        "Work one state by hand: the values are 4, -1 and -2, and the first action is illegal.",
        "Multiplying makes an illegal value 0, which beats every negative one. Use `masked_fill`.",
    ],
)
priority = Exercise(
    window_priority,
    _test_priority,
    [
        "Begin with the absolute errors, and set the padding among them to 0.",
        "`.amax(-1)` is each row's largest entry. For the mean, divide each row's sum by `valid.sum(-1)`.",
    ],
)
staleness = Exercise(
    discrepancy,
    _test_discrepancy,
    [
        "`(q - q_reference).norm(dim=-1)` is the top of the fraction, and is `[B, T]`.",
        "`q.amax(dim=(1, 2))` is `[B]`. Give it an axis with `[:, None]` before you divide.",
    ],
)
