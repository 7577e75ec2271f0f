"""The network of R2D2: a recurrent core, a dueling head, and a mask on every choice."""

import copy
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from rltutor.envs.masks import MASK, check_mask_shape, has_mask, part_sizes
from rltutor.errors import InputError
from rltutor.losses.masking import mask_logits
from rltutor.losses.q_learning import dueling, epsilon_greedy, unrescale
from rltutor.modules.core import KeepsMode, RecurrentCore, State, mlp, unroll
from rltutor.modules.features import feature_size, flatten_features

MAX_JOINT_ACTIONS = 10_000
# What each of `epsilons` would do, as log-probabilities `[B, T, epsilons, choices]`.
LADDER_LOGP = "ladder_logp"
_NOT_DRAWN = -1.0


class QNetwork(nn.Module):
    """A core that remembers, and a head that turns its features into a value and advantages."""

    def __init__(self, core: Any, hiddens: list[int], actions: int) -> None:
        super().__init__()
        self.core, self.head = core, mlp(core.output_size, hiddens, 1 + actions)

    def q(self, features: Tensor) -> Tensor:
        out = self.head(features)
        return dueling(out[..., :1], out[..., 1:])


class R2D2Module(KeepsMode, TorchRLModule, InferenceOnlyAPI):
    """Recurrent Q-values that never choose an action which `obs["action_mask"]` rules out.

    Its recurrent state is the core's, and the `epsilon` drawn for the episode. A MultiDiscrete
    action is treated as one choice among all its combinations. For a network of your own, subclass
    this and override `make_core`.
    """

    epsilon_greedy = staticmethod(epsilon_greedy)  # A subclass may bring its own.

    def setup(self) -> None:
        self.parts = _action_parts(self.action_space)
        self.choices = math.prod(self.parts)
        self.feature_space = _without_mask(self.observation_space, self.action_space)
        self.action_dist_cls = TorchCategorical
        core = self.make_core(_flat(self.feature_space), spaces.Discrete(self.choices))
        _check_core(core)
        self.online = QNetwork(core, self.model_config["fcnet_hiddens"], self.choices)
        self.inputs_read = getattr(core, "inputs_read", ("obs",))
        if not self.inference_only:
            self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.train(not self.inference_only)  # Or a runner switches its mode twice a step.

    def make_core(self, features: spaces.Box, actions: spaces.Discrete) -> nn.Module:
        """The part that remembers. It needs what `RecurrentCore` has:

        - `forward(batch, state)`: from `batch["obs"]`, which is `[B, T, features]`, and a dict of
          `[B, ...]` tensors, to features `[B, T, output_size]` and the state after them.
        - `initial_state(*batch)` and `output_size`.
        - `inputs_read`, if it also reads `batch["prev_actions"]` or `batch["prev_rewards"]`.
        """
        core = RecurrentCore(features, actions, self.model_config)
        if core.lstm is not None and self.model_config.get("memory_span"):
            chrono_init(core.lstm, self.model_config["memory_span"])
        return core

    def get_non_inference_attributes(self) -> list[str]:
        return ["target"]

    def get_initial_state(self) -> State:
        return self.online.core.initial_state() | {"epsilon": torch.tensor([_NOT_DRAWN])}

    def encode(self, obs: Any) -> Tensor:
        """Observations as replay keeps them: `[..., features + choices]`, with the mask last."""
        return torch.cat(self._features_and_mask(obs), -1)

    def choice_of(self, actions: Tensor) -> Tensor:
        """An action's place among the Q-values. "No action" stays negative."""
        if isinstance(self.action_space, spaces.Discrete):
            return actions
        strides = [math.prod(self.parts[i + 1 :]) for i in range(len(self.parts))]
        return (actions * actions.new_tensor(strides)).sum(-1)

    def in_reward_units(self, q: Tensor) -> Tensor:
        """The network's values without their rescaling."""
        return unrescale(q) if self.model_config["value_rescaling"] else q

    def q_values(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor, State]:
        """For a batch as the runner makes it: unmasked values `[B, T, choices]`, the mask, the next state."""
        features, mask = self._features_and_mask(batch[Columns.OBS])
        inputs = {**batch, Columns.OBS: features}
        if "prev_actions" in self.inputs_read:
            inputs["prev_actions"] = self.choice_of(batch["prev_actions"])
        state = batch[Columns.STATE_IN]
        features, memory = self.online.core(inputs, {k: v for k, v in state.items() if k != "epsilon"})
        return self.online.q(features), mask.bool(), state | memory

    @torch.no_grad()
    def _forward_inference(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        q, mask, state = self.q_values(batch)
        legal_q = mask_logits(q, mask)
        return self._outputs(legal_q.argmax(-1), legal_q, state)

    @torch.no_grad()
    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        q, mask, state = self.q_values(batch)
        ladder, held = q.new_tensor(self.model_config["epsilons"]), state["epsilon"]
        drawn = ladder[torch.randint(len(ladder), held.shape, device=q.device)]
        state["epsilon"] = torch.where(held == _NOT_DRAWN, drawn, held)
        # The runner also asks about final observations, which may allow nothing. It drops the answer.
        mask = mask | ~mask.any(-1, keepdim=True)
        chances = self.epsilon_greedy(q, mask, state["epsilon"][:, None])
        choice = torch.multinomial(chances.flatten(0, 1), 1).reshape(q.shape[:2])
        out = self._outputs(choice, mask_logits(chances.log(), chances > 0), state)
        if Columns.ACTION_DIST_INPUTS not in out:
            out[Columns.ACTION_LOGP] = chances.gather(-1, choice[..., None])[..., 0].log()
        if kwargs.get("whole_ladder"):
            rates = ladder.repeat_interleave(len(q))[:, None, None]
            rungs = self.epsilon_greedy(q.repeat(len(ladder), 1, 1), mask.repeat(len(ladder), 1, 1), rates)
            out[LADDER_LOGP] = rungs.unflatten(0, (len(ladder), -1)).movedim(0, -2).log()
        return out

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """For `Sequences` from replay: both networks' values and the mask, `[B, T + 1, choices]`."""
        split = -self.choices
        inputs = {**batch, Columns.OBS: batch[Columns.OBS][..., :split]}
        if "burn_in" in batch:
            inputs["burn_in"] = {**batch["burn_in"], Columns.OBS: batch["burn_in"][Columns.OBS][..., :split]}
        with torch.no_grad():
            q_target = self.target.q(unroll(self.target.core, inputs, batch.get("state")))
        q = self.online.q(unroll(self.online.core, inputs, batch.get("state")))
        return {"q": q, "q_target": q_target, "mask": batch[Columns.OBS][..., split:].bool()}

    def _features_and_mask(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = flatten_features(obs, self.feature_space)
        if not has_mask(self.observation_space):
            return features, features.new_ones(*features.shape[:-1], self.choices)
        mask, *others = flatten_features(obs[MASK], self.observation_space[MASK]).split(self.parts, -1)
        for other in others:
            mask = (mask[..., None] * other[..., None, :]).flatten(-2)
        return features, mask

    def _outputs(self, choice: Tensor, logits: Tensor, state: State) -> dict[str, Any]:
        if isinstance(self.action_space, spaces.Discrete):
            return {Columns.ACTIONS: choice, Columns.ACTION_DIST_INPUTS: logits, Columns.STATE_OUT: state}
        actions = torch.stack(torch.unravel_index(choice, self.parts), -1)
        return {Columns.ACTIONS: actions, Columns.STATE_OUT: state}


@torch.no_grad()
def chrono_init(lstm: nn.LSTM, span: float) -> None:
    """Start each unit as a running average over 1 to `span` steps (Tallec and Ollivier, 2018).

    With torch's own biases, a new LSTM forgets half of what it holds at every step.
    """
    nn.init.uniform_(lstm.get_parameter("weight_ih_l0"), -(lstm.input_size**-0.5), lstm.input_size**-0.5)
    input_gate, forget_gate, _, _ = lstm.get_parameter("bias_ih_l0").chunk(4)
    forget_gate.uniform_(1, span).log_()
    input_gate.copy_(-forget_gate)


def _action_parts(space: spaces.Space) -> list[int]:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise InputError(
            f"R2D2 learns a value for each action, so it needs Discrete or MultiDiscrete ones, not {space}. "
            "For a Box, use RNNSACConfig."
        )
    parts = part_sizes(space)
    if len(parts) > 1 and math.prod(parts) > MAX_JOINT_ACTIONS:
        raise InputError(
            f"{space} has {math.prod(parts):,} combinations, and R2D2 learns a value for at most "
            f"{MAX_JOINT_ACTIONS:,}. MaskedPPOConfig chooses each part separately."
        )
    return parts


def _without_mask(space: Any, action_space: spaces.Space) -> spaces.Space:
    feature_size(space)
    if not has_mask(space):
        return space
    check_mask_shape(space[MASK], action_space)
    rest = spaces.Dict({key: part for key, part in space.items() if key != MASK})
    return rest if feature_size(rest) else space  # A mask alone is all there is to learn from.


def _flat(space: Any) -> spaces.Box:
    """Bounds on what `flatten_features` makes. They are symmetric, so the core scales but never shifts.

    Shifted, every blank of a one-hot would be an input of -1, which drowns the few that are set.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [_flat(space[k]) for k in sorted(space.keys())] if isinstance(space, spaces.Dict) else space
        space = spaces.Tuple(_flat(part) for part in parts)
    flat: Any = spaces.flatten_space(space)
    reach = np.abs(np.array([flat.low, flat.high], np.float32)).max(0)
    return spaces.Box(-reach, reach)


def _check_core(core: Any) -> None:
    missing = [name for name in ("initial_state", "output_size") if not hasattr(core, name)]
    if missing or not isinstance(core, nn.Module):
        raise InputError(
            f"make_core must return a torch module with `initial_state` and `output_size`, but its "
            f"{type(core).__name__} lacks {' and '.join(missing) or 'the base class nn.Module'}."
        )
    state = core.initial_state()  # type: ignore[operator]
    if not isinstance(state, dict) or not all(isinstance(part, Tensor) for part in state.values()):
        raise InputError('initial_state() must return a dict of tensors, such as {"h": torch.zeros(64)}.')
