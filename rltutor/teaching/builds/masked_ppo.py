"""Checks and hints for build 13, masked multi-agent PPO. The solutions are in examples/masked_marl.py."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from torch import Tensor

from rltutor.teaching.build import Build, Step
from rltutor.teaching.exercise import Mistake, expect

Batch = dict[str, Any]
LOGITS = Columns.ACTION_DIST_INPUTS
BOATS = {"red", "blue"}

# Unlike the fishery's in every size, so that a module has to take its sizes from its spaces.
ACTIONS = 5
VIEW = spaces.Dict(observation=spaces.Box(-9, 9, (2, 3)), action_mask=spaces.MultiBinary(ACTIONS))


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise Mistake(message)


def _close(a: Any, b: Any) -> bool:
    a, b = torch.as_tensor(a).float(), torch.as_tensor(b).float()
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-5)


def _same(a: Any, b: Any) -> bool:
    """Whether two nested dicts have the same keys and numbers."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return not isinstance(a, Mapping) and not isinstance(b, Mapping) and _close(a, b)


# The env


def _test_fishery(answer: Any) -> None:
    env, grounds = answer({}), len(build.example.SHOALS)
    _require(isinstance(env, MultiAgentEnv), "The class must inherit from `MultiAgentEnv`.")
    _require(
        set(env.agents) == set(env.possible_agents) == BOATS,
        'Set both `self.agents` and `self.possible_agents` to `["red", "blue"]`.',
    )
    for name in ("observation_spaces", "action_spaces"):
        _require(
            set(getattr(env, name) or ()) == BOATS,
            f"`self.{name}` must be a dict with a space for each boat.",
        )
    for boat in BOATS:
        view = env.observation_spaces[boat]
        _require(
            env.action_spaces[boat] == spaces.Discrete(grounds), "A boat has one action for each ground."
        )
        _require(
            isinstance(view, spaces.Dict) and set(view) == {"observation", "action_mask"},
            'A boat\'s observation space is a `Dict` with the keys "observation" and "action_mask".',
        )
        _require(view["action_mask"].shape == (grounds,), "The mask's space needs one entry for each action.")

    first = _season(env, seed=1)
    _require(len(np.unique(first, axis=0)) > 2, "The shoals stay where they are. Shuffle them every day.")
    _require(
        _close(first, _season(env, seed=1)),
        "The same seed gave another episode. "
        "Call `super().reset(seed=seed)`, and draw from `self.np_random`.",
    )
    _require(not _close(first, _season(env, seed=2)), "Two seeds gave the same episode. Pass `seed` on.")


def _season(env: Any, seed: int) -> np.ndarray:
    """Play an episode and hold each step to the rules. Returns each day's fish."""
    days, grounds = build.example.DAYS, len(build.example.SHOALS)
    started = env.reset(seed=seed, options={})
    _require(
        isinstance(started, tuple) and len(started) == 2, "`reset` returns observations and an info dict."
    )
    observations, closed_for, seen = started[0], np.zeros(grounds), []
    for day in range(days):
        seen.append(fish := _read_day(env, observations, day, closed_for))
        open_ = sorted(np.flatnonzero(closed_for == 0), key=lambda ground: -fish[ground])
        # In turn: different grounds, the same ground, and blue at the richest closed one.
        blue = (open_[1], open_[0], np.argmax(np.where(closed_for > 0, fish, -1)))[day % 3]
        kept, before = observations, copy.deepcopy(observations)
        outcome = env.step({"red": np.int32(open_[0]), "blue": np.int32(blue)})
        _require(
            isinstance(outcome, tuple) and len(outcome) == 5 and all(isinstance(x, dict) for x in outcome),
            "`step` returns five dicts: observations, rewards, terminated, truncated and infos.",
        )
        observations, rewards, terminated, truncated, _ = outcome
        _require(
            _same(kept, before), "A step changed the arrays of the last observation. Make new ones each day."
        )
        _require(set(rewards) == BOATS, "The rewards must be a dict with a number for each boat.")
        _check_catch([rewards["red"], rewards["blue"]], fish[open_[0]], fish[blue], day)
        _require("__all__" in terminated and "__all__" in truncated, 'Both end flags need the key "__all__".')
        _require(
            not truncated["__all__"], "The end of the season is part of the game: terminated, not truncated."
        )
        _require(
            terminated["__all__"] == (day == days - 1),
            f'`terminated["__all__"]` is {terminated["__all__"]} after step {day + 1}, '
            f"in a season of {days} days.",
        )
        fished = [ground for ground in (open_[0], blue) if closed_for[ground] == 0]
        closed_for = np.maximum(closed_for - 1, 0)
        closed_for[fished] = build.example.REST
    _read_day(env, observations, days, closed_for)
    return np.array(seen)


