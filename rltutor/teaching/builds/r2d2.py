"""Build 14: the checks and hints for examples/r2d2_team.py."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import ray
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env import MultiAgentEnv
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from torch import Tensor

from rltutor.runtime.session import start
from rltutor.teaching.build import Build, Step
from rltutor.teaching.exercise import Mistake, expect
from rltutor.teaching.source import notebook

_ACTIONS = 5
_TICK = 1e-5  # What each env step adds to a reward that tells when it was paid.
_SEEN = spaces.Dict(observation=spaces.Box(-1, 1, (2, 4)), action_mask=spaces.MultiBinary(_ACTIONS))


def _setting(name: str) -> Any:
    """A constant of the example, or the value that the reader has given it."""
    return notebook().get(name, getattr(build.example, name))


def _masks(*shape: int) -> Tensor:
    """Random masks `[*shape, _ACTIONS]`, with two legal actions in each row."""
    return torch.rand(*shape, _ACTIONS).argsort(-1) < 2


def _best(q: Tensor, mask: Tensor) -> Tensor:
    return q.masked_fill(~mask, -torch.inf).argmax(-1)


def _at(values: Tensor, actions: Tensor) -> Tensor:
    return values.gather(-1, actions.long()[..., None])[..., 0]


def _part(result: Any, key: str, source: str) -> Any:
    if not isinstance(result, dict) or key not in result:
        raise Mistake(f'{source} should be a dict with the key "{key}".')
    return result[key]


def _check_actions(actions: Any, mask: Tensor, when: str) -> None:
    if not isinstance(actions, Tensor) or actions.is_floating_point() or actions.shape != mask.shape[:-1]:
        raise Mistake(
            f"For a mask of shape {list(mask.shape)}, the actions should be an integer tensor of shape "
            f"{list(mask.shape[:-1])}: one for each row."
        )
    if not _at(mask, actions).all():
        raise Mistake(f"An illegal action was chosen {when}")


def _test_td_target(answer: Any) -> None:
    rewards, values, ended = torch.randn(2, 3), torch.randn(2, 3), torch.eye(2, 3, dtype=torch.bool)
    mistakes = {
        "Your target bootstraps past a terminal step. Nothing follows one.": rewards + 0.7 * values,
        "A terminal step still pays its reward. Only what follows is 0.": (rewards + 0.7 * values) * ~ended,
        "The next value is not discounted by `gamma`.": rewards + values * ~ended,
        "You bootstrap only where `terminated` is True, not where it is False.": rewards
        + 0.7 * values * ended,
    }
    expect(answer(rewards, values, ended, 0.7), rewards + 0.7 * values * ~ended, mistakes=mistakes)


def _test_n_step_target(answer: Any) -> None:
    reference = build.example.n_step_target
    (rewards, values), steps = torch.randn(2, 4, 6).round(decimals=1), torch.arange(6)
    valid = (steps >= torch.tensor([[0], [0], [0], [2]])) & (steps < torch.tensor([[6], [4], [3], [6]]))
    ended = steps == torch.tensor([[-1], [3], [-1], [5]])

    def agree(one: Tensor, other: Tensor) -> bool:
        return torch.allclose(one[valid].float(), other[valid].float(), atol=1e-4, equal_nan=True)

    for n in (3, 1, 2, 8):
        arguments = rewards.clone(), values.clone(), ended, valid
        got = answer(*arguments, 0.7, n)
        if not (torch.equal(arguments[0], rewards) and torch.equal(arguments[1], values)):
            raise Mistake("Your function changes its arguments in place. Work on a `.clone()`.")
        if not isinstance(got, Tensor) or got.shape != valid.shape:
            raise Mistake("Return a tensor `[B, T]`, with a target for every step, the last ones too.")
        repadded = answer(rewards + 10 * ~valid, values + 10 * ~valid, ended, valid, 0.7, n)
        if not agree(got, repadded):
            raise Mistake("Your targets take in padding. Go on to step t + 1 only if that step is valid.")
        last = valid & ~torch.cat([valid[:, 1:], torch.zeros(4, 1, dtype=torch.bool)], 1)
        mistakes = {
            "Your targets bootstrap past a terminal step.": (torch.zeros_like(ended), n),
            "The last valid step must bootstrap, unless it is terminated.": (ended | last, n),
            "Your targets hold one reward too many.": (ended, n + 1),
            "Your targets hold one reward too few.": (ended, n - 1),
        }
        want = reference(rewards, values, ended, valid, 0.7, n)
        if agree(got, want):
            continue
        for text, (e, k) in mistakes.items():
            if agree(got, reference(rewards, values, e, valid, 0.7, k)):
                raise Mistake(text)
        blank = torch.zeros_like(values)
        if agree(*(f(rewards.clone(), blank.clone(), ended, valid, 0.7, n) for f in (answer, reference))):
            raise Mistake(
                "Your rewards add up, but the bootstrap is wrong. After k rewards it is the `next_values` of "
                "the last of those steps, discounted k times. Near the end of a stretch, k is less than `n`."
            )
        for row, kept in enumerate(valid):  # A row is short enough to be shown whole.
            paid, after = (np.round(x[row, kept].tolist(), 2).tolist() for x in (rewards, values))
            case = f"With n = {n} and gamma = 0.7, for rewards {paid} and next values {after}"
            expect(got[row, kept], want[row, kept], case=case + " that terminate" * bool(ended[row].any()))


def _test_epsilon_greedy(answer: Any) -> None:
    q, mask = torch.randn(2000, 3, _ACTIONS), _masks(2000, 3)
    given = q.clone()
    greedy = answer(given, mask, 0.0)
    if not torch.equal(given, q):
        raise Mistake("Your function changes `q` in place, and the caller still needs it.")
    if isinstance(greedy, Tensor) and torch.equal(greedy, (q * mask).argmax(-1)):
        raise Mistake("Multiplying by the mask gives an illegal action 0, which beats any negative value.")
    _check_actions(greedy, mask, "greedily. Rule those out before you take the best.")
    if not torch.equal(greedy, _best(q, mask)):
        raise Mistake("With `epsilon` 0, every row should get its legal action of highest value.")
    drawn = answer(q.clone(), mask, 1.0)
    _check_actions(drawn, mask, "in exploration. The random draw needs the mask too.")
    if (drawn != greedy).float().mean() > 0.9:
        raise Mistake("The random draw is among all the legal actions, the best one included.")
    if abs((drawn == mask.int().argmax(-1)).float().mean() - 0.5) > 0.04:
        raise Mistake("With `epsilon` 1, each legal action should be as likely as any other.")
    shares = torch.stack([(answer(q.clone(), mask, 0.3) != greedy).float().mean() for _ in range(12)])
    if shares.std() > 0.05:
        raise Mistake("All rows explore at once or not at all. Toss a coin for each row.")
    if abs(shares.mean() - 0.15) > 0.015:
        raise Mistake(
            f"With `epsilon` 0.3 and two legal actions, 15% of choices should differ from the best, "
            f"but {shares.mean():.0%} do. Toss one coin for each row."
        )
    try:
        answer(q[:2].clone(), torch.zeros_like(mask[:2]), 1.0)
    except (RuntimeError, ValueError, IndexError):
        raise Mistake("A row with no legal action raises an error. Any action will do for it.") from None


def _test_double_q_value(answer: Any) -> None:
    online, target, mask = torch.randn(8, 4, _ACTIONS), torch.randn(8, 4, _ACTIONS), _masks(8, 4)
    mistakes = {
        "The target can pick an illegal action. Choose among the legal ones.": _at(target, online.argmax(-1)),
        "Multiplying by the mask lets an illegal action's 0 beat negative values.": _at(
            target, (online * mask).argmax(-1)
        ),
        "This is single Q-learning: the target network both chooses and judges.": _at(
            target, _best(target, mask)
        ),
        "The online network both chooses and judges. The target network should judge.": _at(
            online, _best(online, mask)
        ),
        "The roles are swapped: the online network chooses, and the target network judges.": _at(
            online, _best(target, mask)
        ),
    }
    expect(answer(online.clone(), target.clone(), mask), _at(target, _best(online, mask)), mistakes=mistakes)
    mask[0] = False
    if answer(online, target, mask)[0].any():
        raise Mistake("A row with no legal action should be worth 0.")


def _module_batch(module: Any, rows: int, steps: int) -> dict[str, Any]:
    obs = {"observation": torch.randn(rows, steps, 2, 4), "action_mask": _masks(rows, steps).to(torch.int8)}
    state = {key: torch.randn(rows, *part.shape) for key, part in module.online.initial_state().items()}
    return {"obs": obs, "state_in": state}


def _check_networks(module: Any) -> None:
    if not all(isinstance(getattr(module, name, None), torch.nn.Module) for name in ("online", "target")):
        raise Mistake("`setup` should make two networks, `self.online` and `self.target`.")
    for online, target in zip(module.online.parameters(), module.target.parameters(), strict=True):
        if online.data_ptr() == target.data_ptr():
            raise Mistake("`online` and `target` share their weights. The target needs a copy of its own.")
        if not torch.equal(online, target):
            raise Mistake("The target network should start with the online network's weights.")
        if not online.requires_grad:
            raise Mistake("The online network is frozen too. Freeze only the copy.")
    state, want = module.get_initial_state(), module.online.initial_state()
    if not isinstance(state, dict) or {k: v.shape for k, v in state.items()} != {
        k: v.shape for k, v in want.items()
    }:
        raise Mistake("`get_initial_state` should give the network's initial state, with no batch axis.")


def _check_acting(module: Any) -> None:
    batch = _module_batch(module, 4000, 1)
    seen, state, mask = batch["obs"]["observation"], batch["state_in"], batch["obs"]["action_mask"].bool()
    q, after = module.online(seen, state)
    blank = {key: torch.zeros_like(part) for key, part in state.items()}
    greedy, exploring = module.forward_inference(deepcopy(batch)), module.forward_exploration(deepcopy(batch))
    for out, when in ((greedy, "in greedy play"), (exploring, "in exploration")):
        _check_actions(_part(out, "actions", f"The output {when}"), mask, f"{when}. Use the batch's mask.")
        mistakes = {
            "`state_out` is the state that came in, so the agent never remembers anything.": state,
            "The network starts from zeros at each step. Give it `state_in`.": module.online(seen, blank)[1],
            "The target network is acting. Act with the online one.": module.target(seen, state)[1],
        }
        for key in after:
            got = _part(_part(out, "state_out", f"The output {when}"), key, "`state_out`")
            expect(got, after[key], mistakes={text: wrong[key] for text, wrong in mistakes.items()})
    if not torch.equal(greedy["actions"], _best(q, mask)):
        raise Mistake("`_forward_inference` should always take the best legal action.")
    if abs((exploring["actions"] != _best(q, mask)).float().mean() - _setting("EPSILON") / 2) > 0.035:
        raise Mistake("`_forward_exploration` should explore at the rate `EPSILON`.")


def _check_training_pass(module: Any) -> None:
    batch = _module_batch(module, 3, 4)
    seen, state = batch["obs"]["observation"], batch["state_in"]
    blank = {key: torch.zeros_like(part) for key, part in state.items()}
    out = module.forward_train(deepcopy(batch))
    pairs = {"q": (module.online, module.target), "q_target": (module.target, module.online)}
    for key, (network, other) in pairs.items():
        got = _part(out, key, "The output of `_forward_train`")
        if got.min() < -1e3:
            raise Mistake(f"`{key}` is masked. Give the plain values: the learner applies the mask.")
        mistakes = {
            f"`{key}` comes from the wrong network.": other(seen, state)[0],
            f"`{key}` starts from zeros, and not from the window's stored state.": network(seen, blank)[0],
        }
        expect(got, network(seen, state)[0], mistakes=mistakes, case=f"As `{key}`")
    if not out["q"].requires_grad:
        raise Mistake("`q` has no gradient, so nothing could be learned.")
    if out["q_target"].requires_grad:
        raise Mistake("A gradient can reach the target network through `q_target`. Freeze that network.")


def _test_module(answer: Any) -> None:
    module = answer(observation_space=_SEEN, action_space=spaces.Discrete(_ACTIONS), model_config={})
    _check_networks(module)
    try:
        fits = module.online(torch.zeros(1, 1, 2, 4), _module_batch(module, 1, 1)["state_in"])[0].numel()
    except RuntimeError:
        fits = 0
    if fits != _ACTIONS:
        raise Mistake("The network does not fit another env. Take its sizes from the module's two spaces.")
    with torch.no_grad():
        for weights in module.target.parameters():
            weights += 0.1 * torch.randn_like(weights)
    _check_acting(module)
    _check_training_pass(module)


def _piece(first: int, size: int, **ending: bool) -> SingleAgentEpisode:
    """Steps `first` to `first + size`. Whatever belongs to step t holds t, as does the state before it."""

    def obs(t: int) -> dict[str, np.ndarray]:
        return {"observation": np.full((2, 4), t, np.float32), "action_mask": np.arange(_ACTIONS) != t % 5}

    piece = SingleAgentEpisode()
    piece.add_env_reset(obs(0))
    for t in range(first + size):
        if t == first > 0:
            piece = piece.cut(len_lookback_buffer=1)
        outputs = {"state_out": {key: np.full(3, t + 1, np.float32) for key in "hc"}}
        flags = ending if t == first + size - 1 else {}
        piece.add_env_step(obs(t + 1), t, t, extra_model_outputs=outputs, **flags)
    return piece.to_numpy()


def _check_window(window: Any, piece: SingleAgentEpisode, length: int, burn_in: int) -> list[int]:
    """Check one window of a `_piece`, and return the steps that are valid in it."""
    keys = ("actions", "rewards", "terminated", "valid")
    column = {key: np.asarray(_part(window, key, "Each window")) for key in keys}
    obs = {key: np.asarray(_part(_part(window, "obs", "Each window"), key, "`obs`")) for key in _SEEN}
    if any(part.shape[:1] != (length + 1,) for part in obs.values()):
        raise Mistake("Each part of `obs` needs `length + 1` rows, padded if need be: targets look ahead.")
    if wrong := [key for key in keys if column[key].shape != (length,)]:
        raise Mistake(f"`{wrong[0]}` should have the shape `[length]` in every window, padded if need be.")
    if [column[key].dtype.kind for key in keys] != list("ifbb"):
        raise Mistake("Use integers for `actions`, floats for `rewards`, and booleans for the two flags.")

    first, end, valid = int(obs["observation"][0, 0, 0]), piece.t, column["valid"]
    steps, shown = np.arange(first, first + length), np.arange(first, min(first + length, end) + 1)
    real = steps < end
    if not np.array_equal(obs["observation"][: len(shown), 0, 0], shown):
        raise Mistake("`obs` should run in order, up to the observation after the window's last real step.")
    if not np.array_equal(obs["action_mask"][: len(shown)].argmin(-1), shown % 5):
        raise Mistake("Each mask should stand beside its own observation.")
    if any((column[key] != steps)[real].any() for key in ("actions", "rewards")):
        raise Mistake("Row t should hold the action chosen on observation t, and the reward for it.")
    if (valid & ~real).any():
        raise Mistake("Padding is marked as valid, so it would change the loss.")
    if first > piece.t_started and valid[:burn_in].any():
        raise Mistake(
            "The first `burn_in` steps of a later window only warm the state up. They are not valid."
        )
    if not valid.any():
        raise Mistake("A window has no valid step. Stop once every step of the piece is covered.")
    if not np.array_equal(column["terminated"][real], (steps[real] == end - 1) & piece.is_terminated):
        raise Mistake(
            "`terminated` is True only at the last step of a piece that `is_terminated`. "
            "A time limit, a cut and a window's edge are no termination."
        )
    mistakes = {
        "`state_in` is the state after the window's first step. You need the one before it.": first + 1,
        "A window in mid-episode starts from the initial state. Use the stored one: mind `t_started`.": -1,
        "`state_in` is the state from the end of the piece. Step 0 has `initial_state`, and a later piece's "
        "first step needs `neg_index_as_lookback=True`.": end,
    }
    for key in "hc":
        got = _part(_part(window, "state_in", "Each window"), key, "`state_in`")
        wrongs = {text: np.full(3, value) for text, value in mistakes.items()}
        expect(got, np.full(3, first or -1), mistakes=wrongs, case=f"As the state before step {first}")
    return steps[valid].tolist()


def _test_cut_windows(answer: Any) -> None:
    pieces = [
        _piece(0, 13, terminated=True),
        _piece(0, 10, truncated=True),
        _piece(5, 11),
        _piece(0, 1, terminated=True),
        _piece(3, 2),
    ]
    for length, burn_in in ((6, 2), (4, 0)):
        for piece in pieces:
            windows = answer(piece, {key: -torch.ones(3) for key in "hc"}, length, burn_in)
            if windows is None or isinstance(windows, dict):
                raise Mistake("Return a list of windows, or yield them one by one.")
            trained = [t for window in windows for t in _check_window(window, piece, length, burn_in)]
            if len(trained) > len(set(trained)):
                raise Mistake(
                    "Some steps are valid in two windows. Start one every `length - burn_in` steps."
                )
            if missing := sorted(set(range(piece.t_started, piece.t)) - set(trained)):
                cause = (
                    "A piece's first window has no burn-in, however short the piece is."
                    if missing[0] == piece.t_started
                    else "Start a window every `length - burn_in` steps, until the piece is covered."
                )
                raise Mistake(f"Some steps are valid in no window, and would never be trained on. {cause}")


def _check_loss(learner: Any) -> None:
    steps, example, gamma = torch.arange(6), build.example, learner.config.gamma
    valid = (steps >= torch.tensor([[0], [0], [2], [0]])) & (steps < torch.tensor([[6], [4], [6], [2]]))
    mask, ended = _masks(4, 7), steps == torch.tensor([[-1], [3], [-1], [-1]])
    q, q_target = (torch.randn(4, 7, _ACTIONS, requires_grad=True) for _ in range(2))
    actions, rewards = _best(torch.rand(4, 6, _ACTIONS), mask[:, :-1]), torch.randn(4, 6)

    def yours(rewards: Tensor) -> Any:
        obs = {"observation": torch.zeros(4, 7, 3, 6), "action_mask": mask.to(torch.int8)}
        batch = {"obs": obs, "actions": actions, "rewards": rewards, "terminated": ended, "valid": valid}
        out = {"q": q.clone(), "q_target": q_target.clone()}
        return learner.compute_loss_for_module(
            module_id="team", config=learner.config, batch=batch, fwd_out=out
        )

    def loss(
        values: Tensor, n: int = _setting("N_STEP"), ended: Tensor = ended, gamma: float = gamma
    ) -> Tensor:
        targets = example.n_step_target(rewards, values.detach(), ended, valid, gamma, n)
        return (_at(q[:, :-1], actions) - targets)[valid].square().mean()

    got = yours(rewards)
    if not isinstance(got, Tensor) or got.ndim:
        raise Mistake("The loss should be a tensor that holds a single number.")
    if not torch.allclose(got, yours(rewards + 10 * ~valid)):
        raise Mistake("Padding or burn-in changes your loss. Only the valid steps count.")
    values = _at(q_target, _best(q, mask))
    want = loss(values[:, 1:])
    mistakes = {
        "Padding changes your loss: divide by the number of valid steps.": want * valid.float().mean(),
        "Take the mean over the valid steps, not the sum.": want * valid.sum(),
        "Step t bootstraps from itself. It should look at step t + 1.": loss(values[:, :-1]),
        "The target can pick an illegal action.": loss(_at(q_target, q.argmax(-1))[:, 1:]),
        "The target uses the mask of step t. It needs that of step t + 1.": loss(
            _at(q_target[:, 1:], _best(q[:, 1:], mask[:, :-1]))
        ),
        "This is single Q-learning. `q` should choose the next action.": loss(
            _at(q_target, _best(q_target, mask))[:, 1:]
        ),
        "The next value comes from `q`. It should come from `q_target`.": loss(_at(q, _best(q, mask))[:, 1:]),
        "Take the discount from `config.gamma`, not from `GAMMA`.": loss(
            values[:, 1:], gamma=_setting("GAMMA")
        ),
        "These are one-step targets. Use `N_STEP` rewards.": loss(values[:, 1:], n=1),
        "Your targets bootstrap past a terminal step.": loss(values[:, 1:], ended=torch.zeros_like(ended)),
    }
    if not torch.allclose(got, want / 2):  # Half the squared error is as good.
        expect(got, want, mistakes=mistakes, case="As the loss of a batch")
    if not got.requires_grad:
        raise Mistake("The loss has no gradient. Only the targets should be detached.")
    got.backward()
    if q_target.grad is not None and q_target.grad.any():
        raise Mistake("A gradient flows through the targets, towards the target network. Detach them.")
    if q.grad is None:
        raise Mistake("No gradient reaches `q`. Only the targets should be detached.")


def _test_learner(answer: Any) -> None:
    env = build.example.Patrol()
    config = build.example.make_config(build.example.Patrol, 0).debugging(seed=None)
    config.training(gamma=0.6, lr=0.02).learners(learner_class=answer)
    policies = dict.fromkeys(("team", "rivals"), (env.observation_spaces[0], env.action_spaces[0]))
    learner = config.multi_agent(policies=set(policies)).build_learner(spaces=policies)
    module, rivals = learner.module["team"], learner.module["rivals"]
    groups = [g for _, optimizer in learner.get_optimizers_for_module("team") for g in optimizer.param_groups]
    trained = {id(weights) for group in groups for weights in group["params"]}
    if any(id(weights) not in trained for weights in module.online.parameters()):
        raise Mistake("Register an optimizer with all of the online network's weights, as a list.")
    if any(group["lr"] != 0.02 for group in groups):
        raise Mistake("The optimizer's learning rate should be `config.lr`.")
    _check_loss(learner)

    def flat(network: Any) -> Tensor:
        return torch.nn.utils.parameters_to_vector(network.parameters()).detach()

    with torch.no_grad():
        for weights in (*module.online.parameters(), *rivals.online.parameters()):
            weights += torch.randn_like(weights)
    rivals_target = flat(rivals.target)
    online, target, tau = flat(module.online), flat(module.target), _setting("TAU")
    learner.after_gradient_based_update(timesteps={})
    if torch.equal(flat(module.target), target) != torch.equal(flat(rivals.target), rivals_target):
        raise Mistake("With two policies, only one target network moves. Loop over `self.module.values()`.")
    if not torch.equal(flat(module.online), online):
        raise Mistake("The online network moved after the update. It is the target that follows.")
    mistakes = {
        "The target network never moves. Change its weights in place.": target,
        "The target network jumps all the way. Move it by the share `TAU`.": online,
        "`TAU` is the share that the target moves, not the share that it keeps.": online.lerp(target, tau),
    }
    expect(flat(module.target), target.lerp(online, tau), mistakes=mistakes, case="As the target's weights")


@contextmanager
def _flooding(answer: Any) -> Iterator[list]:
    """Have the `cut_windows` that `answer` calls fill a whole replay with each piece. Yields what it cut."""
    names, pieces = inspect.unwrap(answer.training_step).__globals__, []
    cut = names["cut_windows"]

    def flood(*arguments: Any, **named: Any) -> list[dict]:
        pieces.append(list(cut(*arguments, **named)))
        return pieces[-1] * (_setting("CAPACITY") // len(pieces[-1]) + 1)

    names["cut_windows"] = flood
    try:
        yield pieces
    finally:
        names["cut_windows"] = cut


def _test_algorithm(answer: Any) -> None:
    example, batches = build.example, []

    class Stamped(example.Patrol):  # type: ignore[name-defined]
        """Each reward tells whose it is, and when it was paid."""

        clock = 0

        def step(self, actions: dict) -> tuple:
            obs, _, *rest = super().step(actions)
            self.clock += 1
            return obs, {agent: agent + self.clock * _TICK for agent in self.agents}, *rest

    class Watched(example.R2D2Learner):  # type: ignore[name-defined]
        def compute_loss_for_module(self, **arguments: Any) -> Tensor:
            batches.append((int(arguments["module_id"]), arguments["batch"]))
            return super().compute_loss_for_module(**arguments)

    def paid() -> list[Tensor]:
        """The rewards in each of the first policy's batches."""
        return [batch["rewards"][batch["valid"]] for owner, batch in batches if owner == 0]

    updates, size = 4, _setting("BATCH_SIZE")
    steps = updates * _setting("STEPS_PER_UPDATE")
    config = example.make_config(Stamped, 0).learners(learner_class=Watched)
    config.multi_agent(policies={"0", "1"}, policy_mapping_fn=lambda agent, *_, **__: str(agent))
    config.env_runners(num_envs_per_env_runner=1, rollout_fragment_length=steps)
    config.reporting(min_sample_timesteps_per_iteration=0)
    if not ray.is_initialized():
        start(repairs=False)
    algo = answer(config=config)
    try:
        algo.train()
        first_round = paid()
        batches.clear()
        result = algo.train()
        acting, learned = algo.env_runner.module.get_state(), algo.learner_group.get_weights()
    finally:
        algo.stop()

    if not batches:
        raise Mistake("The learner is never updated. Call `self.learner_group.update`.")
    if {owner for owner, _ in batches} != {0, 1}:
        raise Mistake(
            "With two policies, only one is trained. Store every agent's piece, by its `module_id`."
        )
    if len(batches) != 2 * updates:
        raise Mistake(
            f"{steps} env steps should pay for {updates} updates of each policy, but you made "
            f"{len(batches) / 2:g}. Count env steps, not agent steps or windows."
        )
    if any(batch["rewards"].shape != (size, _setting("WINDOW")) for _, batch in batches):
        raise Mistake("Each policy's batch should hold `BATCH_SIZE` windows of `WINDOW` steps.")
    if any((batch["rewards"][batch["valid"]].long() != owner).any() for owner, batch in batches):
        raise Mistake("A policy is trained on another's windows. Keep a replay for each `module_id`.")
    drawn = paid()
    old = torch.cat(drawn) < (steps + 0.5) * _TICK
    if not old.any():
        raise Mistake("Only the newest windows are replayed. The replay should outlive a training step.")
    if old.all():
        raise Mistake("The newest windows are never drawn. Add them to the replay, and draw from all of it.")
    if all(torch.equal(rewards, drawn[0]) for rewards in drawn):
        raise Mistake("Every update gets the same batch. Draw a new one each time.")
    if any(not np.array_equal(acting["0"][key], weights) for key, weights in learned["0"].items()):
        raise Mistake("The runner still acts with old weights. End the step with `sync_weights`.")
    if result.get("num_env_steps_sampled_lifetime") != 2 * steps:
        raise Mistake(
            "RLlib has not counted the steps, so `train()` would never return. Pass the runners' metrics to "
            "`self.metrics.aggregate`, once."
        )

    batches.clear()
    algo = answer(config=config)
    try:
        algo.train()
        if not all(map(torch.equal, paid(), first_round)):
            raise Mistake("Two runs with one seed draw different windows. Seed the draws from `config.seed`.")
        with _flooding(answer) as flooded:
            algo.train()
            batches.clear()
            algo.train()
    finally:
        algo.stop()
    if flooded and (torch.cat(paid()) < (2 * steps + 0.5) * _TICK).any():
        raise Mistake("Old windows are never dropped. A replay should keep only the latest `CAPACITY`.")


