import itertools
import re
import tempfile
from pathlib import Path

import nbformat
import numpy as np
import pytest
import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from tensorboardX import SummaryWriter

from rltutor.algorithms import MaskedPPO, MaskedPPOConfig
from rltutor.cli.lessons import all_lessons
from rltutor.envs.battery import Battery
from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import own_problem as ex
from rltutor.teaching.figures.own_problem import read_scalars
from rltutor.teaching.source import statements

# With a user name of 20 characters, the most that Windows allows.
WINDOWS_TEMP = rf"C:\Users\{'x' * 20}\AppData\Local\Temp"


def from_the_lesson(*names, **namespace):
    """Run the lesson's own statements that define `names`."""
    (path,) = (path for path in all_lessons() if path.name.startswith("09"))
    for cell in nbformat.read(path, 4).cells:
        for part in statements(cell.source) if cell.cell_type == "code" else ():
            if set(names) & set(part.binds):
                exec(part.text, namespace)
    return namespace


def clock(battery, period=24):
    return np.sin(battery.hour * 2 * np.pi / period), np.cos(battery.hour * 2 * np.pi / period)


def with_hour(features):
    return lambda b: np.float32([b.price / 20, b.charge, *features(b)])


def best(q):
    return q.amax(-1)


def error(values):
    return values.std(ddof=1) / len(values) ** 0.5


@pytest.mark.parametrize("exercise", [ex.observation, ex.target, ex.gain, ex.amdahl])
def test_the_reference_passes_and_a_stub_does_not(exercise):
    def stub(*args):
        raise NotImplementedError

    assert exercise.verdict(exercise.reference) is None and exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(
    "exercise, answer",
    [
        (ex.observation, lambda b: np.float32([b.price / 60, b.charge, *np.eye(24)[b.hour]])),
        (ex.observation, with_hour(lambda b: [*clock(b), *clock(b, 12), *clock(b, 8)])),
        (ex.observation, with_hour(lambda b: np.multiply(clock(b), [4, 0.5]))),
        (ex.observation, with_hour(lambda b: np.add(clock(b), 1) / 2)),
        (ex.observation, with_hour(lambda b: [abs((b.hour - h + 12) % 24 - 12) / 12 for h in (0, 6)])),
        (ex.observation, lambda b: np.float32([np.log1p(b.price), *np.eye(5)[b.charge], *clock(b)])),
        (ex.observation, lambda b: np.float32([b.price / 20 + clock(b)[0], b.charge, *clock(b)])),
        (
            ex.target,
            lambda r, q, d, cut, g: r + g * q.max(1, keepdim=True).values.squeeze(1) * (1 - d.float()),
        ),
        (ex.target, lambda r, q, d, cut, g: torch.where(d, r, r + g * best(q))),
        (ex.gain, lambda a, b: [a.mean() - b.mean(), error(b - a)]),
        (ex.amdahl, lambda s, n: n / (n - s * (n - 1))),
    ],
)
def test_other_right_answers_pass(exercise, answer):
    assert exercise.verdict(answer) is None