def _check_catch(rewards: list[float], at_red: float, at_blue: float, day: int) -> None:
    if day % 3 == 0:
        right = _close(rewards, [at_red, at_blue])
        _require(
            right, "A boat alone on an open ground earns the fish that it saw there. Pay before shuffling."
        )
    elif day % 3 == 1:
        _require(
            _close(rewards, [at_red / 2] * 2), "Two boats on the same ground earn half of its fish each."
        )
    else:
        _require(
            _close(rewards, [at_red, 0]),
            "A boat sent to a closed ground earns 0, and costs the other nothing.",
        )


def _read_day(env: Any, observations: Any, day: int, closed_for: np.ndarray) -> np.ndarray:
    example, grounds = build.example, len(closed_for)
    _require(
        isinstance(observations, dict) and set(observations) == BOATS,
        'Observations are a dict by agent, `{"red": ..., "blue": ...}`, after every step, the last one too.',
    )
    for boat, obs in observations.items():
        _require(
            env.observation_spaces[boat].contains(obs),
            f"On day {day}, an observation is not in its declared space. "
            "Compare keys, shapes, bounds and dtypes.",
        )
    _require(_same(observations["red"], observations["blue"]), "Both boats see the same. Shuffle once a day.")
    features, mask = observations["red"]["observation"], observations["red"]["action_mask"]
    _require(features.shape == (2 * grounds + 1,), f'"observation" holds {2 * grounds + 1} numbers.')
    fish = features[:grounds].copy()
    _require(
        _close(np.sort(fish), sorted(example.SHOALS)),
        "The observation starts with `SHOALS` in today's order, those on closed grounds too.",
    )
    _require(not _close(mask, closed_for > 0), "The mask is the wrong way round: 1 means legal.")
    _require(
        day or mask.all(), "Every ground is open after `reset`, also in an env that has been played before."
    )
    _require(
        _close(mask, closed_for == 0),
        f"On day {day} the closed grounds are {np.flatnonzero(closed_for).tolist()}, but your mask closes "
        f"{np.flatnonzero(mask == 0).tolist()}. A ground is closed for the `REST` days after it was fished, "
        "and a boat that is turned away does not make that longer.",
    )
    expect(
        features[grounds:],
        [*closed_for / example.REST, day / example.DAYS],
        case=f"For the part of the observation after the fish, on day {day}",
    )
    return fish


# The mask and the modules


