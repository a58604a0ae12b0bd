import shutil
from unittest import mock

import pytest

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing.stores import LocalStore
from tests.dist_checkpointing.helpers import (
    FORMATS,
    failure_of,
    flip_bit,
    names_in,
    rank,
    restore_step,
    resume,
    rewrite_manifest,
    save_steps,
    step_state,
)


def folders(*steps):
    return [f"step_{step:08d}" for step in steps]


def test_retention_holds_across_restarts(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 4], keep=2, keep_every=3)
    assert names_in(tmp_path) == folders(3, 4)
    save_steps(tmp_path, [5, 6, 7, 8], keep=2, keep_every=3)
    assert names_in(tmp_path) == folders(3, 6, 7, 8)


def test_retention_deletes_only_what_was_written(tmp_path):
    root = tmp_path / "run"
    dc.save(step_state(0), tmp_path / "elsewhere")
    save_steps(root, [2])
    (root / "step_00000000").symlink_to(tmp_path / "elsewhere")
    mine = [root / "step_00000001/notes.txt", root / "step_00000002/w/notes.txt", root / "step_00000002_best/x"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    save_steps(root, [3, 4], keep=1)
    assert [path for path in sorted(root.rglob("*")) if path.is_file() and "step_00000004" not in str(path)] == mine
    assert dc.open_checkpoint(tmp_path / "elsewhere").verify() == []


def test_a_failed_save_deletes_no_checkpoint(tmp_path):
    save_steps(tmp_path, [1])
    with mock.patch.object(LocalStore, "write_bulk", side_effect=dc.CheckpointError("disk full")):
        assert "disk full" in str(failure_of(save_steps, tmp_path, [2], keep=1))
    assert names_in(tmp_path) == folders(1)


@pytest.mark.parametrize("file", ["w/c.1.0", "manifest.json", "files/note"])
def test_a_damaged_newest_is_set_aside_and_its_step_saved_again(ranks, tmp_path, file):
    def save(step):
        with dc.CheckpointSeries(tmp_path, keep=2) as series:
            series.save(step, step_state(step), files={"note": b"text"})

    ranks(2, save, 1)
    for _ in range(2):
        ranks(2, save, 2)
        flip_bit(tmp_path / "step_00000002" / file)
        assert ranks(2, resume, tmp_path) == [1, 1]
    ranks(2, save_steps, tmp_path, [2, 3], keep=1)
    assert names_in(tmp_path) == ["step_00000002.damaged", "step_00000002.damaged-2", "step_00000003"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_lost_manifest_is_damage_and_is_reported(tmp_path, caplog, format):
    save_steps(tmp_path, [1, 2], format=format)
    (tmp_path / "step_00000002/manifest.json").unlink()
    assert resume(tmp_path) == 1
    assert "step_00000002.damaged" in caplog.text


def test_with_no_good_checkpoint_every_start_stops(tmp_path):
    save_steps(tmp_path, [1, 2])
    for name in folders(1, 2):
        flip_bit(tmp_path / name / "w/c.0.0")
    for _ in range(2):
        with pytest.raises(dc.DamagedCheckpointError, match=r"(?s)every checkpoint.*step_00000002.*step_00000001"):
            resume(tmp_path)


def test_other_failures_do_not_fall_back(ranks, tmp_path):
    root = tmp_path / "disk0"
    save_steps(root, [1, 2])
    for error in ranks(2, lambda: failure_of(resume, tmp_path / f"disk{rank()}")):
        assert "all ranks share" in str(error)
    with mock.patch.object(LocalStore, "_open", side_effect=PermissionError(13, "Permission denied")):
        assert "Permission denied" in str(failure_of(resume, root))
    rewrite_manifest(root / "step_00000002", lambda fields: fields.update(version=9))
    assert "version 9" in str(failure_of(resume, root))
    assert names_in(root) == folders(1, 2)


def test_finding_the_newest(tmp_path):
    root = tmp_path / "checkpoints"
    assert (dc.find_latest(tmp_path), resume(root)) == (None, None)
    save_steps(root, [99_999_999, 100_000_000])
    (root / "step_100000001").mkdir()
    newest = str(root / "step_100000000")
    assert [dc.find_latest(path) for path in (tmp_path, root, newest)] == [newest] * 3


@pytest.mark.parametrize(("steps", "needed"), [(None, 3), ([2], 1), (range(2, 31), 5)])
def test_room_is_checked_for_what_will_be_kept(tmp_path, steps, needed):
    save_steps(tmp_path, [1])
    series, size = dc.CheckpointSeries(tmp_path, keep=3, keep_every=10), 512 * 256 * 4
    with mock.patch.object(LocalStore, "free_bytes", return_value=needed * size):
        assert series.check_destination(step_state(0), steps) == size
    with mock.patch.object(LocalStore, "free_bytes", return_value=needed * size - 1):
        assert f"{needed} more checkpoints" in str(failure_of(series.check_destination, step_state(0), steps))
    assert names_in(tmp_path) == folders(1)


def test_a_destination_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(dc.CheckpointError, match=r"cannot write .*file/run"):
        dc.CheckpointSeries(tmp_path / "file/run").check_destination(step_state(0))


def test_ranks_that_found_different_checkpoints_do_not_mix_them(ranks, tmp_path):
    save_steps(tmp_path, [1, 2])
    for error in ranks(2, lambda: failure_of(dc.load, step_state(0), tmp_path / folders(1, 2)[rank()])):
        assert "rank 1 has opened another checkpoint" in str(error)
    copy = shutil.copytree(tmp_path / "step_00000002", tmp_path / "copy")
    assert ranks(2, lambda: restore_step(copy if rank() else tmp_path / "step_00000002")) == [2, 2]
