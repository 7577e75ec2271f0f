import copy
import importlib.util
import sys

import gymnasium as gym
import nbformat
import numpy as np
import pytest
import torch
import tree
from ray.rllib.utils.spaces.space_utils import unsquash_action

import rltutor
from rltutor.cli.lessons import NOTEBOOKS
from rltutor.envs.greenhouse import Greenhouse, Hothouse
from rltutor.teaching.exercise import NOT_STARTED
from rltutor.teaching.exercises import checkpoint_to_actions as ex

KEPT = {}


def blank(module):
    return {"state": module.get_initial_state(), "last_action": -1}


def batch_with(column, change):
    def answer(obs, memory):
        batch = ex.as_batch(obs, memory)
        return batch | {column: tree.map_structure(change, batch[column])}

    return answer


def flat_batch(obs, memory):
    return {
        "obs": {name: torch.as_tensor(value)[None, None] for name, value in obs.items()},
        "prev_actions": torch.tensor([[memory["last_action"]]]),
        "state_in": {name: value[None] for name, value in memory["state"].items()},
    }


def flat_state_batch(obs, memory):
    return ex.as_batch(obs, memory) | {"state_in": flat_batch({}, memory)["state_in"]}


def recursive_batch(obs, memory):
    def widen(x, *axes):
        if isinstance(x, dict):
            return {name: widen(part, *axes) for name, part in x.items()}
        return torch.as_tensor(x).reshape(*axes, *np.shape(x))

    return {
        "obs": widen(obs, 1, 1),
        "prev_actions": widen(memory["last_action"], 1, 1),
        "state_in": widen(memory["state"], 1),
    }


def unsqueezes_in_place(obs, memory):
    state = tree.map_structure(lambda part: part.unsqueeze_(0), memory["state"])
    return ex.as_batch(obs, memory) | {"state_in": state}


@pytest.mark.parametrize("exercise", [ex.filtering, ex.scaling, ex.any_batch, ex.own_memory])
def test_the_reference_passes_and_a_stub_does_not(exercise):
    def stub(*args):
        raise NotImplementedError

    assert exercise.verdict(exercise.reference) is None and exercise.verdict(stub) == NOT_STARTED


@pytest.mark.parametrize(
    "exercise, answer",
    [
        (ex.filtering, lambda o, m, s: np.float32((o - m) / (s + 1e-6)).clip(-10, 10)),
        (ex.scaling, lambda a, lo, hi: (hi + lo) / 2 + a.clip(-1, 1) * (hi - lo) / 2),
        (ex.any_batch, batch_with("obs", torch.Tensor.float)),
        (ex.filtering, lambda o, m, s: np.maximum(-10, np.minimum(10, (o - m) / s)).astype("float32")),
        (
            ex.scaling,
            lambda a, lo, hi: [np.interp(x, [-1, 1], ends) for x, *ends in zip(a, lo, hi, strict=True)],
        ),
        (ex.any_batch, recursive_batch),
        (ex.batching, flat_batch),  # What a released copy of the lesson asks for.
        (ex.batching, ex.batching.reference),
        (ex.own_memory, lambda module, agents: {a: copy.copy(blank(module)) for a in agents}),
    ],
)
def test_other_right_answers_pass(exercise, answer):
    assert exercise.verdict(answer) is None


