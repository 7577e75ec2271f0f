"""The exercises of lesson 02."""

from collections.abc import Callable
from typing import Any

import torch

from rltutor.losses.returns import n_step_target
from rltutor.losses.sac import critic_loss, soft_value
from rltutor.modules.noise import drift
from rltutor.teaching.exercise import Exercise, Mistake, expect


def _test_drift(answer: Callable[..., Any]) -> None:
    # With two axes, as `pink_step` calls it.
    noise, keep, fresh = (
        torch.tensor([[2.0, -1.0, 1.0], [0.5, 1.5, -3.0]]),
        torch.tensor([[0.6, 0.8, 0.0], [0.28, 0.96, 0.5]]),
        torch.tensor([[1.0, 3.0, -2.0], [-1.0, 2.0, 0.5]]),
    )
    kept = keep * noise
    mistakes = {
        "A weighted average shrinks the noise: it is the squares of the weights that must add up to 1.": kept
        + (1 - keep) * fresh,
        "Adding all of the fresh noise makes the variance grow. Scale it down.": kept + fresh,
        "`1 - keep**2` is the variance to add. The weight is its square root.": kept + (1 - keep**2) * fresh,
        "The old noise brings a variance of `keep**2`, not of `keep`.": kept + (1 - keep).sqrt() * fresh,
        "You have swapped the two. `keep` is the weight of the old noise.": drift(fresh, keep, noise),
        "The variance is 1, but the old noise must have the weight `keep`, not its square root.": drift(
            noise, keep.sqrt(), fresh
        ),
        "The variance is 1, but dividing the sum changes the old noise's weight. Scale only `fresh`.": (
            kept + (1 - keep) * fresh
        )
        / torch.hypot(keep, 1 - keep),
    }
    try:
        got, again = (answer(noise.clone(), keep.clone(), fresh.clone()) for _ in range(2))
    except (TypeError, ValueError) as error:
        if "Python scalars" in str(error):
            raise Mistake("`keep` holds several numbers, and `math.sqrt` takes one. Use `** 0.5`.") from None
        raise
    if isinstance(got, torch.Tensor) and not torch.allclose(got, again, equal_nan=True):
        raise Mistake("You draw random numbers of your own. `fresh` is the new noise, already drawn.")
    expect(got, drift(noise, keep, fresh), mistakes=mistakes)
    if not isinstance(got, torch.Tensor):
        raise Mistake("The values are right, but the next step needs them as a torch tensor.")


def _test_soft_value(answer: Callable[..., Any]) -> None:
    # In the learner's own shape, [2, B, T, N], with each critic the lower one somewhere.
    q, log_prob = torch.randn(2, 3, 4, 2, requires_grad=True), torch.randn(3, 4, 2, requires_grad=True)
    low, bonus = q.amin(0), -0.5 * log_prob
    mistakes = {
        "You take the higher critic. The lower one guards against lucky errors.": q.amax(0) + bonus,
        "You average the critics. Take the lower one.": q.mean(0) + bonus,
        "You use one critic only. Take the lower of the two.": q[0] + bonus,
        "You take one minimum over everything. Take it for each action, over the first axis.": q.min()
        + bonus,
        "Your bonus has the wrong sign: an unlikely action has a negative `log_prob`, and should gain.": low
        - bonus,
        "The entropy bonus is missing.": low,
        "The bonus is not weighted by `alpha`.": low - log_prob,
        "`alpha` weights the bonus alone, and not the critics' value.": 0.5 * (low - log_prob),
        "The bonus is minus the logarithm of the probability, not minus the probability.": low
        - 0.5 * log_prob.exp(),
        "You average the bonus over the batch. Each action has its own.": low + bonus.mean(),
    }
    try:
        got = answer(q, log_prob, torch.tensor(0.5))
    except (TypeError, RuntimeError) as error:
        if "return_types" in str(error):
            raise Mistake("`q.min(0)` returns values and indices. Use its `.values`.") from None
        if "Boolean value" in str(error):
            raise Mistake(
                "Python's `min` cannot compare tensors entry by entry. `torch.minimum` can."
            ) from None
        raise
    expect(got, low + bonus, mistakes=mistakes)
    if not all(_same_gradient(got, low + bonus, source) for source in (q, log_prob)):
        raise Mistake("The actor learns from the gradient of this value, so do not detach either part.")