class _Relay(MultiAgentEnv):
    """Agent "a" acts at every step, "b" at every other, and "c" leaves early.

    An observation holds the episode's seed, the agent's number and how often it has acted. An action is
    right if it is the sum of those modulo `_ACTIONS`, unless `any_action` is set.
    """

    def __init__(self, *, any_action: bool = False) -> None:
        super().__init__()
        self.agents, self.possible_agents = list("abc"), list("abc")
        self.any_action, self.returns = any_action, dict[int, float]()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is None:
            raise Mistake("Start each episode with `env.reset(seed=seed)`.")
        self.episode, self.t, self.acted, self.due = seed, 0, dict.fromkeys("abc", 0), set("abc")
        self.returns[seed] = 0.0
        return {agent: self._obs(agent) for agent in "abc"}, {}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        if not self.due:
            raise Mistake(
                'You step on after the end. Look at "__all__" in both `terminated` and `truncated`.'
            )
        if set(actions) != self.due:
            raise Mistake("Act for just the agents in `obs` that are neither terminated nor truncated.")
        for agent, action in actions.items():
            if not isinstance(action, int | np.integer):
                raise Mistake("The env wants each action as a plain integer, with no batch or time axis.")
            if action != self._obs(agent).sum() % _ACTIONS and not self.any_action:
                raise Mistake(
                    'Play the module\'s "actions", or else the largest of its "action_dist_inputs".'
                )
            self.acted[agent] += 1
        self.t += 1
        over = self.t == 5 + self.episode
        shown = "a" + "b" * (self.t % 2 == 0) + "c" * (self.t <= 2)
        self.due = set() if over else set(shown) - ({"c"} if self.t == 2 else set())
        rewards = {"a": 1.0, "b": float(actions["a"])}
        self.returns[self.episode] += sum(rewards.values())
        ends, never = {"c": self.t == 2, "__all__": over}, {"__all__": False}
        flags = (ends, never) if self.episode % 2 else (never, ends)
        return {agent: self._obs(agent) for agent in shown}, rewards, *flags, {}

    def _obs(self, agent: str) -> np.ndarray:
        return np.array([self.episode, "abc".index(agent), self.acted[agent]], np.float32)


