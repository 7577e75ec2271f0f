import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

import rltutor
from rltutor import Agent, Dataset, Episode, InputError, estimate_value
from rltutor.algorithms import RecurrentMARWILConfig
from rltutor.envs.maintenance import exact_value
from rltutor.envs.probes import ActionProbe, DiscountProbe, MemoryProbe
from rltutor.evaluation import fqe, histories, replaying
from rltutor.evaluation.doubts import contradiction, impossible
from rltutor.evaluation.estimators import METHODS, EstimateWarning, _first_steps
from rltutor.evaluation.replaying import Replay
from rltutor.files import COURSE_ROOT
from rltutor.inference.policy import Policy
from rltutor.modules.marwil import MARWILModule
from rltutor.modules.streak import streak_module

pytestmark = pytest.mark.filterwarnings("error::rltutor.evaluation.estimators.EstimateWarning")
LOGGER, TARGET = [0.3, 0.4, 0.5], [0.1, 0.6, 0.9]


def streak(repair):
    return Agent.from_module(streak_module(repair))


def changed(data, **fields):
    episodes = [dataclasses.replace(e, **{k: change(e) for k, change in fields.items()}) for e in data]
    return Dataset(episodes, data.observation_space, data.action_space)


def untrained(env, kind):
    torch.manual_seed(0)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    if kind == "ours":
        model = RecurrentMARWILConfig.MODEL_DEFAULTS | {"lstm_use_prev_reward": True}
        module = MARWILModule(**spaces, model_config=model)
        module.core.lstm.weight_hh_l0.data *= 2  # So that a wrong state would show.
    else:
        model = DefaultModelConfig(use_lstm=kind == "stock lstm", fcnet_hiddens=[8], lstm_cell_size=8)
        module = DefaultPPOTorchRLModule(**spaces, model_config=model, catalog_class=PPOCatalog)
    return Agent.from_module(module)


@pytest.fixture(scope="module")
def log():
    return rltutor.record(streak(LOGGER), "rltutor/Maintenance-v0", episodes=2000)


@pytest.mark.parametrize(
    ("method", "margin"), [("is", 1.2), ("wis", 0.5), ("pdis", 0.7), ("fqe", 0.2), ("dr", 0.4)]
)
def test_each_estimator_finds_the_exact_value(log, method, margin):
    """Each margin is about three standard errors. The logger's own value is 1.5 lower."""
    estimate, few = (estimate_value(streak(TARGET), data, method=method) for data in (log, log[:400]))
    assert estimate.value == pytest.approx(exact_value(TARGET), abs=margin)
    assert estimate.interval[0] < estimate.value < estimate.interval[1]
    assert np.diff(estimate.interval) < 0.8 * np.diff(few.interval)


@pytest.mark.parametrize("method", METHODS)
def test_greedy_discounted_and_shortened(log, method):
    estimate = estimate_value(
        streak([0.1, 0.3, 0.9]), log, method=method, gamma=0.6, explore=False, horizon=3
    )
    truth = exact_value([0, 0, 1], horizon=3, gamma=0.6)
    assert (
        estimate.value == pytest.approx(truth, abs=np.diff(estimate.interval)[0]) and estimate.interval[1] < 1
    )


def test_fqe_looks_past_the_end_of_episodes_that_were_cut_short(log):
    cut = Dataset(
        [Episode(e.observations[:5], e.actions[:4], e.rewards[:4], e.action_logp[:4]) for e in log[:500]],
        log.observation_space,
        log.action_space,
    ).join(log[500:1000])
    for method, margin in (("fqe", 0.3), ("dr", 0.5)):
        found = estimate_value(streak(TARGET), cut, method=method)
        assert found.value == pytest.approx(exact_value(TARGET), abs=margin)
    with pytest.warns(EstimateWarning, match="500 of 1,000 episodes were cut off before step 10"):
        estimate_value(streak(TARGET), cut)


