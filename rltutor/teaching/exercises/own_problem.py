"""The exercises of lesson 09."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltutor.envs.battery import Battery
from rltutor.teaching.exercise import Exercise, Mistake, expect


def observe(battery: Battery) -> np.ndarray:
    """The price and the charge, centred and scaled, and the hour as a point on a circle."""
    angle = 2 * np.pi * battery.hour / 24
    features = [(battery.price - 25) / 10, battery.charge / 2 - 1, np.sin(angle), np.cos(angle)]
    return np.array(features, np.float32)


def td_target(rewards: Tensor, next_q: Tensor, terminated: Tensor, truncated: Tensor, gamma: float) -> Tensor:
    """Each step's reward plus the discounted value of the best next action. A time limit changes nothing."""
    return rewards + gamma * next_q.max(dim=1).values * ~terminated


def paired_gain(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The mean by which `ours` exceeds `theirs` on the same episodes, and its standard error."""
    gains = ours - theirs
    return gains.mean(), gains.std(ddof=1) / np.sqrt(len(gains))


def speedup(sampling_share: float, runners: int) -> float:
    """How many times faster an iteration gets, if only its sampling is split among the runners."""
    return 1 / (1 - sampling_share + sampling_share / runners)


def _test_observe(answer: Callable[..., Any]) -> None:
    def seen(**state: float) -> np.ndarray:
        battery = Battery(np.random.default_rng(0))
        vars(battery).update({"price": 25.0, "charge": 2, "hour": 3} | state)
        before = vars(battery) | {"rng": battery.rng.bit_generator.state}
        obs = answer(battery)
        if before != vars(battery) | {"rng": battery.rng.bit_generator.state}:
            raise Mistake("Observing must leave the battery as it was. Do not trade, or draw from its `rng`.")
        if not isinstance(obs, np.ndarray) or obs.ndim != 1 or obs.dtype != np.float32:
            raise Mistake("Return a flat array of 32-bit floats, such as `np.float32([a, b, c])`.")
        if not (np.abs(obs) <= 5).all():
            worst = obs[np.abs(obs).argmax()]
            raise Mistake(f"A feature is {worst:.3g}. Scale each to stay between -5 and 5.")
        return obs

    values = {"price": range(0, 61, 5), "charge": range(Battery.CAPACITY + 1), "hour": range(24)}
    swept = {name: np.array([seen(**{name: value}) for value in some]) for name, some in values.items()}
    for price, charge, hour in itertools.product((0, 60), (0, Battery.CAPACITY), values["hour"]):
        seen(price=price, charge=charge, hour=hour)
    for name, rows in swept.items():
        distances = np.linalg.norm(rows[:, None] - rows, axis=-1)
        if distances.max() == 0:
            raise Mistake(f"The agent cannot see the {name}, and the best order depends on it.")
        if distances.max() < 0.5:
            raise Mistake(f"The {name} barely moves your features. Give it a range of about 1 or more.")
        if name == "hour":
            _check_clock(distances)
        elif (distances < 1e-4).sum() > len(rows):
            raise Mistake(f"Two values of the {name} look the same.")
    moves = np.vstack([np.diff(swept[name], axis=0) for name in ("price", "charge")])
    if np.linalg.matrix_rank(moves, tol=1e-3) < 2:
        raise Mistake(
            "The price and the charge share a feature, so more of one looks like more of the other."
        )


def _check_clock(distances: np.ndarray) -> None:
    """`distances[a, b]` is how far apart the features of two hours lie."""
    hours = np.arange(24)
    same = np.argwhere(np.triu(distances < 1e-4, 1)).tolist()
    if same == [[0, 23]]:
        raise Mistake("23:00 and 00:00 look the same. A day has 24 hours, so divide by 24 and not by 23.")
    if (distances[hours, hours - 12] < 1e-4).all():
        raise Mistake("Your clock goes round more than once a day. The angle is `2 * np.pi * hour / 24`.")
    if same:
        raise Mistake(
            f"{same[0][0]:02}:00 and {same[0][1]:02}:00 look the same. Each hour needs features of its own. "
            "One wave passes each value twice a day, so use both a sine and a cosine."
        )
    steps = distances[hours, hours - 1]
    nearer = np.minimum(steps, np.roll(steps, -1))
    far = abs((hours[:, None] - hours + 12) % 24 - 12) > 2
    if confused := np.argwhere(far & (distances < 0.8 * nearer[:, None])).tolist():
        hour, other = confused[0]
        raise Mistake(
            f"{hour:02}:00 looks more like {other:02}:00 than like the hours beside it. A sine and a "
            "cosine take radians, so turn the hour into an angle that goes round once a day."
        )
    if steps[0] > 1.5 * steps[1:].max():
        raise Mistake(
            "23:00 and 00:00 are neighbours, but your features jump at midnight. They should go once round "
            "a full circle in 24 hours."
        )


def _test_td_target(answer: Callable[..., Any]) -> None:
    rewards, next_q = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([[2.0, 4.0], [8.0, 6.0], [10.0, 0.0]])
    terminated, truncated = torch.tensor([False, True, False]), torch.tensor([False, False, True])
    got = answer(rewards, next_q, terminated, truncated, 0.5)
    if np.shape(got) == (3, 3):
        mended = np.diagonal(got).tolist() == [3, 2, 8]
        progress = "The time limit is right now, so one bug is left." if mended else "The bug is still there."
        raise Mistake(f"{progress} A step's target depends on the other steps in its batch.")
    mistakes = {
        "The shape is right, but a time limit still ends the future. Only `terminated` should.": [3, 2, 3],
        "Your target bootstraps past a terminal step, where there is no future.": [3, 6, 8],
        "You stop at `truncated` and go on at `terminated`. It is the other way round.": [3, 6, 3],
        "The next value needs its factor of `gamma`.": [5, 2, 13],
        "A terminal step still earns its reward. Drop only the next value.": [3, 0, 8],
        "You average the next actions' values. Q-learning takes the best one.": [2.5, 2, 5.5],
        "You take the maximum of the whole batch. Each step needs its own, over `dim=1`.": [6, 2, 8],
    }
    expect(got, [3, 2, 8], mistakes=mistakes, case="For a plain, a terminated and a truncated step")
    both = torch.tensor([False, True])
    got = answer(
        torch.tensor([1.0, 2.0]), torch.tensor([[-10.0, -20.0, -30.0], [10.0, 0.0, 0.0]]), both, both, 0.9
    )
    mistakes = {
        "If the task ends just as time runs out, both flags are set, and nothing follows.": [-8, 11],
        "You put a floor of 0 under the next value, but values can be negative.": [1, 2],
    }
    expect(got, [-8, 2], mistakes=mistakes, case="For negative values, and a step with both flags")


def _test_paired_gain(answer: Callable[..., Any]) -> None:
    ours, theirs = np.array([11.0, 25.0, 31.0, 45.0, 53.0]), np.array([10.0, 20.0, 30.0, 40.0, 50.0])
    got, error = answer(ours.copy(), theirs.copy()), 2 / np.sqrt(5)
    apart = [np.sqrt((ours.var(ddof=ddof) + theirs.var(ddof=ddof)) / 5) for ddof in (0, 1)]
    unpaired = "You take the spread of each policy by itself. Subtract first, episode by episode."
    for wrong in apart:
        if np.shape(got) == (2,) and np.allclose(got, (3, wrong)):
            raise Mistake(unpaired)
    mistakes = {
        "The sign is reversed. The gain is `ours - theirs`.": (-3, error),
        "That is the spread of single episodes. Divide it by the square root of their number.": (3, 2),
        "That is two standard errors. Return one.": (3, 2 * error),
        "Divide by the square root of the number of episodes, not by the number.": (3, 0.4),
        "Nearly. Pass `ddof=1`, since the mean comes from the same episodes.": (3, 0.8),
    }
    expect(got, (3, error), mistakes=mistakes, case="For gains of 1, 5, 1, 5 and 3")
    mistakes = {
        "You drop the signs. An episode that ours loses must count against it.": (3, 1),
        "Take the mean of the gains, not their median.": (-2, 7 / 3),
    }
    got = answer(np.array([8.0, 18.0, 35.0]), np.array([10.0, 20.0, 30.0]))
    expect(got, (1 / 3, 7 / 3), mistakes=mistakes, case="For gains of -2, -2 and 5")
    mistakes = {"Keep the mean's sign. It is negative when ours is the worse policy.": (2, 1)}
    got = answer(np.array([9.0, 17.0]), np.array([10.0, 20.0]))
    expect(got, (-2, 1), mistakes=mistakes, case="For gains of -1 and -3")


def _test_speedup(answer: Callable[..., Any]) -> None:
    mistakes = {
        "Only the sampling is split. The learner takes as long as before.": 4,
        "That is the new time. The speed-up is the old time, 1, divided by it.": 0.4,
        "You split the learner's share. It is the sampling that the runners divide.": 1 / 0.85,
        "You average speeds. Add up the two times, and then invert.": 3.4,
        "That is the limit for endless runners. With a few, sampling still takes some time.": 5,
    }
    expect(answer(0.8, 4), 2.5, mistakes=mistakes, case="For a share of 0.8 and 4 runners")
    expect(answer(0.5, 2), 4 / 3, case="For a share of 0.5 and 2 runners")


observation = Exercise(
    observe,
    _test_observe,
    [
        "Subtract a typical value from the price and from the charge, and divide by a typical spread.",
        "Put the hour on a clock face: the sine and the cosine of `2 * np.pi * hour / 24`.",
    ],
)
target = Exercise(
    td_target,
    _test_td_target,
    [
        "One bug for each failed probe. What does the time-limit probe have that no other does?",
        "For the other, print the shape of the result.",
        "`keepdim=True` leaves a column, which broadcasts against the row of rewards to `[B, B]`.",
    ],
)
gain = Exercise(
    paired_gain,
    _test_paired_gain,
    [
        "Start with `ours - theirs`. Then there is one list of numbers, and NumPy has `std(ddof=1)`.",
        "The standard error of a mean of `n` numbers is their standard deviation over `np.sqrt(n)`.",
    ],
)
amdahl = Exercise(
    speedup,
    _test_speedup,
    ["Call the old time 1. The new time is the learner's part as it was, plus the sampling part divided up."],
)