def _test_target(answer: Callable[..., Any]) -> None:
    # Windows that are in mid-episode, terminate early, meet a time limit, and terminate on their last step.
    rewards = torch.tensor([[1, 2, 4, 3], [1, 5, 5, 5], [2, 1, 7, 7], [-1, 3, -2, 9]]).float()
    values = torch.tensor([[10, 20, 40, 8], [6, 30, 30, 30], [4, 12, 16, 16], [-5, 14, -9, 50]]).float()
    terminated = torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1]]).bool()
    valid = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]).bool()
    last = valid & ~torch.cat([valid[:, 1:], torch.zeros(4, 1).bool()], dim=1)
    edge = torch.arange(4) == 3
    for gamma, n in ((0.5, 1), (0.5, 3), (0.9, 2)):

        def target(
            ends: torch.Tensor = terminated, real: torch.Tensor = valid, gamma: float = gamma, n: int = n
        ) -> Any:
            return n_step_target(rewards, values, ends, real, gamma, n)[valid]

        wrapped = rewards + gamma * ~terminated * values
        for _ in range(n - 1):
            wrapped = rewards + gamma * ~terminated * wrapped.roll(-1, 1).where(valid.roll(-1, 1), values)
        mistakes = {
            "`roll` wraps round: nothing follows a window's last column, not its first.": wrapped[valid],
            "Your target bootstraps past a terminal step, which nothing follows.": target(
                ends=torch.zeros_like(terminated)
            ),
            "Only `terminated` stops the bootstrap, but you stop at any last real step.": target(
                ends=terminated | last
            ),
            "The episode goes on after a window's last column, so bootstrap there too.": target(
                ends=terminated | edge
            ),
            "Padding can follow a time limit, which is no terminal state. Bootstrap there too.": target(
                ends=terminated | (last & ~edge)
            ),
            "Your sum runs on into the padding. Stop at the last valid step, and bootstrap there.": target(
                real=torch.ones_like(valid)
            ),
            "Your target looks one step ahead, whatever `n` is.": target(n=1),
            "Your target holds `n + 1` rewards, one too many.": target(n=n + 1),
            "The value that you bootstrap from must be discounted once more than the last reward.": (
                n_step_target(rewards, values / gamma, terminated, valid, gamma, n)[valid]
            ),
        }
        inputs = (rewards, values, terminated, valid)
        given = [tensor.clone() for tensor in inputs]
        got = answer(*given, gamma, n)
        if not all(map(torch.equal, given, inputs)):
            raise Mistake("You write into an argument, which the loss still needs. Work on a `.clone()`.")
        if not isinstance(got, torch.Tensor) or got.shape != rewards.shape:
            expect(got, rewards)
            raise Mistake("Return a tensor of shape `[B, T]`.")
        expect(
            got[valid], target(), mistakes=mistakes, case=f"On the real steps, with n={n} and gamma={gamma}"
        )
        if not got.isfinite().all():
            raise Mistake("A padded step may hold any finite number, but a NaN or infinity spoils the loss.")


def _test_critic_loss(answer: Callable[..., Any]) -> None:
    q, target = torch.randn(2, 3, 4, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    valid = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0], [1, 1, 0, 0]]).bool()
    errors = ((q - target) ** 2).mean(0)
    mistakes = {
        "The bug is still there. Your loss can be 0 while both critics are wrong.": (
            (q.mean(0) - target) ** 2
        )[valid].mean(),
        "You train the lower critic only. The minimum belongs in the target, and both critics learn.": (
            (q.amin(0) - target) ** 2
        )[valid].mean(),
        "Only the first critic is trained.": ((q[0] - target) ** 2)[valid].mean(),
        "The errors are still averaged before they are squared, so they can cancel.": (
            (q - target)[:, valid].mean() ** 2
        ),
        "Halving the loss is a common convention, but the exercise asks for the plain mean.": (
            errors[valid].mean() / 2
        ),
        "You add up the errors, so the loss grows with the batch. Take their mean.": 2 * errors[valid].sum(),
        "The padding still counts, though those steps have no true target.": errors.mean(),
        "Padding is left out of the sum but counts in the divisor, so short windows shrink the loss.": (
            errors * valid
        ).mean(),
        "You divide by one critic's steps, but add the errors of both.": 2 * errors[valid].mean(),
        "You average within each window first, which gives a short window's steps extra weight.": (
            (errors * valid).sum(1) / valid.sum(1)
        ).mean(),
    }
    got = answer(q, target, valid)
    expect(got, errors[valid].mean(), mistakes=mistakes)
    if not _same_gradient(got, errors[valid].mean(), q):
        raise Mistake("No gradient reaches one critic or both, so it could not learn. Do not detach `q`.")
    if _gradient(got, target).any():
        raise Mistake(
            "A gradient reaches the target. Detach it: the critic moves to the target, not the reverse."
        )


def _gradient(result: Any, source: torch.Tensor) -> torch.Tensor:
    if not getattr(result, "requires_grad", False):
        return torch.zeros_like(source)
    return torch.autograd.grad(result.sum(), source, retain_graph=True, materialize_grads=True)[0]


def _same_gradient(got: Any, want: torch.Tensor, source: torch.Tensor) -> bool:
    return torch.allclose(_gradient(got, source), _gradient(want, source), atol=1e-4)


DRIFT = Exercise(
    drift,
    _test_drift,
    [
        "For independent `x` and `y` of variance 1, `a * x + b * y` has variance `a**2 + b**2`.",
        "Here `a` is `keep`. Solve `keep**2 + b**2 = 1` for `b`.",
    ],
)
SOFT_VALUE = Exercise(
    soft_value,
    _test_soft_value,
    [
        "`q[0]` and `q[1]` each have the shape of `log_prob`.",
        "`torch.minimum` compares two tensors entry by entry.",
    ],
)
N_STEP_TARGET = Exercise(
    n_step_target,
    _test_target,
    [
        "Start with `n = 1`: `rewards + gamma * ~terminated * next_values`.",
        "Apply the recursion `n - 1` times. `target.roll(-1, dims=1)` puts step `t + 1`'s target at `t`.",
        "A real step follows `t` where `valid[:, t + 1]` is True, and none follows the last column. "
        "Use `torch.where` to fall back on `next_values` there.",
    ],
)
CRITIC_LOSS = Exercise(
    critic_loss,
    _test_critic_loss,
    [
        "Try a target of 0, with one critic at 5 and the other at -5.",
        "The critics are averaged before squaring. One can then be too high and the other too low for free, "
        "and the actor follows the low one.",
    ],
)
