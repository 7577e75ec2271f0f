import signal

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from tensorboardX.proto.event_pb2 import Event

import rltutor
from rltutor.algorithms import R2D2Config, RNNSACConfig
from rltutor.drawing import picture
from rltutor.errors import figure
from rltutor.training import advice, progress


def ppo(env="CartPole-v1"):
    config = PPOConfig().environment(env).env_runners(num_env_runners=0).debugging(seed=0)
    config.rl_module(model_config={"fcnet_hiddens": [16]})
    return config.training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=2, lr=0.02)


def interrupting_env(at_step, times):
    steps = []

    def count(reward):
        steps.append(reward)
        for _ in range(times if len(steps) == at_step else 0):
            signal.raise_signal(signal.SIGINT)
        return reward

    return rltutor.as_rllib(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), count))


def test_the_first_limit_ends_it_and_limits_count_from_the_call(build):
    algo = build(ppo())
    first, second = (
        rltutor.train(algo, iterations=2, steps=10**6),
        rltutor.train(algo, iterations=9, steps=100),
    )
    assert (first["steps"].tolist(), first.attrs["stopped_by"]) == ([64, 128], "iterations")
    assert (second["iteration"].tolist(), second.attrs["stopped_by"]) == ([3, 4], "steps")
    assert second["policy_loss"].notna().all()
    assert rltutor.train(algo, seconds=1e-6).attrs["stopped_by"] == "seconds"
    assert len(rltutor.train(algo, until=lambda algo: algo.iteration == 7)) == 2


def test_it_stops_at_the_mark_and_keeps_the_best_checkpoint(build, tmp_path):
    env = "rltutor/ProbeAction-v0"
    table = rltutor.train(build(ppo(env)), until=1, iterations=30, best_checkpoint=tmp_path / "best")
    assert (table.attrs["stopped_by"], table["greedy_return"].iloc[-1]) == ("until", 1)
    assert rltutor.evaluate(rltutor.load_agent(tmp_path / "best"), env).mean == 1


@pytest.mark.parametrize(("at_step", "times", "rows"), [(100, 1, 2), (100, 2, 1), (10, 2, 0)])
def test_an_interrupt_keeps_the_rows_and_the_algorithm(build, at_step, times, rows):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a kernel, whoever ran pytest.
    try:
        algo = build(ppo(interrupting_env(at_step, times)))
        table = rltutor.train(algo, iterations=9)
        assert (len(table["steps"]), table.attrs["stopped_by"]) == (rows, "interrupt")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert len(rltutor.train(algo, iterations=2)) == 2
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("last", [1, 9], ids=["in the last iteration", "before it"])
def test_in_a_kernel_an_interrupt_fails_that_cell_alone_once_it_has_its_table(build, notebook, last):
    shell, before = notebook.shell, signal.signal(signal.SIGINT, signal.default_int_handler)
    shell.kernel = object()
    shell.user_ns.update(train=rltutor.train, algo=build(ppo(interrupting_env(10, 1))))
    try:
        result = shell.run_cell(f"table = train(algo, until=lambda a: a.iteration == {last}, progress=False)")
    finally:
        signal.signal(signal.SIGINT, before)
    assert isinstance(result.error_in_exec, KeyboardInterrupt) and len(notebook["table"]) == 1
    assert shell.run_cell("train(algo, iterations=1, progress=False);").success


class Diverging(PPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        return np.nan * super().compute_loss_for_module(**kwargs)


def test_a_nan_loss_stops_a_stock_algorithm(build):
    with pytest.raises(rltutor.TrainingError, match="loss of 'default_policy' is nan"):
        rltutor.train(build(ppo().learners(learner_class=Diverging)), iterations=3)


def test_a_nan_reward_stops_a_stock_algorithm(build):
    env = rltutor.as_rllib(lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: np.nan))
    with (
        pytest.warns(UserWarning, match="NaN"),
        pytest.raises(rltutor.TrainingError, match="reward that is nan"),
    ):
        rltutor.train(build(ppo(env)), iterations=3)


def test_bad_arguments(build):
    algo = build(ppo())
    for options, message in [({}, "never end"), ({"steps": 0}, "steps"), ({"until": "90"}, "until")]:
        with pytest.raises(rltutor.InputError, match=message):
            rltutor.train(algo, **options)
    with pytest.raises(rltutor.InputError, match="build_algo"):
        rltutor.train(ppo(), iterations=1)


def test_a_policys_name_is_drawn_as_text(monkeypatch):
    figures = []
    monkeypatch.setattr(progress, "display", lambda *args, **kwargs: None)
    monkeypatch.setattr(
        progress, "picture", lambda figure, alt: figures.append(figure) or picture(figure, alt)
    )
    view, names = progress.Progress(False, None), ["_frozen", "team_$1_vs_$2"]
    view.curve = None
    view._draw([{"steps": 1} | {f"{name}/return_mean": 1.0 for name in names}])
    assert [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()] == names