def _test_mask_logits(answer: Callable[..., Tensor]) -> None:
    logits = torch.tensor([[1.0, 0.0, 2.0, -0.5], [-100.0, 100.0, -101.0, 0.0], [0.3, 0.1, -0.2, 0.0]])
    legal = torch.tensor([[1, 1, 0, 1], [1, 0, 1, 0], [0, 0, 0, 0]]).bool()
    want = logits.masked_fill(~legal, -torch.inf).softmax(-1)
    for dtype in (torch.float32, torch.int8, torch.bool):
        given, mask = logits.clone().requires_grad_(), legal.to(dtype, copy=True)
        passed = given.clone()
        got = answer(passed, mask)
        _require(
            isinstance(got, Tensor) and got.shape == logits.shape, "Return a tensor of the logits' shape."
        )
        _require(
            _close(passed, logits) and _close(mask, legal),
            "Leave the arguments as they are. Return a new tensor.",
        )
        _require(got.isfinite().all(), "Some logits are infinite or NaN. Use a large finite number.")
        odds = got.softmax(-1)
        _require(
            odds[0, 2] == 0, "An illegal action keeps some probability. Its logit must be far below the rest."
        )
        _require(
            odds[1, 1] == odds[1, 3] == 0,
            "An illegal action keeps some probability when its logit is 200 above the legal ones. "
            "Go much lower.",
        )
        _require(
            _close(odds[:2], want[:2]),
            "The odds among legal actions changed. Return logits, theirs untouched.",
        )
        _require(got.requires_grad, "The result has no gradient. Stay in torch, and do not detach.")
        policy = TorchCategorical.from_logits(got)
        loss = (policy.entropy() + TorchCategorical.from_logits(got.detach()).kl(policy)).sum()
        _require(
            loss.isfinite() and torch.autograd.grad(loss, given)[0].isfinite().all(),
            "The entropy, the KL or their gradient is not finite. Try a row whose mask is all 0.",
        )
    one_legal = answer(torch.randn(2, 3, 1000), torch.eye(1000)[7].expand(2, 3, -1))
    _require(
        one_legal.shape == (2, 3, 1000) and (one_legal.softmax(-1)[..., 7] == 1).all(),
        "It must also work on `[B, T, actions]`, with any number of actions.",
    )


def _module(answer: Any) -> Any:
    _require(issubclass(answer, TorchRLModule), "The class must inherit from `TorchRLModule`.")
    _require(
        issubclass(answer, ValueFunctionAPI),
        "Inherit from `ValueFunctionAPI` too. Without it, PPO computes no advantages for the module.",
    )
    spec = RLModuleSpec(answer, VIEW, spaces.Discrete(ACTIONS), model_config=dict(build.example.MODEL_CONFIG))
    module = spec.build()
    _require(
        list(module.parameters()), "The module has no weights. Make its layers in `setup`, as attributes."
    )
    return module


def _batch(*axes: int) -> Batch:
    """Random observations, each with legal and illegal actions."""
    mask = (torch.rand(*axes, ACTIONS).argsort(-1) < 3).to(torch.int8)
    return {Columns.OBS: {"observation": torch.randn(*axes, 2, 3), "action_mask": mask}}


def _call(method: Callable[..., Any], batch: Batch, **options: Any) -> Any:
    passed = copy.deepcopy(batch)
    result = method(passed, **options)
    _require(
        _same(passed, batch),
        "The batch was changed. PPO reads it again, so neither pop from it nor assign to it.",
    )
    return result


def _outputs(module: Any, batch: Batch) -> Batch:
    """All that RLlib reads from a module: the logits, the values and any new state."""
    out = module.forward_train(batch)
    read = {key: out[key] for key in (LOGITS, Columns.STATE_OUT) if key in out}
    return read | {Columns.VF_PREDS: module.compute_values(batch)}


