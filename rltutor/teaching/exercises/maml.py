"""The exercises of lesson 01."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltutor.losses.meta import inner_objective, inner_step, outer_objective
from rltutor.teaching.exercise import Exercise, Mistake, expect

Answer = Callable[..., Any]


def adaptation_gap(returns: np.ndarray) -> float:
    """What choosing a policy for each task gains over one for all. `returns` is `[policies, tasks]`."""
    return returns.max(axis=0).mean() - returns.mean(axis=1).max()


def _test_gap(answer: Answer) -> None:
    returns = np.array([[200.0, 10.0, 30.0], [20.0, 180.0, 70.0]])
    best_each, best_single = returns.max(axis=0).mean(), returns.mean(axis=1).max()
    mistakes = {
        "The sign is the wrong way round: choosing for each task can only help.": best_single - best_each,
        "You compare with the average policy. Compare with the best single one.": best_each - returns.mean(),
        "The axes are swapped: a row is a policy, and a column is a task.": adaptation_gap(returns.T),
        "You take the best entry of the table. Take each task's best, and average those.": 200 - best_single,
        "That is the first term alone. Subtract the best single policy's mean.": best_each,
        "You sum over tasks, so the gap would grow with their number. Average.": 3
        * (best_each - best_single),
        "You compare with the worst single policy. Take the one whose mean is highest.": (
            best_each - returns.mean(axis=1).min()
        ),
    }
    expect(answer(returns.copy()), 60.0, mistakes=mistakes, case=f"For {returns.tolist()}")
    expect(
        answer(np.array([[5.0, 9.0], [4.0, 1.0], [0.0, 2.0]])), 0.0, case="With one policy best everywhere"
    )
    costs = np.array([[-1.0, -9.0], [-7.0, -2.0], [-4.0, -3.5]])
    expect(answer(costs.copy()), 2.25, case=f"For {costs.tolist()}")


def _two_tasks() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Ratios on both sides of the clip, advantages of both signs, and padding that is not zero.

    Clipping raises the first task's mean and lowers the second's, so the smaller of the two means is neither
    the clipped nor the plain objective.
    """
    old_logp = torch.tensor([[-1.0, -0.7, -1.5, -0.4], [-0.9, -1.2, -2.0, -1.0]])
    ratio = torch.tensor([[1.6, 1.5, 0.5, 0.4], [1.1, 2.0, 3.0, 0.9]])
    advantages = torch.tensor([[1.0, -4.0, 0.5, -1.5], [-1.0, 3.0, 7.0, 5.0]])
    valid = torch.tensor([[True, True, True, True], [True, True, False, False]])
    return (old_logp + ratio.log()).requires_grad_(), old_logp, advantages, valid


def _mean(terms: Tensor, valid: Tensor) -> Tensor:
    return (terms * valid).sum(dim=1) / valid.sum(dim=1)


def _expect_objective(got: Any, logp: Tensor, terms: Tensor, valid: Tensor, wrong: dict[str, Tensor]) -> None:
    """Check that `got` is each task's mean of `terms`, and that it has their gradient.

    `wrong` holds what each likely mistake gives: its terms, or its result for each task.
    """
    if isinstance(got, list | tuple):
        raise Mistake("Return one tensor, not a list. `torch.stack` joins them and keeps the gradient.")
    want = _mean(terms, valid)
    mistakes = {message: _mean(x, valid) if x.ndim == 2 else x for message, x in wrong.items()} | {
        "This is a loss. Return the objective, which the step goes up.": -want,
        "Padding counts in your mean. Use `valid` in the sum and in the divisor.": terms.mean(dim=1),
        "Padding is in your sum. Multiply by `valid` first.": terms.sum(dim=1) / valid.sum(dim=1),
        "You divide by the padded length. Divide by each task's own steps.": (terms * valid).mean(dim=1),
        "You sum over steps, so longer episodes would take larger steps. Average.": (terms * valid).sum(
            dim=1
        ),
        "You pool the tasks. Return one number for each.": (terms * valid).sum() / valid.sum(),
        "You average over tasks. Return one number for each.": want.mean(),
    }
    expect(got, want, mistakes=mistakes, case="For two tasks of four and two steps")
    if not isinstance(got, Tensor) or not got.requires_grad:
        raise Mistake(
            "The values are right, but no gradient reaches `logp`. Stay in torch, and do not detach."
        )
    yours, right = (torch.autograd.grad(x.sum(), logp, retain_graph=True)[0] for x in (got, want))
    expect(yours, right, case="As the gradient with respect to `logp`")


def _test_inner_objective(answer: Answer) -> None:
    logp, old_logp, advantages, valid = _two_tasks()
    wrong_terms = {
        "`logp * advantages` has the right slope but the wrong curvature. Use the ratio.": logp * advantages,
        "That is the log of the ratio. Take `exp` of it.": (logp - old_logp) * advantages,
        "You divide log-probabilities. The ratio is `exp` of their difference.": logp / old_logp * advantages,
        "The ratio is upside down: new over old.": (old_logp - logp).exp() * advantages,
        "Your ratio is always 1. Compare `logp` with `old_logp`.": advantages,
        "That is the new probability alone. Divide it by the old one.": logp.exp() * advantages,
        "The advantages are missing. Multiply each ratio by its own.": (logp - old_logp).exp(),
    }
    terms = (logp - old_logp).exp() * advantages
    got = answer(logp, old_logp, advantages.clone(), valid.clone())
    _expect_objective(got, logp, terms, valid, wrong_terms)
    (slope,) = torch.autograd.grad(got.sum(), logp, create_graph=True)
    bend = torch.autograd.grad(slope.sum(), logp, allow_unused=True)[0] if slope.requires_grad else None
    if bend is None or not torch.allclose(bend, slope, atol=1e-4):  # exp is its own derivative.
        raise Mistake("The value and the slope are right, but not the second derivative. Detach nothing.")