class _Witness(TorchRLModule):
    """Plays `_Relay`. Its nested state is its last observation, so it can tell whose state it is given."""

    def get_initial_state(self) -> dict[str, Any]:
        return {"actor": {"h": -torch.ones(3)}}

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        raise Mistake("Play greedily, with `forward_inference`.")

    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        obs = _part(batch, "obs", "The module's input")
        state = _part(_part(batch, "state_in", "The module's input"), "actor", "The state of this module")[
            "h"
        ]
        if not (isinstance(obs, Tensor) and isinstance(state, Tensor)):
            raise Mistake("A module takes tensors. `convert_to_torch_tensor` converts a whole nested dict.")
        if obs.shape[1:] != (1, 3) or state.shape != (len(obs), 3):
            raise Mistake(
                "An observation needs a batch axis and a time axis. A state needs only a batch axis."
            )
        for (episode, agent, acted), held in zip(obs[:, 0].tolist(), state.tolist(), strict=True):
            if agent not in self.model_config["agents"]:
                raise Mistake("An agent is played by another's module. Use `modules[agent]`.")
            if held == ([episode, agent, acted - 1] if acted else [-1, -1, -1]):
                continue
            if held == [-1, -1, -1]:
                raise Mistake("An agent has lost its state. Keep its `state_out` until it next acts.")
            if held == [0, 0, 0]:
                raise Mistake("Take the first state from `get_initial_state()`. It need not be zeros.")
            if held[0] != episode:
                raise Mistake("A state is kept across episodes. Start afresh at each reset.")
            if held[1] != agent:
                raise Mistake(
                    "A state is shared between agents. Keep one for each, even if they share a module."
                )
            raise Mistake("Call the module once for each action, and give it the latest state.")
        actions = obs.sum(-1).long() % _ACTIONS
        logits = 0.01 * torch.nn.functional.one_hot(actions, _ACTIONS)
        chosen = {"actions": actions} if self.model_config["chooses"] else {"action_dist_inputs": logits}
        return chosen | {"state_out": {"actor": {"h": obs[:, 0]}}}


