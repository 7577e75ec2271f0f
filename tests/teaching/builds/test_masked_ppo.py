from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from torch import nn

from rltutor.teaching.builds.masked_ppo import build
from rltutor.teaching.exercise import NOT_STARTED

example = build.example
STEPS = [step.name for step in build.steps]


@pytest.mark.parametrize("name", STEPS)
def test_the_solution_passes(name):
    assert build.verdict(name, getattr(example, name)) is None


@pytest.mark.parametrize("name", STEPS)
def test_the_stub_does_not(name):
    def stub(*args, **kwargs):
        raise NotImplementedError

    if isinstance(solution := getattr(example, name), type):
        first = "setup" if name.endswith("Module") else "__init__"
        stub = type(name, solution.__bases__, {first: stub, "compute_values": stub, "__module__": __name__})
    assert build.verdict(name, stub) == NOT_STARTED


class LoopFishery(example.Fishery):
    def step(self, actions):
        fished = {ground for ground in actions.values() if not self.closed_for[ground]}
        share = 0.5 if actions["red"] == actions["blue"] else 1
        rewards = {boat: self.fish[ground] * share * (ground in fished) for boat, ground in actions.items()}
        for ground, days in enumerate(self.closed_for):
            self.closed_for[ground] = example.REST if ground in fished else max(days - 1, 0)
        self.day += 1
        self.np_random.random()
        over = dict.fromkeys(["red", "blue", "__all__"], self.day >= example.DAYS)
        return self.new_day(), rewards, over, dict.fromkeys(over, False), {"red": {}, "blue": {}}


class SharedTrunk(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.trunk = nn.Sequential(
            nn.Linear(gym.spaces.flatdim(self.observation_space["observation"]), 9), nn.Tanh()
        )
        self.pi, self.v = nn.Linear(9, self.action_space.n), nn.Linear(9, 1)

    def embed(self, batch):
        return self.trunk(example.features_of(batch)), {}

    def _forward(self, batch, **kwargs):
        embeddings, state = self.embed(batch)
        logits = torch.where(batch["obs"]["action_mask"].bool(), self.pi(embeddings), -1e8)
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: embeddings, **state}

    def compute_values(self, batch, embeddings=None):
        return self.v(self.embed(batch)[0] if embeddings is None else embeddings)[..., 0]


class SharedGRU(SharedTrunk):
    def setup(self):
        super().setup()
        self.gru = nn.GRU(9, 9)

    def get_initial_state(self):
        return {"memory": torch.zeros(9)}

    def embed(self, batch):
        output, state = self.gru(super().embed(batch)[0].transpose(0, 1), batch["state_in"]["memory"][None])
        return output.transpose(0, 1), {"state_out": {"memory": state[0]}}


def config_by_assignment(env_class, seed, lstm):
    config = example.make_config(env_class, 0, lstm)
    config.seed, config.episode_lookback_horizon = 1000 * seed + 1, 20
    return config.multi_agent(policy_mapping_fn=lambda agent, *_, **__: str(agent))


def load_one_by_one(checkpoint):
    folder = Path(checkpoint).absolute() / "learner_group/learner/rl_module"
    return {path.name: RLModule.from_checkpoint(path) for path in folder.iterdir() if path.is_dir()}


class LazyPlayer:
    def __init__(self, module):
        self.net, self.memory = module, None

    def reset(self):
        self.memory = None

    def act(self, obs):
        batch = {"obs": {key: torch.from_numpy(value).unsqueeze(0) for key, value in obs.items()}}
        if self.net.is_stateful():
            start = {key: value.unsqueeze(0) for key, value in self.net.get_initial_state().items()}
            batch = {
                "obs": {k: v.unsqueeze(1) for k, v in batch["obs"].items()},
                "state_in": self.memory or start,
            }
        out = self.net.forward_inference(batch)
        self.memory = out.get("state_out")
        return np.argmax(out["action_dist_inputs"].numpy())


