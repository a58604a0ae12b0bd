"""Failures during a save, asynchronous saves, and saving over what is there."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing import snapshot
from mpcore.dist_checkpointing.stores import LocalStore
from tests.dist_checkpointing.helpers import (
    FORMATS,
    failure_of,
    names_in,
    rank,
    restore_step,
    resume,
    rows_of,
    save_steps,
    step_state,
)
from tests.ranks import RankPool


@pytest.mark.parametrize(
    ("victim", "method", "name", "survivor"),
    [
        (0, "_write", ".unfinished", 1),
        (1, "_write", "w/c.1.0", 1),
        (1, "sync", "w", 1),
        (0, "_write", "manifest.json.tmp", 1),
        (0, "sync", "..", 2),
    ],
)
def test_a_rank_killed_in_each_phase(ranks, tmp_path, caplog, victim, method, name, survivor):
    def die_while_saving():
        save_steps(tmp_path, [1])
        original = getattr(LocalStore, method)

        def dying(self, file, *args, **kwargs):
            original(self, file, *args, **kwargs)
            if (rank(), file) == (victim, name):
                os.kill(os.getpid(), signal.SIGKILL)

        with mock.patch.object(LocalStore, method, dying):
            try:
                save_steps(tmp_path, [2], keep=1)
            except dc.CheckpointError:
                threading.Event().wait()  # for the launcher's kill

    with pytest.raises((EOFError, ConnectionError)):
        RankPool()(2, die_while_saving)
    assert resume(tmp_path) == survivor
    assert ("step_00000002, which is incomplete" in caplog.text) == (survivor == 1)
    ranks(2, save_steps, tmp_path, [survivor + 1], keep=1)
    assert (resume(tmp_path), names_in(tmp_path)) == (survivor + 1, [f"step_{survivor + 1:08d}"])


@pytest.mark.parametrize("format", FORMATS)
def test_every_intermediate_state_of_saving_and_retention_resumes(tmp_path, monkeypatch, format):
    root, copies, lock = tmp_path / "run", [], threading.RLock()
    save_steps(root, [1], format=format)

    def copying(original):
        def call(*args, **kwargs):
            with lock:
                copies.append(shutil.copytree(root, tmp_path / str(len(copies))))
                return original(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "threads", 1)
        for function in ("write", "replace", "unlink", "rmdir"):
            patch.setattr(os, function, copying(getattr(os, function)))
        save_steps(root, [2], keep=1, format=format)
    steps = [resume(copy) for copy in copies]
    assert [step for step, _ in itertools.groupby(steps)] == [1, 2]
    for copy, step in zip(copies, steps, strict=True):
        save_steps(copy, [step + 1], keep=1, format=format)
        assert [path.name for path in copy.iterdir() if any(path.iterdir())] == [f"step_{step + 1:08d}"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("format", FORMATS)
def test_everything_is_synced_before_the_manifest_appears(tmp_path, monkeypatch, format):
    synced, fsync = set(), os.fsync

    def recording(descriptor):
        if not (tmp_path / "manifest.json").exists():
            synced.add(Path(f"/proc/self/fd/{descriptor}").readlink())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    dc.save({"a/small": torch.ones(2), "large": torch.ones(999, 999)}, tmp_path, format, files={"x/y": b"z"})
    assert {tmp_path, *tmp_path.rglob("*")} - synced == {tmp_path / "manifest.json"}
    assert tmp_path / "manifest.json.tmp" in synced


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_full_disk_on_one_rank(ranks, tmp_path, asynchronous):
    def run():
        full = mock.patch("os.write", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        save = (lambda *args: dc.async_save(*args).result()) if asynchronous else dc.save
        with full if rank() == 1 else nullcontext():
            return failure_of(save, step_state(1), tmp_path / "c")

    for error in ranks(2, run):
        assert str(error) == f"rank 1: cannot write {tmp_path}/c/w/c.1.0: No space left on device"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("victim", "method", "place", "survivor"),
    [
        (0, "_write", "write {}/step_00000002/.unfinished", 1),
        (1, "_open", "read {}/step_00000002/.unfinished", 1),
        (1, "_write", "write {}/step_00000002/w/c.1.0", 1),
        (0, "_write", "write {}/step_00000002/manifest.json.tmp", 1),
        (0, "_write", "write {}/step_00000001/.unfinished", 2),
    ],
    ids=["journal", "probe", "chunk", "commit", "retention"],
)
def test_a_stall_in_each_phase_fails_on_all_ranks(ranks, tmp_path, victim, method, place, survivor):
    place = place.format(tmp_path)

    def run():
        save_steps(tmp_path, [1])
        original, released = getattr(LocalStore, method), threading.Event()

        def stalling(self, name, *args, **kwargs):
            if rank() == victim and place.endswith(self.locate(name)):
                released.wait()
                raise SystemExit
            return original(self, name, *args, **kwargs)

        with mock.patch.object(LocalStore, method, stalling):
            error = failure_of(lambda: save_steps(tmp_path, [2], keep=1, stall_s=1))
        released.set()
        return str(error)

    assert ranks(2, run) == [f"rank {victim}: no read or write has finished for 1 s, trying to {place}"] * 2
    assert resume(tmp_path) == survivor


def test_a_slow_commit_that_goes_on_is_no_stall(ranks, tmp_path):
    def run():
        write = os.write
        slow = mock.patch("os.write", lambda *args: time.sleep(0.05) or write(*args))
        with slow, dc.Saver(stall_s=1) as saver:
            saver.save(step_state(1), tmp_path, files={str(number): b"x" for number in range(30)})

    ranks(2, run)
    assert len(dc.open_checkpoint(tmp_path).files) == 30


def test_ranks_on_different_disks_are_refused(ranks, tmp_path):
    def run():
        path = tmp_path / f"disk{rank()}"
        with dc.CheckpointSeries(path) as series:
            return failure_of(series.check_destination, step_state(0)), failure_of(dc.save, step_state(0), path)

    for error in itertools.chain(*ranks(2, run)):
        assert f"rank 1: {tmp_path}/disk1 is not the folder that rank 0 sees" in str(error)
    assert not list(tmp_path.glob("*/*"))


def test_30_asynchronous_saves_keep_their_buffers_while_training_goes_on(ranks, tmp_path):
    def run():
        shard, process, used = rows_of("w", torch.zeros(2048, 1024)), psutil.Process(), []
        with dc.CheckpointSeries(tmp_path, keep=None) as series:
            with mock.patch.object(snapshot, "allocate", wraps=snapshot.allocate) as allocate:
                for step in range(30):
                    series.wait()
                    used.append((process.memory_info().rss, process.num_fds()))
                    series.save(step, {"w": shard, "step": step})
                    shard.data += 1
                    dist.all_reduce(torch.ones(1))
            assert allocate.call_count == 1
        return used

    for used in ranks(2, run):
        assert used[-1][0] - used[1][0] < 16 << 20  # a leak of the snapshots would be 112 MiB
        assert used[-1][1] <= used[1][1]
    for step in range(30):
        assert (dc.load_plain_tensors(tmp_path / f"step_{step:08d}")["w"] == step).all()


def test_the_last_save_finishes_before_exit(tmp_path):
    program = "import sys, torch; from mpcore import dist_checkpointing as dc; "
    program += "dc.async_save({'w': torch.ones(3000, 3000)}, sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    assert dc.load_plain_tensors(tmp_path)["w"].all()


def test_a_save_outlives_the_programs_process_groups(ranks, tmp_path):
    def run():
        own, released, original = rank(), threading.Event(), LocalStore.write_bulk
        with mock.patch.object(LocalStore, "write_bulk", lambda *args: released.wait() and original(*args)):
            future = dc.async_save(step_state(1), tmp_path / "c")
            dist.destroy_process_group()
            released.set()
            future.result()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=own, world_size=2)

    ranks(2, run)
    assert restore_step(tmp_path / "c") == 1


def test_a_saver_plans_again_when_one_ranks_state_changes(ranks, tmp_path):
    def run():
        with dc.Saver() as saver:
            saver.async_save(step_state(1), tmp_path / "a")
            saver.async_save(step_state(2) | ({"new": torch.ones(3)} if rank() else {}), tmp_path / "b")

    ranks(2, run)
    assert (restore_step(tmp_path / "a"), restore_step(tmp_path / "b")) == (1, 2)
    assert dc.load_plain_tensors(tmp_path / "b")["new"].all()


@pytest.mark.parametrize(("limit", "streams"), [(400_000, True), (600_000, False)])
def test_a_snapshot_counts_every_rank_on_the_host(ranks, tmp_path, limit, streams):
    def run():  # each rank's snapshot is 262,144 bytes
        with mock.patch("mpcore.dist_checkpointing.saving.logger") as logger, dc.Saver(snapshot_limit=limit) as saver:
            saver.async_save(step_state(1), tmp_path)
        return [call.args[0] for call in logger.warning.call_args_list]

    assert any("synchronously" in message for message in ranks(2, run)[0]) == streams
    assert restore_step(tmp_path) == 1


def test_saving_over_a_checkpoint_must_be_asked_for(tmp_path):
    path = tmp_path / "c"
    dc.save(step_state(1) | {"old": torch.ones(1)}, path)
    with pytest.raises(dc.CheckpointError, match="overwrite=True"):
        dc.save(step_state(2), path)
    with mock.patch.object(LocalStore, "write_bulk", side_effect=dc.CheckpointError("disk full")):
        failure_of(dc.save, step_state(2), path, overwrite=True)
    assert restore_step(path) == 1
    dc.save(step_state(3), path, overwrite=True)
    assert (restore_step(path), names_in(tmp_path), names_in(path)) == (3, ["c"], ["manifest.json", "w", "zarr.json"])


def test_other_peoples_files_are_never_overwritten(tmp_path):
    (tmp_path / "w").write_text("mine")
    with pytest.raises(dc.CheckpointError, match="it holds w"):
        dc.save(step_state(1), tmp_path)
    dc.save({"v": torch.ones(1)}, tmp_path)
    with pytest.raises(dc.CheckpointError, match="also holds w"):
        dc.save({"v": torch.ones(1)}, tmp_path, overwrite=True)
    assert (tmp_path / "w").read_text() == "mine"


@pytest.mark.parametrize("format", FORMATS)
def test_every_intermediate_state_of_an_overwrite_loads_and_heals(tmp_path, monkeypatch, format):
    root, copies = tmp_path / "run", []
    dc.save(step_state(1), root / "c", format)

    def copying(original):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(root, tmp_path / str(len(copies))))
            return original(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for function in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, function, copying(getattr(os, function)))
        dc.save(step_state(2), root / "c", format, overwrite=True)
    assert ["c.replaced", "c.replacement"] in map(names_in, copies)
    steps = [restore_step(copy / "c") for copy in copies]
    assert [step for step, _ in itertools.groupby(steps)] == [1, 2]
    for copy, step in zip(copies, steps, strict=True):
        assert restore_step(dc.find_latest(copy / "c")) == step
        assert "overwrite=True" in str(failure_of(dc.save, step_state(3), copy / "c"))
        assert restore_step(copy / "c") == step
        dc.save(step_state(3), copy / "c", format, overwrite=True)
        assert (restore_step(copy / "c"), names_in(copy)) == (3, ["c"])


def test_a_link_is_not_overwritten(tmp_path):
    dc.save(step_state(1), tmp_path / "c")
    (tmp_path / "latest").symlink_to("c")
    assert "it is a link" in str(failure_of(dc.save, step_state(2), tmp_path / "latest", overwrite=True))
    assert restore_step(tmp_path / "c") == 1


def test_a_second_save_to_a_folder_waits_for_the_first(tmp_path):
    path, released, original = tmp_path / "c", threading.Event(), LocalStore.write_bulk
    join = threading.Thread.join

    def releasing(thread, *args):
        if thread.name == "checkpoint-save":
            released.set()
        join(thread, *args)

    dc.save(step_state(1), path)
    with mock.patch.object(LocalStore, "write_bulk", lambda *args: released.wait() and original(*args)):
        first = dc.async_save(step_state(2), path, overwrite=True)
        with mock.patch.object(threading.Thread, "join", releasing):
            second = dc.async_save(step_state(3), path, overwrite=True)
        waited = first.done()
        released.set()
        assert (waited, first.exception(), second.exception()) == (True, None, None)
    assert (restore_step(path), names_in(tmp_path)) == (3, ["c"])


def test_a_failed_sync_is_not_tried_again(tmp_path):
    fsync, failed = os.fsync, []

    def failing_once(descriptor):  # as Linux does after it has dropped the data
        chunk = tmp_path / "c/w/c.0"
        if not failed and chunk.exists() and os.path.samestat(os.fstat(descriptor), chunk.stat()):
            failed.append(descriptor)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    with mock.patch("os.fsync", failing_once), mock.patch.object(LocalStore, "direct", True):
        assert "cannot sync" in str(failure_of(dc.save, {"w": torch.ones(1)}, tmp_path / "c"))
    assert not list(tmp_path.iterdir())


def test_a_failure_in_the_background_can_be_checked_for_without_waiting(tmp_path):
    released = threading.Event()

    def full(*_):
        released.wait()
        raise dc.CheckpointError("disk full")

    with mock.patch.object(LocalStore, "write_bulk", full), dc.Saver() as saver:
        future = saver.async_save(step_state(1), tmp_path / "c")
        saver.check()
        released.set()
        future.exception()
        assert "disk full" in str(failure_of(saver.check))


def test_a_background_save_leaves_torchs_table_of_groups_alone(ranks, tmp_path):
    def run():
        released, original = threading.Event(), LocalStore.write_bulk
        with mock.patch.object(LocalStore, "write_bulk", lambda *args: released.wait() and original(*args)):
            future = dc.async_save(step_state(1), tmp_path / "c")
            during = len(dist.distributed_c10d._world.pg_names)
            released.set()
            future.result()
        return during - len(dist.distributed_c10d._world.pg_names)

    assert ranks(2, run) == [0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's advice")
def test_a_forked_process_shares_no_buffer():
    program = "import os; from mpcore.dist_checkpointing.memory import allocate; b = allocate(9); b[:] = 1; "
    program += "os.fork() or os._exit(int(b.sum())); print(os.wait()[1], b.sum())"
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120).split() == [b"0", b"9"]


def test_the_state_of_a_fresh_torch_optimizer_is_not_dropped_in_silence(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    trained = torch.optim.AdamW([weight])
    weight.sum().backward()
    trained.step()
    dc.save({"weight": weight, "optimizer": trained.state_dict()}, tmp_path / "c")
    with pytest.raises(dc.CheckpointError, match=r"optimizer\.state is empty"):
        dc.load({"weight": weight, "optimizer": torch.optim.AdamW([weight]).state_dict()}, tmp_path / "c")
    assert torch.equal(dc.load({"weight": torch.zeros(3)}, tmp_path / "c")["weight"], weight)