@pytest.mark.parametrize("method", ["fqe", "dr"])
def test_a_fit_stops_at_termination(method):
    agent = untrained(DiscountProbe(), "stock")
    data = rltutor.record(agent, DiscountProbe, episodes=100)
    assert estimate_value(agent, data, method=method, gamma=0.5, horizon=8).value == pytest.approx(
        0.25, abs=0.01
    )


@pytest.mark.parametrize("kind", ["ours", "stock lstm", "stock"])
@pytest.mark.parametrize("continuous", [False, True])
def test_a_policy_on_its_own_log_has_weights_of_one(kind, continuous):
    """The episodes span three windows, and the Box actions are rescaled and often clipped."""

    def env():
        probe = MemoryProbe(continuous, delay=70)
        return gym.wrappers.RescaleAction(probe, np.float32(0.1), np.float32(0.3)) if continuous else probe

    agent = untrained(env(), kind)
    data = rltutor.record(agent, env, episodes=32)
    for logp, episode in zip(Replay(agent, data).logp(), data, strict=True):
        np.testing.assert_allclose(logp, episode.action_logp, atol=1e-4)
    assert (data[0].action_logp > 0).any() == continuous  # Densities above 1 are fine.
    for method in ("is", "wis", "pdis"):
        estimate = estimate_value(agent, data, method=method)
        assert estimate.value == pytest.approx(data.returns.mean(), abs=1e-4)
        assert estimate.effective_sample_size == pytest.approx(32)


def test_the_same_table_gives_weights_of_exactly_one(log):
    estimate = estimate_value(streak(LOGGER), log, method="is")
    assert (estimate.value, estimate.effective_sample_size) == (log.returns.mean(), len(log))


@pytest.mark.parametrize("method", METHODS)
def test_box_actions_logged_before_clipping(method):
    """One step that pays the sign of the action."""
    env = ActionProbe(continuous=True)
    agent = untrained(env, "ours")
    head = agent.policy_of().module.head[-1]
    head.weight.data *= 0
    head.bias.data = torch.tensor([0.8, math.log(0.8)])  # Positive with probability 0.841.
    actions = np.random.default_rng(0).normal(0, 1.5, (1500, 1))
    logps = -0.5 * (actions / 1.5) ** 2 - math.log(1.5 * math.sqrt(2 * math.pi))
    episodes = [
        Episode(np.zeros((2, 2)), a[None], np.sign(a), logp, True)
        for a, logp in zip(actions, logps, strict=True)
    ]
    data = Dataset(episodes, env.observation_space, env.action_space)
    assert estimate_value(agent, data, method=method).value == pytest.approx(2 * 0.841 - 1, abs=0.1)
    if method != "fqe":
        with pytest.raises(InputError, match="no density"):
            estimate_value(agent, data, method=method, explore=False)


def test_placeholder_probabilities_warn(log):
    with pytest.warns(EstimateWarning) as caught:
        estimate = estimate_value(streak(TARGET), changed(log[:200], action_logp=lambda e: 0 * e.action_logp))
    assert "placeholder" in estimate.warnings[0] and "weights average" in estimate.warnings[1]
    assert tuple(str(warning.message) for warning in caught) == estimate.warnings


def test_without_probabilities_only_fqe_works(log):
    bare = changed(log[:200], action_logp=lambda e: None)
    with pytest.raises(InputError, match='200 of 200 episodes have none. Use method="fqe"'):
        estimate_value(streak(TARGET), bare)
    state = torch.get_rng_state()
    assert estimate_value(streak(TARGET), bare, method="fqe") == estimate_value(
        streak(TARGET), log[:200], method="fqe"
    )
    assert torch.equal(state, torch.get_rng_state())


def test_a_policy_that_would_have_played_no_logged_episode(log):
    with pytest.warns(EstimateWarning):
        estimate = estimate_value(streak([1.0]), log[:20])
    assert math.isnan(estimate.value) and estimate.effective_sample_size == 0
    assert "worth only 0.0" in estimate.warnings[-1]