def play_by_flags(env, players, seeds):
    means, illegal = dict.fromkeys(players, 0), 0
    for seed in seeds:
        for player in players.values():
            player.reset()
        obs, ended, cut = env.reset(seed=seed)[0], {}, {}
        while not (ended.get("__all__") or cut.get("__all__")):
            actions = {a: players[a].act(obs[a]) for a in obs if not (ended.get(a) or cut.get(a))}
            illegal += sum(obs[a]["action_mask"][actions[a]] == 0 for a in actions)
            obs, rewards, ended, cut, _ = env.step(actions)
            means = {a: mean + rewards.get(a, 0) / len(seeds) for a, mean in means.items()}
    return means, illegal


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("Fishery", LoopFishery),
        ("mask_logits", lambda logits, mask: logits - 1e8 * (1 - mask.float())),
        ("mask_logits", lambda logits, mask: logits.where(mask.bool(), torch.finfo(logits.dtype).min)),
        ("MaskedModule", SharedTrunk),
        (
            "MaskedModule",
            build.altered(
                "MaskedModule", {"actor(features_of(batch))": "actor(features_of(batch)).log_softmax(-1)"}
            ),
        ),
        ("MaskedLSTMModule", SharedGRU),
        ("make_config", config_by_assignment),
        ("load_modules", load_one_by_one),
        ("Player", LazyPlayer),
        ("play", play_by_flags),
    ],
)
def test_another_right_answer_passes(name, answer):
    assert build.verdict(name, answer) is None