def _check_policy_and_critic(module: Any, batch: Batch) -> None:
    """What PPO needs of a module, with or without a time axis."""
    obs = batch[Columns.OBS]
    legal, outs = obs["action_mask"].bool(), {}
    for phase in ("exploration", "inference", "train"):
        out = outs[phase] = _call(getattr(module, f"forward_{phase}"), batch)
        _require(
            isinstance(out, dict) and LOGITS in out,
            "Return a dict with the key `Columns.ACTION_DIST_INPUTS`.",
        )
        _require(
            out[LOGITS].shape == legal.shape,
            f"The logits have shape {list(out[LOGITS].shape)}, but the mask has {list(legal.shape)}.",
        )
        _require(
            (out[LOGITS].softmax(-1)[~legal] == 0).all(),
            f"In `forward_{phase}`, an illegal action has a probability above 0. "
            "Return masked logits in every phase.",
        )
        _require(
            _close(out[LOGITS].softmax(-1), outs["exploration"][LOGITS].softmax(-1)),
            "Two calls on one batch gave different policies. Make layers only in `setup`, use no dropout, "
            "and keep nothing on `self` between calls.",
        )
    logits = outs["train"][LOGITS]
    _require(logits.requires_grad, "The logits have no gradient in training. Do not detach them.")
    unmasked = batch | {Columns.OBS: obs | {"action_mask": torch.ones_like(obs["action_mask"])}}
    raw = module.forward_train(unmasked)[LOGITS]
    _require(
        (raw < 0).any() or not _close(raw.sum(-1), torch.ones(raw.shape[:-1])),
        "These are probabilities. Leave the softmax out, since RLlib applies its own to the logits.",
    )
    values = _call(module.compute_values, batch)
    _require(
        isinstance(values, Tensor) and values.shape == legal.shape[:-1],
        f"`compute_values` must return one number a step, with shape {list(legal.shape[:-1])} here. "
        "Drop the critic's last axis, and no other.",
    )
    _require(
        values.requires_grad, "The values have no gradient, so the critic cannot learn. Do not detach them."
    )
    again = _call(module.compute_values, batch, embeddings=outs["train"].get(Columns.EMBEDDINGS))
    _require(
        _close(values, again), "`compute_values` must give the same values with and without `embeddings`."
    )

    other = batch | {Columns.OBS: obs | {"observation": -obs["observation"]}}
    _require(not _close(logits, module.forward_train(other)[LOGITS]), "The policy ignores the observation.")
    _require(
        _close(values, module.compute_values(batch)),
        "The values depend on the last call of `_forward`. PPO also asks for values without one, "
        "so compute them from the batch that `compute_values` is given.",
    )
    _require(not _close(values, module.compute_values(other)), "The critic ignores the observation.")
    first, expected = tree.map_structure(lambda x: x[:1], (batch, _outputs(module, batch)))
    _require(
        _same(_outputs(module, first), expected),
        "A batch of one row gives another result, or shape, than that row in a larger batch. "
        "Is there a `squeeze()` that names no axis?",
    )
    padding = tree.map_structure(torch.zeros_like, batch)
    _require(
        module.forward_train(padding)[LOGITS].isfinite().all()
        and module.compute_values(padding).isfinite().all(),
        "On padding, where the mask is all 0, the outputs are not finite. Use `mask_logits`.",
    )


def _test_module(answer: Any) -> None:
    module = _module(answer)
    _require(not module.is_stateful(), "This module has no memory, so leave `get_initial_state` out.")
    _check_policy_and_critic(module, _batch(7))


