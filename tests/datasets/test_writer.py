import contextlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

from rltutor import DatasetWriter, InputError, load_dataset


@pytest.fixture
def writer(data, tmp_path):
    with DatasetWriter(
        tmp_path / "log.parquet", data.observation_space, data.action_space, provenance=data.provenance
    ) as writer:
        yield writer


def replay(writer, episode, steps=None):
    obs = episode.observations[0].copy()  # One array, reused as some envs do.
    writer.reset(obs)
    for t in range(steps or len(episode)):
        obs[:] = episode.observations[t + 1]
        last = t == len(episode) - 1
        logp = None if episode.action_logp is None else episode.action_logp[t]
        writer.step(
            episode.actions[t],
            obs,
            episode.rewards[t],
            last and episode.terminated,
            last and episode.truncated,
            logp=logp,
        )


def test_steps_become_the_same_dataset(writer, data, tmp_path, assert_same):
    for episode in data:
        replay(writer, episode)
    writer.close()
    assert [path.name for path in tmp_path.iterdir()] == ["log.parquet"]
    loaded = load_dataset(tmp_path / "log.parquet")
    assert_same(loaded, data)
    assert loaded.provenance == data.provenance
    with pytest.raises(InputError, match="closed"):
        writer.reset(data[0].observations[0])


def test_an_interrupt_or_an_early_reset_keeps_every_step(writer, data, tmp_path):
    with pytest.raises(KeyboardInterrupt), writer:
        replay(writer, data[0], steps=1)
        replay(writer, data[0])
        replay(writer, data[0], steps=2)
        raise KeyboardInterrupt
    assert [(len(e), e.truncated) for e in load_dataset(tmp_path / "log.parquet")] == [
        (1, True),
        (3, False),
        (2, True),
    ]


def test_a_killed_process_leaves_its_finished_episodes(writer, data, tmp_path, load, assert_same):
    replay(writer, data[0])
    replay(writer, data[1])
    replay(writer, data[2], steps=1)
    left = shutil.copy(tmp_path / "log.parquet.unfinished", tmp_path / "killed.unfinished")
    assert_same(load_dataset(left), data[:2])
    with pytest.raises(InputError, match="not closed: load .*killed.unfinished"):
        load_dataset(tmp_path / "killed")
    with pytest.raises(InputError, match="was not closed"):
        DatasetWriter(tmp_path / "killed", data.observation_space, data.action_space)
    left.write_bytes(left.read_bytes()[:-30])
    kept, warning = load(left)
    assert_same(kept, data[:1])
    assert "cut off after 1 whole episodes" in warning


def open_writer(path, data):
    return DatasetWriter(path, data.observation_space, data.action_space)


def test_a_second_writer_is_refused_until_the_first_closes(writer, data, tmp_path):
    for episode in data:
        with pytest.raises(InputError, match="Another DatasetWriter"):
            open_writer(tmp_path / "sub" / ".." / "log.parquet", data)
        writer.add(episode)
    writer.close()
    assert len(load_dataset(tmp_path / "log.parquet")) == 3
    with open_writer(tmp_path / "log.parquet", data) as second:
        second.add(data[0])
    assert len(load_dataset(tmp_path / "log.parquet")) == 1


@pytest.mark.parametrize("error", [NameError, KeyboardInterrupt])
@pytest.mark.parametrize("manage", [lambda writer: writer, contextlib.closing])
def test_a_failed_recording_is_saved_beside_an_older_log(data, tmp_path, error, manage):
    path = tmp_path / "log.parquet"
    data.save(path)
    before = path.read_bytes()
    for number, whole in [(1, 0), (2, 2)]:
        with (
            pytest.warns(UserWarning, match=f"did not finish.*log.parquet.kept-{number}"),
            pytest.raises(error),
            manage(open_writer(path, data)) as writer,
        ):
            for episode in data[:whole]:
                writer.add(episode)
            replay(writer, data[0], steps=1)
            raise error
        assert [len(e) for e in load_dataset(f"{path}.kept-{number}")] == [3, 4][:whole] + [1]
    assert path.read_bytes() == before
    with pytest.warns(UserWarning, match="2 files of other kinds"):
        assert len(load_dataset(tmp_path)) == 3


def test_a_writer_inside_an_except_block_has_not_failed(data, tmp_path):
    data.save(tmp_path / "a")
    try:
        raise KeyError
    except KeyError:
        writer = open_writer(tmp_path / "a", data)
        writer.add(data[0])
        writer.close()
    assert len(load_dataset(tmp_path / "a")) == 1


def test_a_file_that_appears_while_recording_is_kept(writer, data, tmp_path):
    writer.add(data[0])
    data.save(tmp_path / "log.parquet")
    with pytest.warns(UserWarning, match="Something else wrote"):
        writer.close()
    assert [len(load_dataset(tmp_path / name)) for name in ("log.parquet", "log.parquet.kept-1")] == [3, 1]


# Forks once for each line of the writer and the save, and kills the child there.
KILLED_AT_EACH_LINE = """
import itertools, os, shutil, signal, sys
from rltutor import DatasetWriter, load_dataset

source, folder = sys.argv[1:]
data = load_dataset(source)
for moment in itertools.count():
    os.mkdir(f"{folder}/{moment}")
    path = shutil.copy(source, f"{folder}/{moment}/log")
    if child := os.fork():
        if os.waitpid(child, 0)[1] == signal.SIGKILL:
            continue
        break
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_name in ("_close", "write_sealed", "atomic_file", "stamp") else None

    with DatasetWriter(path, data.observation_space, data.action_space) as writer:
        writer.add(data[0])
        writer.add(data[1])
        sys.settrace(trace)
    os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_a_kill_at_any_line_of_closing_loses_neither_recording(data, tmp_path, assert_same):
    data.save(tmp_path / "old")
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_LINE, tmp_path / "old", tmp_path], check=True)
    outcomes = []
    for path in tmp_path.glob("*/log"):
        found, journal = load_dataset(path), path.with_suffix(".unfinished")
        outcomes.append(len(found))
        assert_same(found, data if len(found) == 3 else data[:2])
        if len(found) == 3:
            assert_same(load_dataset(journal), data[:2])
        journal.unlink(missing_ok=True)
        open_writer(path, data).close()  # The lock has died with its process.
    assert outcomes.count(3) > 20 and outcomes.count(2) > 2


@pytest.mark.parametrize(
    "change, message",
    [
        ({"action": 3}, "step 1: action is outside"),
        ({"obs": 1.0, "reward": [0, 0]}, "The order is"),
        ({"reward": np.nan}, "reward is missing, NaN"),
        ({"logp": 1.0}, r"math.log\(probability\)"),
        ({"logp": None}, "every step"),
        ({"truncated": {}}, "True or False"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(writer, data, tmp_path, change, message):
    step = {"action": 0, "obs": [0, 0], "reward": 1, "terminated": False, "truncated": False, "logp": -1}
    with pytest.raises(InputError, match="writer.reset"):
        writer.step(**step)
    replay(writer, data[0], steps=1)
    with pytest.raises(InputError, match=message):
        writer.step(**step | change)
    writer.step(**step)
    writer.close()
    assert load_dataset(tmp_path / "log.parquet")[0].rewards.tolist() == [0, 1]