def test_long_episodes_do_not_underflow():
    data = rltutor.record(
        streak([0.5]), lambda: gym.make("rltutor/Maintenance-v0", max_episode_steps=1000), episodes=3
    )
    with pytest.warns(EstimateWarning):
        estimate = estimate_value(streak([0.01]), data)
    assert data.returns.min() <= estimate.value <= data.returns.max()


def test_bad_input_is_refused(log):
    agent, data = streak(TARGET), log[:5]
    images = gym.spaces.Box(0, 1, (300,))
    wide = Dataset([Episode(np.zeros((2, 300)), np.zeros(1, int), np.ones(1))], images, data.action_space)
    unpaid = Dataset(data, data.observation_space, data.action_space, provenance={"has_rewards": False})
    for call, message in [
        (lambda: estimate_value(agent, data, method="dm"), "method"),
        (lambda: estimate_value(agent, data[:1], method="dr"), "two or more"),
        (lambda: estimate_value(agent, changed(data, action_logp=lambda e: None), method="dr"), "have none"),
        (lambda: estimate_value(agent, unpaid), "estimate_value needs rewards"),
        (lambda: estimate_value(agent, data, gamma=1.5), "gamma"),
        (lambda: estimate_value(agent, data, horizon=0), "horizon"),
        (lambda: estimate_value(agent, data[:0]), "at least one episode"),
        (lambda: estimate_value(agent, "log.parquet"), "load_dataset"),
        (lambda: estimate_value(lambda obs: 0, data), "load_agent"),
        (lambda: estimate_value(agent, wide), "data from the policy's env"),
        (lambda: estimate_value(untrained(wide, "stock"), wide, method="fqe"), "up to 200 numbers"),
        (
            lambda: estimate_value(agent, changed(data, action_logp=lambda e: np.exp(e.action_logp))),
            "logarithms",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_fqe_says_when_the_log_shows_no_time_limit(log):
    episodes = [
        Episode(e.observations[: 3 + i % 2], e.actions[: 2 + i % 2], e.rewards[: 2 + i % 2], terminated=True)
        for i, e in enumerate(log[:200])
    ]
    data = Dataset(episodes, log.observation_space, log.action_space)
    with pytest.warns(EstimateWarning, match="Only 3 steps were counted"):
        estimate_value(streak(TARGET), data, method="fqe")
    with pytest.warns(EstimateWarning, match="No logged episode goes beyond step 3"):
        estimate_value(streak(TARGET), data, method="fqe", horizon=10)
    assert not estimate_value(streak(TARGET), data, method="fqe", horizon=10, gamma=0.1).warnings


@pytest.mark.parametrize("name", ["no_memory", "marwil"])
def test_a_shipped_agent_gives_its_own_long_episodes_their_logged_probabilities(name):
    agent = rltutor.load_agent(COURSE_ROOT / "data" / f"cartpole_{name}.safetensors")
    data = rltutor.record(agent, "rltutor/CartPoleNoVelocity-v0", episodes=8)
    assert max(map(len, data)) > 32  # More than one window.
    for logp, episode in zip(Replay(agent, data, True).logp(), data, strict=True):
        assert np.allclose(logp, episode.action_logp, atol=1e-3)


def overheard(steps, episodes):
    """The log of a mechanic who knows whether the machine is worn, which the log does not hold."""
    machine, rng = gym.make("rltutor/Maintenance-v0", max_episode_steps=steps), np.random.default_rng(0)

    def mechanic(alarm):
        chance = 0.85 if machine.unwrapped.worn else 0.15
        repair = int(rng.random() < chance)
        return rltutor.Choice(repair, np.log(chance if repair else 1 - chance))

    return rltutor.record(mechanic, lambda: machine, episodes=episodes)


@pytest.mark.parametrize(
    ("steps", "episodes", "message"), [(2, 2000, "the weighted estimate is"), (60, 100, "it is too high")]
)
def test_fqe_is_contradicted_when_the_logger_saw_more_than_the_log(steps, episodes, message):
    """Over 60 steps, the episodes' own weights are worth only two episodes."""
    with pytest.warns(EstimateWarning, match=message):
        estimate = estimate_value(streak(TARGET), overheard(steps, episodes), method="fqe")
    assert estimate.interval[0] > 1.25 * exact_value(TARGET, horizon=steps)
    assert message in estimate.disagreement and message in repr(estimate)


def test_dr_survives_a_logger_that_saw_more_and_probabilities_that_are_wrong(log):
    estimate = estimate_value(streak(TARGET), overheard(2, 4000), method="dr")
    assert estimate.value == pytest.approx(exact_value(TARGET, horizon=2), abs=0.15)  # FQE is 0.4 too high.
    claims_to_be_the_target = iter(Replay(streak(TARGET), log).logp())
    wrong = changed(log, action_logp=lambda e: next(claims_to_be_the_target))
    assert estimate_value(streak(TARGET), wrong, method="pdis").value < exact_value(TARGET) - 1
    assert estimate_value(streak(TARGET), wrong, method="dr").value == pytest.approx(
        exact_value(TARGET), abs=0.3
    )


def test_placeholders_are_not_held_against_fqe():
    spoiled = changed(overheard(2, 500), action_logp=lambda e: 0 * e.action_logp)
    assert estimate_value(streak(TARGET), spoiled, method="fqe").disagreement is None


@pytest.mark.parametrize(
    ("rewards", "terminated", "low", "high"),
    [
        ([[1, 2, 1], [2, 2, 1]], False, 1.75, 3.5),  # Equal returns would widen the leeway.
        ([[1, 1, 1]], True, 1, 1.75),
        ([[0, 0, 8], [0, -4]], True, -4, 8),  # What only an ending pays is paid once.
        ([[3], [5]], True, 3, 5),
    ],
)
def test_the_range_of_possible_returns(log, rewards, terminated, low, high):
    episodes = [
        Episode(np.zeros(len(r) + 1), np.zeros(len(r)), np.array(r), None, terminated) for r in rewards
    ]
    data = Dataset(episodes, log.observation_space, log.action_space)
    doubted = [bool(impossible(value, data, 0.5, 3)) for value in (low - 0.1, low, high, high + 0.1)]
    assert doubted == [True, False, False, True]


@pytest.mark.parametrize(("value", "doubted"), [(10.14, False), (9.86, False), (10.6, True), (9.4, True)])
def test_a_small_miss_is_no_alarm_where_all_returns_are_equal(log, value, doubted):
    episode = Episode(np.zeros(11), np.zeros(10), np.ones(10), truncated=True)
    data = Dataset([episode] * 40, log.observation_space, log.action_space)
    errors, log_ratios = [np.full(10, 1 - value / 10)] * 40, [np.zeros(10)] * 40
    assert bool(impossible(value, data, 1.0, 10)) == doubted
    assert bool(contradiction(np.full(40, value), errors, log_ratios, data, 1.0, 10)) == doubted


@pytest.mark.parametrize("env", ["rltutor/Maintenance-v0", "Pendulum-v1"])
def test_a_large_log_is_summarised_in_pieces_to_the_same_table_in_half_the_room(env, monkeypatch):
    """The pieces end within episodes. Whitening may turn the axes, so rows are compared by their products."""
    agent = untrained(gym.make(env), "stock") if env == "Pendulum-v1" else streak(TARGET)
    data = rltutor.record(agent, lambda: gym.make(env, max_episode_steps=41), episodes=8)
    replay = Replay(agent, data, explore=env != "Pendulum-v1")
    whole = fqe._tabulate(replay, data, 1.0, 41)
    monkeypatch.setattr(histories, "NUMBERS_AT_ONCE", 300)
    pieces = fqe._tabulate(replay, data, 1.0, 41)
    assert pieces.history.nbytes == whole.history.nbytes / 2
    products = [log.history.float() @ log.history.float().T for log in (whole, pieces)]
    torch.testing.assert_close(*products, atol=0.05, rtol=0.01)
    torch.testing.assert_close(pieces.candidates.float(), whole.candidates, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("nested", [False, True])
def test_dr_and_fqe_read_pictures(nested):
    """Three steps, each paying 1 for naming the side that a noisy square is on. The logger guesses."""
    rng, count = np.random.default_rng(0), 400
    sides, actions = rng.integers(2, size=(count, 4)), rng.integers(2, size=(count, 3))
    frames = rng.integers(40, size=(count, 4, 24, 24, 3), dtype=np.uint8)
    frames[sides == 0, 8:16, :8] = frames[sides == 1, 8:16, 16:] = 255
    space = gym.spaces.Box(0, 255, (24, 24, 3), np.uint8)
    if nested:
        space = gym.spaces.Dict(picture=space, lamp=gym.spaces.Discrete(2))
        frames = [{"picture": own, "lamp": np.zeros(4, int)} for own in frames]
    paid, logp = 1.0 * (actions == sides[:, :3]), np.full(3, math.log(0.5))
    episodes = [Episode(*parts, logp, True) for parts in zip(frames, actions, paid, strict=True)]
    data = Dataset(episodes, space, gym.spaces.Discrete(2))
    agent = untrained(data, "ours")
    head = agent.policy_of().module.head[-1]
    head.weight.data *= 0
    head.bias.data = torch.tensor([0.8, 0.2]).log()
    truth = np.where(sides[:, :3] == 0, 0.8, 0.2).sum(1).mean()
    dr, fitted, pdis = (estimate_value(agent, data, method=method) for method in ("dr", "fqe", "pdis"))
    assert [dr.value, fitted.value] == pytest.approx([truth] * 2, abs=0.15)
    assert np.diff(dr.interval) < 0.75 * np.diff(pdis.interval)


def test_an_impossible_estimate_warns(log):
    """The probabilities are a tenth of the real ones, which multiplies dr's corrections."""
    wrong = changed(log[:100], action_logp=lambda e: e.action_logp - math.log(10))
    with pytest.warns(EstimateWarning):
        estimate = estimate_value(streak(TARGET), wrong, method="dr")
    assert any("allow only -10 to 10 in 10 steps" in doubt for doubt in estimate.warnings)


@pytest.mark.parametrize("kind", ["ours", "stock lstm", "stock", "stacked"])
def test_a_long_episode_is_replayed_in_pieces_with_the_same_result(kind, monkeypatch):
    env = gym.make("Pendulum-v1")
    if kind == "stacked":
        agent = untrained(
            gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2)), "stock"
        )
        steps = [{"kind": "stack", "frames": 2}]
        agent = Agent({"own": Policy(agent.policy_of().module, env.observation_space, steps)})
    else:
        agent = untrained(env, kind)
    lengths = iter([20, 150, 128, 64, 65])
    data = rltutor.record(agent, "Pendulum-v1", episodes=5)
    data = Dataset([_first_steps(e, next(lengths)) for e in data], env.observation_space, env.action_space)
    whole, sizes, forward = Replay(agent, data), [], Policy.forward
    monkeypatch.setattr(
        replaying, "_NUMBERS_AT_ONCE", 64 * agent.policy_of().module.observation_space.shape[0]
    )
    monkeypatch.setattr(
        Policy, "forward", lambda *args: sizes.append(args[1]["prev_rewards"].numel()) or forward(*args)
    )
    pieces = Replay(agent, data)
    torch.testing.assert_close(pieces.dist_inputs, whole.dist_inputs)
    assert max(sizes) <= 66
    for logp, episode in zip(pieces.logp(), data, strict=True):
        np.testing.assert_allclose(logp, episode.action_logp, atol=1e-4)