FILL = "logits.masked_fill(mask == 0, -1e9)"
MASK = 'batch[Columns.OBS]["action_mask"]'
SHUFFLE = "self.np_random.permutation(SHOALS)"
MISTAKES = {
    "Fishery": [
        ("self.agents = self.possible_agents =", "self.agents =", "possible_agents"),
        ("MultiBinary(grounds)", "MultiBinary(2)", "one entry for each action"),
        ("return self.new_day(), {}", 'return self.new_day()["red"], {}', "dict by agent"),
        ("return self.new_day(), {}", "return self.new_day()", "info dict"),
        ("np.float32([", "np.float64([", "declared space"),
        ("np.int8(self.closed_for == 0)", "np.int8(self.closed_for > 0)", "wrong way round"),
        ("boats > 0, REST,", "boats > 0, REST - 1,", "after the fish"),
        ("np.maximum(self.closed_for - 1, 0)", "self.closed_for", "after the fish"),
        ("np.maximum(self.closed_for - 1, 0)", "0", "your mask closes"),
        (" / np.maximum(boats, 1)", "", "half"),
        ("boats[self.closed_for > 0] = 0", "", "closed ground earns 0"),
        ("        boats = np.b", "        self.new_day()\n        boats = np.b", "before shuffling"),
        ("self.day == DAYS", "self.day > DAYS", "after step 12"),
        ('{"__all__": False}', '{"__all__": self.day == DAYS}', "not truncated"),
        ('{"__all__": False}', "{}", "need the key"),
        (SHUFFLE, "np.array(SHOALS)", "stay where"),
        (SHUFFLE, "np.random.permutation(SHOALS)", "same seed"),
        ("reset(seed=seed)", "reset(seed=0)", "Two seeds"),
    ],
    "mask_logits": [
        ("-1e9", "-torch.inf", "large finite"),
        (FILL, "logits + mask.float().log()", "large finite"),
        (FILL, "logits * mask", "far below"),
        ("-1e9", "-150", "200 above"),
        ("masked_fill(", "masked_fill_(", "as they are"),
        (FILL, f"{FILL}.detach()", "no gradient"),
        (FILL, f"2 * {FILL}", "odds among legal"),
    ],
    "MaskedModule": [
        (", ValueFunctionAPI)", ")", "no advantages"),
        (f"mask_logits(logits, {MASK})", "logits", "forward_exploration"),
        (
            f"mask_logits(logits, {MASK})",
            f"logits if self.training else mask_logits(logits, {MASK})",
            "forward_train",
        ),
        (MASK, 'batch[Columns.OBS].pop("action_mask")', "batch was changed"),
        (f"mask_logits(logits, {MASK})", f"logits + {MASK}.log()", "padding"),
        ("Columns.ACTION_DIST_INPUTS", '"logits"', "with the key"),
        (".squeeze(-1)", "", "one number a step"),
        (".squeeze(-1)", ".squeeze()", "names no axis"),
        (".squeeze(-1)", ".squeeze(-1).detach()", "critic cannot learn"),
        ("self.actor(features_of(batch))", "self.actor(features_of(batch)).softmax(-1)", "probabilities"),
        ("nn.ReLU()", "nn.Dropout()", "different policies"),
        ("self.actor(features_of(batch))", "self.actor(0 * features_of(batch))", "policy ignores"),
    ],
    "MaskedLSTMModule": [
        ("def get_initial_state", "def initial_state", "dict of tensors"),
        ("torch.zeros(self", "torch.zeros(1, self", "no batch or layer axis"),
        (", batch_first=True", "", "batch_first"),
        ("[None]", "", "first axis"),
        ('{"h": h[0], "c": c[0]}', '{"h": h, "c": c}', "keys and shapes"),
        ('{"h": h[0], "c": c[0]}', "state", "new one"),
        ('{"h": h[0], "c": c[0]}', '{"h": c[0], "c": h[0]}', "own names"),
        (', (state["h"][None], state["c"][None])', "", "policy ignores `Columns.STATE_IN`"),
        (
            "self.remember(batch)[0]",
            "self.remember(batch)[0] * (torch.arange(70) < 6)",
            "critic ignores `Columns",
        ),
        (", Columns.STATE_OUT: state", "", "STATE_OUT"),
        ("h[0]", "h.squeeze()", "names no axis"),
        ("self.actor(seen)", "self.actor(seen).softmax(-1)", "probabilities"),
        (
            "STATE_OUT: state}",
            "STATE_OUT: state, Columns.ACTION_DIST_INPUTS: logits.squeeze(1)}",
            "time axis",
        ),
        ("[features, memory]", "[features, memory.detach()]", "back to the first"),
        (f"mask_logits(self.actor(seen), {MASK})", "self.actor(seen)", "illegal action"),
    ],
    "make_config": [
        (".environment(env_class,", ".environment(Fishery,", "must be `env_class`"),
        (", disable_env_checking=True", "", "env check"),
        ("sorted(env_class().possible_agents)", '["red", "blue"]', "one policy for each"),
        ("sorted(env_class().possible_agents)", "env_class().possible_agents", "sorted list"),
        ("**kwargs: agent)", "**kwargs: agents[0])", "policy_mapping_fn"),
        ("MaskedLSTMModule if lstm else ", "", "lstm=True"),
        (", model_config=MODEL_CONFIG", "", "MODEL_CONFIG"),
        ("=MODEL_CONFIG", '={"hidden": 64}', "whole `MODEL_CONFIG`"),
        ("SortedModules, ", "", "SortedModules"),
        ("num_env_runners=0, ", "", "no remote runners"),
        ("2 * len(agents)", "1", "lookback"),
        (".callbacks(on_sample_end=count_illegal)", "", "counts illegal"),
        (".training(**PPO_SETTINGS)", "", "PPO_SETTINGS"),
        ("1000 * seed + 1", "seed", "RLlib's seed"),
    ],
    "load_modules": [
        (".resolve()", "", "relative path"),
        (
            "dict(sorted(MultiRLModule.from_checkpoint(folder).items()))",
            "MultiRLModule.from_checkpoint(folder)",
            "plain dict",
        ),
    ],
    "Player": [
        ("(None, None) if", "(None,) if", "and a time axis"),
        ("else (None,)", "else (None, None)", "no time axis"),
        ("torch.tensor(value)", "value", "dict of tensors"),
        ("name: value[None]", "name: value", "needs a batch axis"),
        ("name: value[None]", "name: 0 * value[None]", "need not be 0"),
        ("self.state = out.get(Columns.STATE_OUT, {})", "", "lost between steps"),
        ("self.state", "self.module.kept", "share a state"),
        (".argmax()", ".flatten().softmax(0).multinomial(1)", "Do not sample"),
        ("return int(", "return (", "plain `int`"),
    ],
    "play": [
        ("reset(seed=seed)", "reset()", "seed"),
        ("player.reset()", "pass", "memories leak"),
        (" if agent not in done}", "}", "own end flag"),
        ("(terminated, truncated)", "(terminated,)", "own end flag"),
        ('"__all__" not in done', 'not done or not (terminated | truncated)["__all__"]', "overwrites"),
        ('"__all__" not in done', "not done", "unfinished"),
        ("done: set[str] = set()", "done = done if seed > seeds[0] else set()", "unfinished"),
        ("float(reward)", 'reward * (not (terminated["__all__"] or truncated["__all__"]))', "last step's"),
        (" / len(seeds)", "", "sums over"),
        ("+= float(reward)", "+= reward * (agent in actions)", "another agent's turn"),
        ("illegal += sum", "illegal = sum", "3 illegal actions"),
    ],
}


