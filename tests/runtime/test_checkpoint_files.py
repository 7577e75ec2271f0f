"""The folder of a checkpoint under kills, damage and a reader's own files, with made-up contents."""

import itertools
import json
import os
import shutil
import sys

import pytest

from rltutor import InputError
from rltutor.runtime.checkpoint_files import check_place, finish_save, replace_checkpoint, verify

METADATA = "rllib_checkpoint.json"
OLD = ["algorithm_state.pkl", "agent.safetensors", "learner_group/gone/state.pkl", "env_runner/state.pkl"]
NEW = ["algorithm_state.msgpack", "learner_group/added/state.pkl", "env_runner/state.pkl"]
MINE = {"notes.txt": b"mine", "env_runner/my_runner.py": b"mine", ".partial_results/table.csv": b"mine"}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def save(folder, names, content):
    files = dict.fromkeys(names, content) | {METADATA: b'{"ray_version": "2.61.0"}'}
    replace_checkpoint(folder, lambda scratch: put(scratch, files), {})


def contents(folder):
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if name != METADATA}


def killed(moment, job):
    """Run `job` in a child that dies before its `moment`th change to a file. Says whether it got that far."""
    if not (child := os.fork()):
        changes = itertools.count(1)

        def hook(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            changing = writes or event in ("os.rename", "os.rmdir", "os.remove", "os.mkdir")
            if changing and next(changes) == moment:
                os._exit(9)

        try:
            sys.addaudithook(hook)
            job()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The kills need os.fork.")
def test_a_kill_at_any_moment_leaves_the_old_or_the_new_and_the_next_save_tidies_up(tmp_path):
    old, new = dict.fromkeys(OLD, b"old") | MINE, dict.fromkeys(NEW, b"new") | MINE
    outcomes = []
    for moment in itertools.count(1):
        save(folder := tmp_path / str(moment), OLD, b"old")
        put(folder, MINE)
        if not killed(moment, lambda folder=folder: save(folder, NEW, b"new")):
            break
        opened = shutil.copytree(folder, tmp_path / f"opened {moment}")
        killed(1 + moment % 7, lambda opened=opened: finish_save(opened))  # The reader is killed too.
        finish_save(opened)
        verify(opened)
        found = {name: data for name, data in contents(opened).items() if ".partial-save" not in name}
        assert found in (old, new)
        outcomes.append(found == new)
        save(folder, NEW, b"new")
        assert contents(folder) == new
        assert {path.name for path in folder.glob(".*")} == {".partial_results"}
        assert not (folder / "learner_group/gone").exists()
    assert outcomes == sorted(outcomes) and 5 < sum(outcomes) < len(outcomes) - 5


def test_the_litter_of_the_first_release_is_cleared(tmp_path):
    put(tmp_path, {".partialx1y2z3_4/learner_group/state.pkl": b"half"} | {"notes.txt": b"mine"})
    save(tmp_path, NEW, b"new")
    assert contents(tmp_path) == dict.fromkeys(NEW, b"new") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["env_runner/mine.py", "learner_group", "agent.safetensors"])
def test_a_folder_whose_own_files_would_be_overwritten_is_refused(tmp_path, name):
    put(tmp_path, {name: b"mine"})
    for attempt in (lambda: check_place(tmp_path), lambda: save(tmp_path, NEW, b"new")):
        with pytest.raises(InputError, match="folder of its own"):
            attempt()
    assert contents(tmp_path) == {name: b"mine"}


def test_every_flipped_bit_and_missing_file_is_found(tmp_path):
    save(tmp_path, NEW, b"new")
    for name in [*NEW, METADATA]:
        whole = (tmp_path / name).read_bytes()
        for place, bit in itertools.product(range(len(whole)), range(8)):
            (tmp_path / name).write_bytes(
                whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :]
            )
            try:
                verify(tmp_path)
            except InputError:
                continue
            # Only the name of our own entry was hit, which leaves a sound checkpoint without checksums.
            assert name == METADATA and 0 < place - whole.index(b'"rltutor"') < 8
        (tmp_path / name).unlink()
        with pytest.raises(InputError, match="damaged"):
            verify(tmp_path)
        (tmp_path / name).write_bytes(whole)


def test_a_newer_format_is_refused(tmp_path):
    replace_checkpoint(tmp_path, lambda scratch: put(scratch, {METADATA: b"{}"}), {"format_version": 99})
    assert json.loads((tmp_path / METADATA).read_text())["rltutor"]["format_version"] == 99
    with pytest.raises(InputError, match="Update rltutor"):
        verify(tmp_path)