def _test_lstm_module(answer: Any) -> None:
    module, rows, steps = _module(answer), 3, 4
    start = module.get_initial_state()
    _require(
        isinstance(start, dict) and start and all(isinstance(part, Tensor) for part in start.values()),
        "`get_initial_state` must return a dict of tensors. That is how RLlib knows of the memory.",
    )
    _require(all(part.ndim == 1 for part in start.values()), "The initial state has no batch or layer axis.")
    state = {name: torch.randn(rows, len(part)) for name, part in start.items()}
    batch = _batch(rows, steps) | {Columns.STATE_IN: state}
    try:
        whole = _call(module.forward_train, batch)
    except RuntimeError as error:
        _require(
            "hidden" not in str(error) and "hx" not in str(error),
            "Torch refused the state's shape. "
            "Make the LSTM with `batch_first=True`, and give each part of the "
            "state a first axis of size 1, for the one layer.",
        )
        raise
    _require(
        isinstance(whole, dict) and Columns.STATE_OUT in whole,
        "Return a dict with the logits, and the new state under `Columns.STATE_OUT`.",
    )
    _require(
        isinstance(new := whole[Columns.STATE_OUT], dict)
        and {name: x.shape for name, x in new.items()} == {name: x.shape for name, x in state.items()},
        "The state that goes out needs the keys and shapes of the one that came in: `[B, hidden]` each.",
    )
    _require(
        not _same(new, state), "The state that goes out is the one that came in. Return the LSTM's new one."
    )
    _check_policy_and_critic(module, batch)

    logits, values = [], []
    for t in range(steps):
        step = {
            Columns.OBS: {name: x[:, t : t + 1] for name, x in batch[Columns.OBS].items()},
            Columns.STATE_IN: state,
        }
        out = module.forward_exploration(step)
        logits.append(out[LOGITS])
        values.append(module.compute_values(step))
        _require(
            out[LOGITS].shape == (rows, 1, ACTIONS) and values[-1].shape == (rows, 1),
            "Keep the time axis on the logits and the values, even when it has a length of 1.",
        )
        state = out[Columns.STATE_OUT]
    fresh = batch | {Columns.STATE_IN: tree.map_structure(torch.zeros_like, state)}
    _require(
        not _close(whole[LOGITS], module.forward_train(fresh)[LOGITS]),
        "The policy ignores `Columns.STATE_IN`. "
        "Start the LSTM from it, and let the actor read the LSTM's output.",
    )
    _require(
        not _close(module.compute_values(batch), module.compute_values(fresh)),
        "The critic ignores `Columns.STATE_IN`. It needs the memory as much as the policy does.",
    )
    _require(
        _close(torch.cat(logits, 1), whole[LOGITS])
        and _close(torch.cat(values, 1), module.compute_values(batch)),
        "One step at a time, as in sampling, gives other outputs than the whole sequence, as in the loss. "
        "Do both parts of the state come back under their own names?",
    )
    seen = batch[Columns.OBS]["observation"].requires_grad_()
    last = module.forward_train(batch)[LOGITS][:, -1].sum()
    _require(
        torch.autograd.grad(last, seen)[0][:, 0].any(),
        "No gradient flows from the last step back to the first, so the memory cannot learn. "
        "Do not detach it.",
    )


# The config


class _Turns(MultiAgentEnv):
    """Three agents. Cat leaves after its one move, and ant is paid on the others' turns too."""

    TURNS = ("ant", "cat", "bee", "ant")

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.agents = self.possible_agents = ["cat", "ant", "bee"]
        self.observation_spaces = dict.fromkeys(self.agents, VIEW)
        self.action_spaces: dict[str, Any] = dict.fromkeys(self.agents, spaces.Discrete(ACTIONS))
        self.seeds: list[Any] = []
        self.finished = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        _require(seed is not None, "Pass each episode's seed on, as `env.reset(seed=seed)`.")
        self.seeds.append(seed)
        self.turn = 0
        return self._views("ant"), {}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        _require(
            self.turn < len(self.TURNS),
            'The episode was over. Stop when "__all__" is true in terminated or in truncated. '
            "If you merge the two dicts, one overwrites the other.",
        )
        mover = self.TURNS[self.turn]
        _require(
            "cat" not in actions or mover == "cat",
            "An agent acted after its own end flag was set. Leave it out.",
        )
        _require(
            set(actions) == {mover}, "The agents that act are those that have just been given an observation."
        )
        self.turn += 1
        over, by_time = self.turn == len(self.TURNS), self.seeds[-1] % 2 == 1
        self.finished += over
        next_ones = ["ant", "bee"] if over else [self.TURNS[self.turn]] + ["cat"] * (mover == "cat")
        ends = {"__all__": over} | ({"cat": True} if mover == "cat" else {})
        flags = ({"__all__": False}, ends) if by_time else (ends, {"__all__": False})
        return self._views(*next_ones), {mover: 1.0, "ant": float(self.seeds[-1])}, *flags, {}

    def _views(self, *agents: str) -> dict[str, dict[str, np.ndarray]]:
        """Action 0 is illegal on bee's turn, and only then."""
        mask = np.array([self.turn != self.TURNS.index("bee"), 1, 1, 1, 1], np.int8)
        return {agent: {"observation": np.zeros((2, 3), np.float32), "action_mask": mask} for agent in agents}