@pytest.mark.parametrize(
    ("name", "old", "new", "message"), [(name, *case) for name, cases in MISTAKES.items() for case in cases]
)
def test_a_mistake_is_named(name, old, new, message):
    assert message in (build.verdict(name, build.altered(name, {old: new})) or "")


@pytest.mark.parametrize("name", ["MaskedModule", "MaskedLSTMModule"])
def test_values_kept_from_the_last_forward_pass_are_refused(name):
    class Keeper(getattr(example, name)):
        def _forward(self, batch, **kwargs):
            self.values = super().compute_values(batch)
            return super()._forward(batch)

        def compute_values(self, batch, embeddings=None):
            return self.values

    assert "last call of `_forward`" in build.verdict(name, Keeper)


class Richest:
    """Goes to the richest open ground, or with `rank=1` to the second richest."""

    def __init__(self, rank=0, heeds_mask=True):
        self.rank, self.heeds_mask = rank, heeds_mask

    def reset(self):
        pass

    def act(self, obs):
        fish = obs["observation"][: len(example.SHOALS)]
        return int(np.argsort(-np.where(obs["action_mask"] | (not self.heeds_mask), fish, -1))[self.rank])


def test_looking_at_the_fish_earns_far_more_than_any_constant():
    env, seeds = example.Fishery(), range(40)
    blind = example.DAYS * np.mean(example.SHOALS)
    returns, illegal = example.play(env, {"red": Richest(), "blue": Richest(1)}, seeds)
    assert illegal == 0
    assert np.mean(list(returns.values())) > example.TARGET_RETURN > 1.5 * blind
    for ground in range(len(example.SHOALS)):
        returns, illegal = example.play(env, {"red": example.Constant(ground), "blue": Richest()}, seeds)
        assert illegal == 0
        assert returns["red"] < blind


def test_the_mask_often_forbids_the_richest_ground():
    players = {"red": Richest(heeds_mask=False), "blue": Richest(1)}
    _, illegal = example.play(example.Fishery(), players, range(40))
    assert illegal > 0.25 * 40 * example.DAYS


def test_a_constant_falls_back_evenly_on_the_legal_actions():
    player = example.Constant(1)
    assert player.act({"action_mask": np.int8([1, 1, 0, 1])}) == 1
    counts = np.bincount([player.act({"action_mask": np.int8([1, 0, 0, 1])}) for _ in range(400)])
    assert counts[1] == counts[2] == 0
    assert min(counts[0], counts[3]) > 160


def test_the_callback_counts_illegal_actions():
    env, episode, metrics = example.Fishery(), MultiAgentEpisode(), MetricsLogger()
    episode.add_env_reset(observations=env.reset(seed=0)[0])
    for red, blue in [(0, 1), (0, 2), (1, 2), (0, 3)]:  # Three trips go to closed grounds.
        actions = {"red": red, "blue": blue}
        observations, rewards, *_ = env.step(actions)
        episode.add_env_step(observations, actions, rewards)
    example.count_illegal(samples=[episode.to_numpy()], metrics_logger=metrics)
    assert metrics.peek("illegal_actions") == 3
