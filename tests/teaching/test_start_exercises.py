import itertools
from functools import partial, reduce

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import start
from rltutor.teaching.figures.start import draw_cart, draw_clipping

RETURN, PLAY = start.DISCOUNTED_RETURN, start.PLAY_EPISODE


def loop(agent, env, seed, *, reset=1, flags=(2, 3), use_seed=True, unpack=True, update=True, **other):
    first = env.reset(seed=seed if use_seed else None)
    obs, rewards = first[0] if unpack else first, []
    if reset:
        agent.reset()
    for _ in range(other["cap"]) if "cap" in other else itertools.count():
        if other.get("twice"):
            agent.act(obs)
        step = env.step(agent.act(obs))
        obs = step[0] if update else obs
        rewards.append(step[1])
        if any(step[flag] for flag in flags):
            break
        if reset > 1:
            agent.reset()
    return other.get("total", sum)(rewards)


def to_the_limit(agent, env, seed, flags=(2, 3)):
    return loop(agent, env, seed, cap=env.spec.max_episode_steps, flags=flags)


def backwards_in_place(rewards, gamma):
    rewards.reverse()
    return reduce(lambda later, reward: reward + gamma * later, rewards)


RIGHT = [
    (RETURN, lambda r, g: torch.tensor(r) @ g ** torch.arange(len(r))),
    (RETURN, lambda r, g: np.polyval(r[::-1], g)),
    (RETURN, lambda r, g: reduce(lambda later, reward: reward + g * later, reversed(r))),
    (PLAY, loop),
    (PLAY, partial(loop, total=np.sum)),
    (PLAY, to_the_limit),
    (PLAY, partial(to_the_limit, flags=[2])),
]
WRONG = [
    (RETURN, lambda r, g: sum(r), "without discounting"),
    (RETURN, lambda r, g: g * start.discounted_return(r, g), "first reward too"),
    (RETURN, lambda r, g: start.discounted_return(r[::-1], g), "run backwards"),
    (RETURN, lambda r, g: r[0] + g * sum(r[1:]), "once"),
    (RETURN, lambda r, g: start.discounted_return(r, 0.99), "whatever `gamma` is"),
    (RETURN, lambda r, g: start.discounted_return(r[:100], g), "For 600 rewards"),
    (RETURN, lambda r, g: sum(g ** r.index(x) * x for x in r), "the answer is `7`"),
    (RETURN, backwards_in_place, "caller's list"),
    (PLAY, partial(loop, reset=0), "agent.reset()"),
    (PLAY, partial(loop, reset=2), "during the episode"),
    (PLAY, partial(loop, flags=[2]), "after `truncated`"),
    (PLAY, partial(loop, flags=[3]), "after `terminated`"),
    (PLAY, partial(to_the_limit, flags=[]), "after `terminated`"),
    (PLAY, partial(loop, use_seed=False), "Pass the seed"),
    (PLAY, partial(loop, unpack=False), "(obs, info)"),
    (PLAY, partial(loop, update=False), "update `obs`"),
    (PLAY, partial(loop, total=lambda r: r[-1]), "only the last reward"),
    (PLAY, partial(loop, total=lambda r: sum(r[:-1])), "final step's reward"),
    (PLAY, partial(loop, total=len), "count the steps"),
    (PLAY, partial(loop, total=lambda r: None), "returns nothing"),
    (PLAY, partial(loop, twice=True), "once a step"),
    *((PLAY, partial(loop, cap=cap), f"stops after {cap} of") for cap in (1, 200, 500, 1000)),
]


@pytest.mark.parametrize("exercise", [RETURN, PLAY])
def test_the_reference_passes_and_a_stub_does_not(exercise):
    def stub(*args):
        raise NotImplementedError

    assert exercise.verdict(exercise.reference) is None and exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize("exercise, answer", RIGHT)
def test_other_right_answers_pass(exercise, answer):
    assert exercise.verdict(answer) is None


@pytest.mark.parametrize("exercise, answer, message", WRONG, ids=[message for *_, message in WRONG])
def test_each_mistake_gets_its_own_message(exercise, answer, message):
    assert message in exercise.verdict(answer)


@pytest.mark.parametrize("angle, tip", [(0.22, (1, 0.1)), (-0.22, (-1, 0.1)), (0, (0, 1.1))])
def test_only_a_pole_past_the_limit_topples(angle, tip):
    axes = Figure().subplots()
    draw_cart(axes, [np.zeros(4), np.array([0, 0, angle, 0])], 10_000, "Cart")
    np.testing.assert_allclose(axes.lines[-1].get_xydata()[-1], tip, atol=1e-9)
    assert axes.get_title("left") == f"Cart: {'fell' if angle else 'over'} at step 1"


def test_the_clipped_objective_is_flat_on_one_side_only():
    panels = Figure().subplots(1, 2)
    draw_clipping(panels, 0.3)
    ends = [axes.lines[-1].get_ydata()[[0, -1]] for axes in panels]
    np.testing.assert_allclose(ends, [[0, 1.3], [-0.7, -2]])
