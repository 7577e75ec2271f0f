"""Damage to a file that we wrote gives a refusal, or the data as it was saved."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from rltutor import DatasetWriter, InputError
from rltutor.datasets.formats import arrow

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def journal(data, tmp_path):
    with DatasetWriter(
        tmp_path / "j", data.observation_space, data.action_space, provenance=data.provenance
    ) as writer:
        for episode in data:
            writer.add(episode)
        return (tmp_path / "j.unfinished").read_bytes()


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]


@pytest.mark.parametrize("kind", ["rltutor", "rllib", "journal"])
def test_a_flipped_bit_in_any_byte_is_refused(data, journal, tmp_path, load, kind):
    path, content = tmp_path / "a", journal
    if kind != "journal":
        data.save(path, format=kind)
        content = path.read_bytes()
    for place in range(len(content)):
        path.write_bytes(flipped(content, place))
        with pytest.raises(InputError):
            load(path)


@pytest.mark.parametrize("kind", ["rltutor", "rllib"])
def test_a_lost_block_is_refused(data, tmp_path, load, kind):
    data.save(path := tmp_path / "a", format=kind)
    content = path.read_bytes()
    for start in range(0, len(content), 64):
        path.write_bytes(content[:start] + bytes(len(content[start : start + 128])) + content[start + 128 :])
        with pytest.raises(InputError):
            load(path)


def test_a_journal_cut_anywhere_gives_its_whole_episodes(data, journal, tmp_path, load, assert_same):
    ends = np.array([end for _, end in arrow.messages(journal)][1:])
    for size in sorted({*range(ends[0], len(journal), 37), *ends, *(ends[1:] - 1), *(ends[:-1] + 1)}):
        (tmp_path / "a").write_bytes(journal[:size])
        kept, warning = load(tmp_path / "a")
        assert_same(kept, data[: (ends <= size).sum()])
        assert ("cut off" in warning) == (size not in ends)


def test_a_damaged_journal_says_how_to_rescue_its_start(data, journal, tmp_path, load, assert_same):
    _, first, second, _ = (end for _, end in arrow.messages(journal))
    damaged = flipped(journal, len(journal) - 20)
    for content, sound, count in [(damaged, second, 2), (journal[:first] + journal[second:], first, 1)]:
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(InputError, match=f"episode {count + 1}.* to {sound:,} bytes"):
            load(tmp_path / "a")
        (tmp_path / "a").write_bytes(content[:sound])
        assert_same(load(tmp_path / "a")[0], data[:count])


@pytest.mark.parametrize("ending", [".parquet", ".parquet.unfinished", "_rllib.parquet"])
def test_a_damaged_file_of_version_1_raises_no_other_error(tmp_path, load, ending):
    content, loaded = (FIXTURES / f"dataset_v1{ending}").read_bytes(), []
    places = range(0, len(content), 23)
    for place in places:
        (tmp_path / "a").write_bytes(flipped(content, place))
        with contextlib.suppress(InputError):
            loaded.append(load(tmp_path / "a"))
    assert len(loaded) < len(places)