def _test_rollout(answer: Any) -> None:
    seen, seeds = spaces.Box(0, 20, (3,)), range(1, 4)
    actions: spaces.Discrete = spaces.Discrete(_ACTIONS)

    def witness(*agents: int, chooses: bool = True) -> _Witness:
        return _Witness(action_space=actions, model_config={"agents": agents, "chooses": chooses})

    def play(modules: dict[str, Any], env: _Relay) -> None:
        got = answer(modules, env, seeds)
        if list(env.returns) != list(seeds):
            raise Mistake("Play one episode for each of `seeds`, in order.")
        if env.due:
            raise Mistake('An episode is over only when "__all__" is set, not when one agent has ended.')
        want = list(env.returns.values())
        mistakes = {
            "Return a list, with the team's return for each episode.": np.mean(want),
            "The return runs on from one episode into the next.": np.cumsum(want),
        }
        expect(got, want, mistakes=mistakes, case="As the sums of all agents' rewards")

    play(dict.fromkeys("abc", witness(0, 1, 2)), _Relay())
    play(dict.fromkeys("ac", witness(0, 2)) | {"b": witness(1)}, _Relay())
    model = DefaultModelConfig(use_lstm=True, lstm_cell_size=8, fcnet_hiddens=[8], vf_share_layers=False)
    stock = RLModuleSpec(DefaultPPOTorchRLModule, seen, actions, model_config=model).build()
    try:
        play(dict.fromkeys("abc", witness(0, 1, 2, chooses=False)), _Relay())
    except KeyError as error:
        raise Mistake('A stock module gives no "actions", only logits as "action_dist_inputs".') from error
    play(dict.fromkeys("abc", stock), _Relay(any_action=True))