@pytest.mark.parametrize(
    "exercise, answer, message",
    [
        (ex.filtering, lambda o, m, s: o - m, "do not divide"),
        (ex.filtering, lambda o, m, s: (o - m) / s**2, "variance"),
        (ex.filtering, lambda o, m, s: np.clip(o - m / s, -10, 10), "brackets"),
        (ex.filtering, lambda o, m, s: (o - m) / s, "must be clipped"),
        (ex.filtering, lambda o, m, s: np.minimum((o - m) / s, 10), "one side"),
        (ex.filtering, lambda o, m, s: np.clip((o - m) / s, -10, 10), "float32"),
        (ex.filtering, lambda o, m, s: torch.tensor((o - m) / s).clamp(-10, 10).float(), "NumPy array"),
        (ex.filtering, lambda o, m, s: np.subtract(o, m, out=o), "in place"),
        (ex.filtering, lambda o, m, s: np.maximum((o - m) / s, -10), "not from above"),
        (ex.filtering, lambda o, m, s: np.clip(o - m, -10, 10) / s, "Clip last"),
        (ex.filtering, lambda o, m, s: (o - o.mean()) / o.std(), "of training"),
        (ex.filtering, lambda o, m, s: ex.normalise(o, m, np.add(s, 1e-6, out=s)), "`std` in place"),
        (ex.scaling, lambda a, lo, hi: ex.rescale(a.clip(-1, 1, out=a), lo, hi), "`action` in place"),
        (ex.scaling, lambda a, lo, hi: (lo + (a + 1) * (hi - lo)).clip(lo, hi), "twice too wide"),
        (ex.scaling, lambda a, lo, hi: (lo + hi) / 2 + a * (hi - lo), "half the width"),
        (ex.scaling, lambda a, lo, hi: a.clip(lo, hi), "stretched"),
        (ex.scaling, lambda a, lo, hi: a * hi, "Multiplying"),
        (ex.scaling, lambda a, lo, hi: (lo + a * (hi - lo)).clip(lo, hi), "0 to 1"),
        (ex.scaling, lambda a, lo, hi: (a + 1) / 2 * (hi - lo), "start at"),
        (ex.scaling, lambda a, lo, hi: ex.rescale(np.tanh(a), lo, hi), "tanh"),
        (ex.scaling, lambda a, lo, hi: lo + (a + 1) / 2 * (hi - lo), "beyond"),
        (ex.any_batch, lambda obs, memory: {"obs": obs}, "with the keys"),
        (ex.any_batch, lambda o, m: ex.as_batch({"observation": o["observation"]}, m), "all of its keys"),
        (ex.any_batch, batch_with("obs", torch.Tensor.numpy), "torch tensors"),
        (ex.any_batch, batch_with("obs", lambda x: x[0]), "two new axes"),
        (ex.any_batch, batch_with("state_in", lambda x: x[None]), "no time axis"),
        (ex.any_batch, batch_with("state_in", lambda x: x[0]), "batch axis too"),
        (ex.any_batch, batch_with("prev_actions", lambda x: x[0, 0]), "batch axis and a time axis"),
        (ex.any_batch, batch_with("prev_actions", torch.Tensor.tolist), "one tensor"),
        (ex.any_batch, batch_with("obs", torch.Tensor.double), "float64"),
        (ex.any_batch, batch_with("state_in", lambda x: x[0].reshape(1, -1)), "length 1"),
        (ex.any_batch, flat_batch, "one array"),
        (ex.any_batch, flat_state_batch, "dict of dicts"),
        (ex.any_batch, unsqueezes_in_place, "inside `memory`"),
        (ex.own_memory, lambda module, agents: dict.fromkeys(agents, blank(module)), "still there"),
        (
            ex.own_memory,
            lambda module, agents: {a: KEPT.setdefault(a, blank(module)) for a in agents},
            "second",
        ),
        (ex.own_memory, lambda module, agents: {a: blank(module) | {"last_action": 0} for a in agents}, "-1"),
    ],
)
def test_each_mistake_gets_its_own_message(exercise, answer, message):
    assert message in exercise.verdict(answer)


def test_the_reference_rescales_as_rllib_does():
    space = gym.spaces.Box(np.float32([0, -2]), np.float32([4000, 6]))
    for action in np.random.default_rng(0).normal(size=(20, 2)):
        np.testing.assert_allclose(ex.rescale(action, space.low, space.high), unsquash_action(action, space))


@pytest.mark.parametrize("env", [Greenhouse, Hothouse])
def test_the_greenhouse_pays_a_thermostat_and_not_a_cold_heater(env):
    def thermostat(obs):
        inside, target, outside = obs[:3]
        return np.float32([125 * (inside - outside + 4 * (target - inside))]).clip(0, 4000)

    rltutor.check_env(env)
    assert rltutor.evaluate(thermostat, env).mean > 38
    assert rltutor.evaluate(lambda obs: np.float32([0]), env).mean < 6


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_without_onnx_the_lesson_says_so_in_one_line_and_goes_on(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    cells = nbformat.read(NOTEBOOKS / "08_checkpoint_to_actions.ipynb", 4).cells
    start, end = (
        next(i for i, cell in enumerate(cells) if heading in cell.source)
        for heading in ("## Export to ONNX", "## When it goes wrong")
    )
    namespace = {"importlib": importlib}
    for cell in cells[start:end]:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
    (line,) = capsys.readouterr().out.splitlines()
    assert package in line.partition("pip install")[2].split()