def _test_outer_objective(answer: Answer) -> None:
    logp, old_logp, advantages, valid = _two_tasks()
    ratio = (logp - old_logp).exp()
    for clip in (0.3, 0.05):
        clipped = ratio.clamp(1 - clip, 1 + clip)
        plain, capped = ratio * advantages, clipped * advantages
        wrong_terms = {
            "Nothing is clipped.": plain,
            "Clip the ratio round 1, not round 0.": torch.minimum(
                plain, ratio.clamp(-clip, clip) * advantages
            ),
            "Clipping alone also hides moves that do harm. Take the smaller of both terms.": capped,
            "You take the larger term. The objective is the cautious one.": torch.maximum(plain, capped),
            "Multiply by the advantage before the minimum: a negative one swaps the order.": (
                torch.minimum(ratio, clipped) * advantages
            ),
            "You take the smaller of two means. Take the minimum at each step, and then average.": (
                torch.minimum(_mean(plain, valid), _mean(capped, valid))
            ),
            "You clip only from above. Clip at `1 - clip` too.": (
                torch.minimum(plain, ratio.clamp(max=1 + clip) * advantages)
            ),
            "You clip the product. Clip the ratio, and then multiply by the advantage.": (
                torch.minimum(plain, plain.clamp(1 - clip, 1 + clip))
            ),
        } | {
            f"You always clip at {fixed}. Use the argument `clip`.": (
                torch.minimum(plain, ratio.clamp(1 - fixed, 1 + fixed) * advantages)
            )
            for fixed in (0.2, 0.3)
        }
        got = answer(logp, old_logp, advantages.clone(), valid.clone(), clip)
        _expect_objective(got, logp, torch.minimum(plain, capped), valid, wrong_terms)


def _test_inner_step(answer: Answer) -> None:
    start = torch.tensor([1.0, 2.0], requires_grad=True)
    weights = {"a": start * 1, "b": torch.tensor([3.0, 3.0], requires_grad=True)}
    adapted = answer(dict(weights), weights["a"] ** 3 + 2 * weights["b"], 0.1)
    if not isinstance(adapted, dict) or set(adapted) != set(weights):
        raise Mistake("Return a dict with the names of `weights`.")
    mistakes = {
        "The step goes downhill. An objective is climbed.": [[0.7, 0.8], [2.8, 2.8]],
        "Averaging over tasks shrinks each task's step. Sum them.": [[1.15, 2.6], [3.1, 3.1]],
    }
    expect(torch.stack([adapted["a"], adapted["b"]]), [[1.3, 3.2], [3.2, 3.2]], mistakes=mistakes)
    if not adapted["a"].requires_grad:
        raise Mistake("The new weights are cut off from the old, so the outer step would have no gradient.")
    silent = (
        "The bug is still there. The new weights are right, but autograd misjudges how far they would "
        "move if the old ones did."
    )
    slope = torch.autograd.grad(adapted["a"].sum(), start)[0]
    expect(slope, [1.6, 2.2], mistakes={silent: [1.0, 1.0]}, case="As the slope of the new weights")
    _test_repeated_steps(answer)


def _test_repeated_steps(answer: Answer) -> None:
    """The learner steps from the same weights again and again, and differentiates through each step."""
    start = torch.zeros(2, requires_grad=True)
    piled_up = {"`backward()` adds to `.grad`, so a second call steps twice as far. Use `grad`.": [0.2, 0.2]}
    for _ in range(2):
        adapted = answer({"a": start}, start.exp(), 0.1)["a"]
        expect(adapted, [0.1, 0.1], mistakes=piled_up, case="For `exp` at 0, and a step size of 0.1")
        try:
            torch.autograd.grad(adapted.sum(), start)
        except RuntimeError as error:
            raise Mistake("The outer step needs this graph again. Remove `retain_graph=False`.") from error


GAP = Exercise(
    adaptation_gap,
    _test_gap,
    [
        "Both terms take a maximum over policies and a mean over tasks. Only the order differs.",
        "`returns.max(axis=0)` is each task's best, and `returns.mean(axis=1)` each policy's average.",
    ],
)
INNER_OBJECTIVE = Exercise(
    inner_objective,
    _test_inner_objective,
    [
        "A ratio of probabilities is `exp` of a difference of log-probabilities.",
        "Multiply by `valid`, sum over `dim=1`, and divide by `valid.sum(dim=1)`.",
    ],
)
INNER_STEP = Exercise(
    inner_step,
    _test_inner_step,
    [
        "Print `gradients[0].requires_grad`. What does the outer gradient need it to be?",
        "The gradient is treated as a constant, which makes this first-order MAML.",
        "`retain_graph` keeps the old graph alive. Another option of `autograd.grad` records a new one.",
    ],
)
OUTER_OBJECTIVE = Exercise(
    outer_objective,
    _test_outer_objective,
    [
        "Start from your inner objective. Only the term inside the mean changes.",
        "You need `ratio.clamp(low, high)` and `torch.minimum`.",
    ],
)