def _test_make_config(answer: Callable[..., Any]) -> None:
    agents = sorted(_Turns().possible_agents)
    for seed, lstm in ((0, False), (3, True)):
        config = answer(_Turns, seed, lstm)
        _require(isinstance(config, PPOConfig), "Return the `PPOConfig` itself, without building it.")
        _require(config.env is _Turns, "The config's env must be `env_class`: the class, not an instance.")
        _require(config.disable_env_checking, "Turn RLlib's env check off, since it ignores the mask.")
        _require(
            set(config.policies) == set(agents),
            "There must be one policy for each of `env_class().possible_agents`, under the agent's name.",
        )
        _require(
            not isinstance(config.policies, set) and list(config.policies) == agents,
            "Give the policies as a sorted list, so that a seed gives each the "
            "same weights in every process.",
        )
        _require(
            all(config.policy_mapping_fn(agent, None) == agent for agent in agents),
            "`policy_mapping_fn` must send each agent to the policy of its own name.",
        )
        _check_modules(config, agents, lstm)
        _require(
            (config.num_env_runners, config.num_envs_per_env_runner) == (0, 32),
            "Sample in this process, with no remote runners, from 32 envs.",
        )
        _require(
            config.episode_lookback_horizon >= 2 * len(agents),
            "Set `episode_lookback_horizon` to twice the number of agents, or turns and an LSTM will crash.",
        )
        _require(
            config.callbacks_on_sample_end,
            "Nothing counts illegal actions. Add the `on_sample_end` callback.",
        )
        # From the answer's own globals, where the reader may have tuned them.
        settings = getattr(answer, "__globals__", {}).get("PPO_SETTINGS", build.example.PPO_SETTINGS)
        for name, value in settings.items():
            _require(
                getattr(config, name) == value, f"`{name}` is not that of `PPO_SETTINGS`. Pass them all on."
            )
        _require(
            config.seed == 1000 * seed + 1, f"For `seed={seed}`, RLlib's seed must be {1000 * seed + 1}."
        )


def _check_modules(config: Any, agents: list[str], lstm: bool) -> None:
    spec = config.rl_module_spec
    _require(
        isinstance(spec, MultiRLModuleSpec) and set(spec.rl_module_specs) == set(agents),
        "`rl_module_spec` must be a `MultiRLModuleSpec` with an `RLModuleSpec` for each policy.",
    )
    _require(spec.multi_rl_module_class.__name__ == "SortedModules", "Hold the modules in a `SortedModules`.")
    spec = config.get_multi_rl_module_spec(spaces=dict.fromkeys(agents, (VIEW, spaces.Discrete(ACTIONS))))
    wanted = "MaskedLSTMModule" if lstm else "MaskedModule"
    for one in spec.rl_module_specs.values():
        _require(one.module_class.__name__ == wanted, f"With `lstm={lstm}`, every policy is a `{wanted}`.")
        _require(
            all(name in one.model_config for name in build.example.MODEL_CONFIG),
            "Give each `RLModuleSpec` the whole `MODEL_CONFIG`.",
        )


# Playing


def _test_load_modules(answer: Callable[..., Any]) -> None:
    example = build.example
    classes = {"ant": example.MaskedModule, "bee": example.MaskedLSTMModule}
    specs = {
        name: RLModuleSpec(kind, VIEW, spaces.Discrete(ACTIONS), model_config=example.MODEL_CONFIG)
        for name, kind in classes.items()
    }
    saved = MultiRLModuleSpec(example.SortedModules, rl_module_specs=specs).build()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = Path(scratch, "my run")
        saved.save_to_path(folder / "learner_group" / "learner" / "rl_module")
        for path in (folder, str(folder), folder.name):
            try:
                loaded = answer(path)
            except ValueError as error:
                _require(
                    "URI" not in str(error), "RLlib cannot open a relative path. Make it absolute first."
                )
                raise
            _require(
                isinstance(loaded, dict) and set(loaded) == set(classes),
                "Return a plain dict with every policy in the checkpoint, whatever their names.",
            )
            for name, module in loaded.items():
                _require(
                    isinstance(module, RLModule) and _same(module.get_state(), saved[name].get_state()),
                    "Each value must be the `RLModule` of that name, with the weights that were saved.",
                )