@pytest.mark.parametrize(
    "exercise, answer, message",
    [
        (ex.observation, lambda b: np.array([b.price / 20, b.charge, *clock(b)]), "32-bit"),
        (ex.observation, lambda b: np.float32([b.price, b.charge, *clock(b)]), "Scale each"),
        (ex.observation, lambda b: np.float32([b.price / 20, *clock(b)]), "cannot see the charge"),
        (ex.observation, lambda b: np.float32([b.price / 1000, b.charge, *clock(b)]), "price barely"),
        (ex.observation, with_hour(lambda b: clock(b)[:1]), "both a sine and a cosine"),
        (ex.observation, with_hour(lambda b: clock(b)[1:]), "both a sine and a cosine"),
        (ex.observation, with_hour(lambda b: (np.sin(b.hour), np.cos(b.hour))), "take radians"),
        (ex.observation, with_hour(lambda b: (np.sin(15 * b.hour), np.cos(15 * b.hour))), "take radians"),
        (ex.observation, with_hour(lambda b: clock(b, 23)), "not by 23"),
        (ex.observation, with_hour(lambda b: clock(b, 12)), "more than once a day"),
        (ex.observation, with_hour(lambda b: clock(b, 25)), "midnight"),
        (ex.observation, with_hour(lambda b: clock(b, 48)), "full circle"),
        (ex.observation, with_hour(lambda b: [*clock(b), b.price * b.charge / 30]), "is 8. Scale each"),
        (ex.observation, with_hour(lambda b: [*clock(b), b.trade(0)]), "as it was"),
        (ex.observation, with_hour(lambda b: [*clock(b), b.rng.random()]), "as it was"),
        (ex.observation, lambda b: np.float32([b.price / 60 + b.charge / 4, *clock(b)]), "share a feature"),
        (ex.observation, lambda b: np.float32([b.price / 20, b.charge, b.hour / 24]), "midnight"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q)[:, None] * ~(d | cut), "still there"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q)[:, None] * ~d, "one bug is left"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q) * ~(d | cut), "time limit"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q), "past a terminal"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q) * ~cut, "other way round"),
        (ex.target, lambda r, q, d, cut, g: r + best(q) * ~d, "gamma"),
        (ex.target, lambda r, q, d, cut, g: (r + g * best(q)) * ~d, "still earns its reward"),
        (ex.target, lambda r, q, d, cut, g: r + g * q.mean(1) * ~d, "You average"),
        (ex.target, lambda r, q, d, cut, g: r + g * q.max() * ~d, "whole batch"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q) * (~d | cut), "both flags are set"),
        (ex.target, lambda r, q, d, cut, g: r + g * best(q).relu() * ~d, "can be negative"),
        (ex.gain, lambda a, b: ((a - b).mean(), np.hypot(error(a), error(b))), "Subtract first"),
        (ex.gain, lambda a, b: (abs(a - b).mean(), error(abs(a - b))), "drop the signs"),
        (ex.gain, lambda a, b: (np.median(a - b), error(a - b)), "median"),
        (ex.gain, lambda a, b: (abs((a - b).mean()), error(a - b)), "Keep the mean's sign"),
        (ex.gain, lambda a, b: ((a - b).mean(), 2 * error(a - b)), "two standard errors"),
        (ex.gain, lambda a, b: ((b - a).mean(), error(a - b)), "sign"),
        (ex.gain, lambda a, b: ((a - b).mean(), (a - b).std(ddof=1)), "single episodes"),
        (ex.gain, lambda a, b: ((a - b).mean(), (a - b).std(ddof=1) / len(a)), "not by the number"),
        (ex.gain, lambda a, b: ((a - b).mean(), (a - b).std() / len(a) ** 0.5), "ddof"),
        (ex.amdahl, lambda s, n: n, "Only the sampling"),
        (ex.amdahl, lambda s, n: 1 - s + s / n, "new time"),
        (ex.amdahl, lambda s, n: 1 / (s + (1 - s) / n), "learner's share"),
        (ex.amdahl, lambda s, n: 1 - s + s * n, "average speeds"),
        (ex.amdahl, lambda s, n: 1 / (1 - s), "endless runners"),
    ],
)
def test_each_mistake_gets_its_own_message(exercise, answer, message):
    assert message in exercise.verdict(answer)


def test_event_files_read_back_as_they_were_written(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("a/return", 1.5, 10)
        writer.add_histogram("weights", np.arange(5), 10)
        writer.add_scalar("a/return", -2.0, 20)
    assert read_scalars(tmp_path).to_dict() == {"a/return": {10: 1.5, 20: -2.0}}


def test_the_ceiling_is_what_the_best_of_all_orders_earns():
    hindsight = from_the_lesson("hindsight", np=np, Battery=Battery)["hindsight"]
    prices = [5.0, 9.0, 3.0, 7.0, 2.0, 40.0, 30.0, 45.0, 35.0]

    def dollars(orders):
        battery, cents = Battery(np.random.default_rng(0)), 0
        for price, order in zip(prices, orders, strict=False):
            battery.price = price
            cents += battery.trade(order)
        return cents / 100

    best = [max(map(dollars, itertools.product((-1, 0, 1), repeat=hours))) for hours in (1, 6, 9)]
    np.testing.assert_allclose(hindsight(prices)[[0, 5, 8]], best)


def test_the_sweeps_paths_fit_within_the_limit_of_windows(ray_session):
    space = MaskedPPOConfig().environment("rltutor/ProbeMask-v0")
    space.training(gamma=tune.grid_search([0.99]), lr=tune.grid_search([1e-4]))
    space.training(train_batch_size_per_learner=256, num_epochs=1)
    session = Path(ray._private.worker._global_node.get_session_dir_path())
    earlier = set(session.glob("artifacts/**/*"))
    given = {"tune": tune, "ASHAScheduler": ASHAScheduler, "MaskedPPO": MaskedPPO, "tempfile": tempfile}
    lesson = from_the_lesson("RETURN", "storage", "sweep", space=space, trial_iterations=4, **given)
    with lesson["storage"] as storage:
        assert lesson["sweep"].num_errors == 0
        kept = [path.relative_to(Path(storage).parent).as_posix() for path in Path(storage).rglob("*")]
    staged = [
        f"ray/{path.relative_to(session.parent).as_posix()}"
        for path in set(session.glob("artifacts/**/*")) - earlier
    ]
    assert any("rl_module" in path for path in kept) and any("tfevents" in path for path in staged)
    # A checkpoint is first written one folder deeper, and an event file ends in the host's name.
    kept = [path.replace("/learner_group", "/.partial-save/learner_group") for path in kept]
    paths = [re.sub(r"(tfevents\.\d+\.).*", r"\1" + "x" * 63, path) for path in kept + staged]
    assert [path for path in paths if len(f"{WINDOWS_TEMP}/{path}") >= 260] == []