build = Build(
    "r2d2_team",
    [
        Step(
            "td_target",
            _test_td_target,
            hints=[
                "The target has two terms. Termination removes one of them.",
                "`torch.where(terminated, 0.0, x)` is `x` with zeros at the terminal steps.",
            ],
        ),
        Step(
            "n_step_target",
            _test_n_step_target,
            hints=[
                "A two-step target is a one-step target whose next value is the next step's one-step target.",
                "Start with `td_target`. Then, `n - 1` times, replace `next_values[:, t]` by the latest "
                "target of step t + 1 wherever that step exists and is valid, and call `td_target` again.",
            ],
        ),
        Step(
            "epsilon_greedy",
            _test_epsilon_greedy,
            hints=[
                "The best of some random scores is a random choice. So both cases can be one masked argmax.",
                "Toss coins shaped `[..., 1]`, to choose between `q` and `torch.rand_like(q)`. "
                "`masked_fill(~mask, -torch.inf)` rules actions out.",
            ],
        ),
        Step(
            "double_q_value",
            _test_double_q_value,
            hints=[
                "Your last step, with `epsilon` 0, finds the best legal action.",
                "`values.gather(-1, actions[..., None])[..., 0]` picks one entry from each row. "
                "`mask.any(-1)` tells the rows that have a legal action.",
            ],
        ),
        Step(
            "R2D2Module",
            _test_module,
            hints=[
                "The target is a `deepcopy` of the online network, with `requires_grad_(False)`.",
                'Every pass calls a network on `batch["obs"]["observation"]` and `batch["state_in"]`. '
                "The two that act differ only in epsilon, and the mask needs `.bool()`.",
            ],
        ),
        Step(
            "cut_windows",
            _test_cut_windows,
            hints=[
                "With `steps = np.arange(start, start + length)`, both flags are comparisons on `steps`, and "
                '`array.take(steps, axis=0, mode="clip")` slices and pads at once.',
                "A later window is needed only if the piece goes on past its burn-in. The first always is.",
                "The state before step `start` is the `state_out` of step `start - 1`, unless "
                "`piece.t_started + start` is 0.",
            ],
        ),
        Step(
            "R2D2Learner",
            _test_learner,
            hints=[
                "Of the `T + 1` rows, `[:, :-1]` are where actions were taken and `[:, 1:]` are where they "
                "led. The next values take `q`, `q_target` and the mask all from the second.",
                "`errors[valid]` keeps the valid steps. `a.lerp_(b, share)` moves `a` towards `b` in place.",
            ],
        ),
        Step(
            "R2D2",
            _test_algorithm,
            hints=[
                "`defaultdict(lambda: deque(maxlen=CAPACITY))` is a replay for each policy, and "
                "`random.Random(config.seed).choices(replay, k=...)` draws from one.",
                "Two nested loops store: over the episodes, then over each one's `agent_episodes.values()`. "
                "A third updates, with a new batch for every policy each time round.",
            ],
        ),
        Step(
            "rollout",
            _test_rollout,
            hints=[
                "After each reset, make a dict of states by agent, and a set for the agents that have ended.",
                "`stack([x])` adds one leading axis to every array in `x`. An observation needs it twice and "
                "an initial state once. A `state_out` can go back in as it is.",
            ],
        ),
    ],
)