class _Adder(TorchRLModule):
    """Slightly prefers the action that its observation names, or with memory, the sum of all so far."""

    def get_initial_state(self) -> dict[str, Tensor]:
        return {"total": torch.ones(1)} if self.model_config["memory"] else {}

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        obs, axes = batch[Columns.OBS], (1, 1) if self.is_stateful() else (1,)
        _require(
            isinstance(obs, dict)
            and set(obs) == set(VIEW)
            and all(isinstance(x, Tensor) for x in obs.values()),
            "The module needs the whole observation under `Columns.OBS`, as a dict of tensors.",
        )
        _require(
            all(obs[name].shape == (*axes, *(VIEW[name].shape or ())) for name in VIEW),
            "A module with memory needs a batch axis and a time axis on each part of the observation."
            if self.is_stateful()
            else "A module without memory needs a batch axis on each part of the "
            "observation, and no time axis.",
        )
        total, out = obs["observation"].sum().reshape(1, 1), {}
        if self.is_stateful():
            state = batch.get(Columns.STATE_IN) or {}
            _require(
                "total" in state and state["total"].shape == (1, 1),
                "Pass the module's own state under `Columns.STATE_IN`. The initial one needs a batch axis; "
                "the one that comes out has it already.",
            )
            total = total + state["total"]
            out[Columns.STATE_OUT] = {"total": total}
        return out | {LOGITS: 0.01 * torch.eye(ACTIONS)[int(total) % ACTIONS].reshape(*axes, ACTIONS)}


def _test_player(answer: Any) -> None:
    def moves(player: Any, *numbers: int) -> list[int]:
        corner = np.array([[1, 0, 0], [0, 0, 0]], np.float32)
        taken = [
            player.act({"observation": n * corner, "action_mask": np.ones(ACTIONS, np.int8)}) for n in numbers
        ]
        _require(
            all(isinstance(action, int | np.integer) for action in taken), "`act` must return a plain `int`."
        )
        return taken

    plain, recurrent = (
        _Adder(observation_space=VIEW, action_space=spaces.Discrete(ACTIONS), model_config={"memory": memory})
        for memory in (False, True)
    )
    numbers = [3, 1, 4, 0, 2, 2, 4]
    _require(
        moves(answer(plain), *numbers) == numbers, "Take the action with the highest logit. Do not sample."
    )
    player = answer(recurrent)
    _require(
        moves(player, 1) == [2], "A new player starts from `module.get_initial_state()`, which need not be 0."
    )
    _require(
        moves(player, 1, 1) == [3, 4],
        "The memory is lost between steps. Keep `Columns.STATE_OUT` for the next.",
    )
    player.reset()
    _require(moves(player, 1) == [2], "`reset` must go back to the module's initial state.")
    moves(answer(recurrent), 2)
    _require(moves(player, 1) == [3], "Two players with one module share a state. Keep it on the player.")