def test_a_log_dir_gets_every_row_of_every_call_as_a_csv_and_as_events(build, tmp_path):
    config = RNNSACConfig().environment("CartPole-v1").reporting(min_sample_timesteps_per_iteration=256)
    algo = build(config.training(num_steps_sampled_before_learning_starts=300, steps_per_update=128))
    tables = [rltutor.train(algo, iterations=n, log_dir=tmp_path / "run", progress=False) for n in (2, 1)]
    logged = pd.read_csv(tmp_path / "run/training.csv")
    pd.testing.assert_frame_equal(logged, pd.concat(tables, ignore_index=True), check_like=True)
    assert logged["critic_loss"].isna().tolist() == [True, False, False]

    found = {}
    for file in (tmp_path / "run").glob("events.*"):
        rest = file.read_bytes()
        while rest:  # A record is its length, a checksum, itself and another checksum.
            size = int.from_bytes(rest[:8], "little")
            event, rest = Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
            found.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "return_mean")
    assert found == pytest.approx(dict(zip(logged["steps"], logged["return_mean"], strict=True)))

    (tmp_path / "training.csv").write_text("my,own\n1,2\n")
    with pytest.raises(rltutor.InputError, match="not a log of train's"):
        rltutor.train(algo, iterations=1, log_dir=tmp_path)


def unpaid():
    return gym.wrappers.TransformReward(gym.make("rltutor/ProbeAction-v0"), lambda reward: 0.0)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: ppo(rltutor.as_rllib(unpaid)), "Every training episode has earned 0.00"),
        (lambda: RNNSACConfig().environment(unpaid), "no update yet"),
        (lambda: ppo("rltutor/ProbeMemory-v0"), "learned for only 2 iterations"),
        (lambda: R2D2Config().environment(unpaid).training(steps_per_update=500), "try `gamma=0.9`"),
    ],
)
def test_a_run_that_ends_no_better_than_random_says_why(build, capsys, config, cause):
    rltutor.train(build(config().debugging(seed=0)), iterations=2)
    said = capsys.readouterr().out
    assert "no better than a random policy's" in said and cause in said


@pytest.mark.parametrize(("explained", "blamed"), [([-1, 0.58, 0.52], False), ([0.5, 0.01, 0.0], True)])
def test_one_odd_iteration_does_not_decide_whether_the_critic_is_blamed(explained, blamed):
    table = pd.DataFrame({"return_mean": [1, 2, 3], "total_loss": 1.0, "vf_explained_var": explained})
    assert any("critic" in cause for cause in advice._causes(None, table, np.zeros(2))) is blamed


def test_a_sparse_reward_is_blamed_although_a_random_episode_found_it():
    table = pd.DataFrame({"return_mean": [-500] * 3, "total_loss": 1.0})
    assert "has earned -500" in next(advice._causes(None, table, np.array([-500, -420])))


def test_a_run_that_learns_or_is_hidden_says_nothing(build, capsys):
    rltutor.train(build(ppo("rltutor/ProbeAction-v0")), iterations=12)
    rltutor.train(build(ppo(rltutor.as_rllib(unpaid))), iterations=2, progress=False)
    assert capsys.readouterr().out == ""


def test_the_curve_keeps_earlier_calls_hides_the_first_to_end_and_shows_a_random_policy(monkeypatch):
    figures = []
    monkeypatch.setattr(progress, "display", lambda *args, **kwargs: None)
    monkeypatch.setattr(
        progress, "picture", lambda figure, alt: figures.append(figure) or picture(figure, alt)
    )
    rows = [
        {"iteration": i, "steps": i, "episodes": 3, "return_mean": r} for i, r in enumerate([85, 1, 2], 1)
    ]
    view = progress.Progress(False, None, rows[:2], envs=4, random_returns=lambda: np.array([-3.0, -1.0]))
    view.curve = None
    view._draw(rows[2:])
    lines = {line.get_label(): list(line.get_ydata()) for line in figures[0].axes[0].lines}
    assert lines == {"while exploring": [1, 2], "random policy": [-2, -2]}


@pytest.mark.parametrize(
    ("value", "text"),
    [(12345.6, "12,346"), (999.7, "1,000"), (-200.0, "-200"), (93.52, "93.5"), (0.00125, "0.00125")],
)
def test_a_figure_has_a_precision_that_suits_its_size(value, text):
    assert figure(value) == text


def test_greedy_return_is_honest_while_the_episodes_that_ended_first_are_not(build):
    config = RNNSACConfig().environment("MountainCarContinuous-v0").debugging(seed=0)
    algo = build(
        config.reporting(greedy_episodes=1, min_sample_timesteps_per_iteration=7000).training(
            num_steps_sampled_before_learning_starts=10**6
        )
    )
    result = algo.train()
    assert result["env_runners"]["episode_return_mean"] > 65 and result["greedy_return"] == 0