class _Stubborn:
    """Always takes action 0, and notes what it is asked to do."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def reset(self) -> None:
        self.calls.append("reset")

    def act(self, obs: dict[str, np.ndarray]) -> int:
        _require(set(obs) == set(VIEW), "Give a player its own agent's observation, whole.")
        self.calls.append("act")
        return 0


def _test_play(answer: Callable[..., Any]) -> None:
    env = _Turns()
    players = {agent: _Stubborn() for agent in env.possible_agents}
    result = answer(env, players, range(4, 7))
    _require(env.seeds == [4, 5, 6], "Play exactly one episode for each seed, in order.")
    _require(
        isinstance(result, tuple)
        and len(result) == 2
        and isinstance(result[0], dict)
        and set(result[0]) == set(players),
        "Return two things: a dict of mean returns by agent, and the count of illegal actions.",
    )
    _require(
        env.finished == 3,
        'An episode was left unfinished. Play on until "__all__" is true, even if an agent has left, '
        "and start each episode with no agent counted as gone.",
    )
    for agent, player in players.items():
        _require(
            player.calls.count("reset") >= 3, "Reset every player before every episode, or memories leak."
        )
        _require(
            player.calls == ["reset", *["act"] * env.TURNS.count(agent)] * 3,
            "Reset each player once before an episode, and call `act` once for each of its agent's moves.",
        )
    expect(
        [result[0][agent] for agent in ("ant", "bee", "cat")],
        [20, 1, 1],
        mistakes={
            "These are sums over the episodes. Return the means.": [60, 3, 3],
            "A reward can arrive on another agent's turn. Add up all of the rewards dict.": [10, 1, 1],
            "The last step's rewards are missing. Add them before you leave the loop.": [15, 1, 1],
            "Only the last episode is counted. Return the mean over all of them.": [24, 1, 1],
        },
        case="For the three agents' mean returns",
    )
    _require(
        result[1] == 3,
        f"There were 3 illegal actions in all, but you count {result[1]}. Look each action up in the mask "
        "that its agent had when it chose.",
    )


build = Build(
    "masked_marl",
    [
        Step(
            "Fishery",
            _test_fishery,
            hints=[
                "Three things describe the game: the day, today's fish, and for each ground the days for "
                "which it stays closed. One helper can shuffle the shoals and make both observations.",
                "The order in `step`: pay from today's fish and closures, count the closures down, "
                "close what was just fished, and only then start the new day.",
                "`self.np_random.permutation(SHOALS)` shuffles. `MultiBinary` holds `np.int8` arrays.",
            ],
        ),
        Step(
            "mask_logits",
            _test_mask_logits,
            hints=[
                "A logit of 0 is not a probability of 0, so multiplying by the mask will not do.",
                "`mask == 0` works for any dtype. Look at `Tensor.masked_fill` or `torch.where`.",
            ],
        ),
        Step(
            "MaskedModule",
            _test_module,
            hints=[
                "Two small `nn.Sequential`s do it, one ending in a logit for each action and one in a value.",
                'Both read `features_of(batch)`. The mask is `batch[Columns.OBS]["action_mask"]`.',
                "The critic's output is `[B, 1]`, and PPO wants `[B]`.",
            ],
        ),
        Step(
            "MaskedLSTMModule",
            _test_lstm_module,
            hints=[
                "Write one helper that runs the LSTM over a batch, and call it from both `_forward` and "
                "`compute_values`.",
                "`output, (h, c) = self.lstm(features, (h, c))`, where `h` and `c` are `[1, B, hidden]`. "
                "`x[None]` adds that first axis, and `x[0]` takes it off.",
                "The heads read `torch.cat([features, output], -1)`. `nn.Linear` leaves the time axis alone.",
            ],
        ),
        Step(
            "make_config",
            _test_make_config,
            hints=[
                "Start with the sorted names, the module class, and a dict with an "
                "`RLModuleSpec` for each name.",
                "Each of the config's methods returns the config, so the table's rows make one chain.",
            ],
        ),
        Step(
            "load_modules",
            _test_load_modules,
            hints=["`Path(checkpoint).resolve()` is absolute. Add the three folders below it with `/`."],
        ),
        Step(
            "Player",
            _test_player,
            hints=[
                "A module without memory has the initial state `{}`, so the same `reset` serves both kinds.",
                "`torch.tensor(value)[None]` adds one axis, and `[None, None]` two.",
                "With one row and one step, `argmax()` over all the logits is the action.",
            ],
        ),
        Step(
            "play",
            _test_play,
            hints=[
                "Keep a set of the names whose terminated or truncated flag has been true in this episode. "
                'The episode is over once "__all__" is in it.',
                "Count illegal actions before `env.step`, while you still have the masks that they answer.",
            ],
        ),
    ],
)
