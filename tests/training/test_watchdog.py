"""Ranks that fail at a chosen place. A watchdog ends its process, so these cannot use the `ranks` fixture."""

import multiprocessing
import os
import re
import signal
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mpcore import Trainer
from mpcore import dist_checkpointing as dc
from mpcore.planner.layout import Candidate
from mpcore.planner.memory import fullest
from mpcore.training import launch
from tests.training.runs import config_for

TIMEOUT_S = 3


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def train_with_fault(victim, target, fault, config, heartbeat):
    patch = mock.patch(target, autospec=True)
    original, _ = patch.get_original()
    if dist.get_rank() == victim:
        patch.start().side_effect = lambda *args, **kwargs: fault() or original(*args, **kwargs)
    Trainer(config, heartbeat).train()


def run_rank(function, config, rank, folder):
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    launch._local_rank(function, config, rank, 2, f"{folder}/store")


@pytest.fixture
def job(ranks, tmp_path):
    """Calls `fault` before `target` on one of two ranks. Returns the other one's status, and the errors."""
    processes = []

    def run(victim, target, fault, *overrides):
        config = config_for(tmp_path / "run", f"train.timeout_s={TIMEOUT_S}", *overrides)
        function = partial(train_with_fault, victim, f"mpcore.{target}", fault)
        context = multiprocessing.get_context("forkserver")  # in which `ranks` has torch imported
        processes.extend(context.Process(target=run_rank, args=(function, config, rank, tmp_path)) for rank in (0, 1))
        for process in processes:
            process.start()
        survivor = processes[1 - victim]
        survivor.join(120)
        return survivor.exitcode, (tmp_path / "errors").read_text()

    yield run
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize(
    ("victim", "target", "fault", "message"),
    [
        (1, "training.persistence.Persistence.restore", freeze, "rank 1: dead or frozen"),
        (1, "dist_checkpointing.snapshot.synchronize", hang, "rank 1: in Snapshot.take"),
        (1, "dist_checkpointing.writer.Writer.write", die, "rank 1: dead or frozen"),
        (0, "dist_checkpointing.folder.commit", hang, "rank 0: no read or write has finished for 3 s"),
    ],
    ids=["frozen while starting", "stuck in a save", "killed in a save", "stuck in a commit"],
)
def test_no_excuse_hides_a_dead_or_stalled_rank(job, victim, target, fault, message):
    status, errors = job(victim, target, fault)
    assert status == 1 and message in errors and errors.count("Error") == 1 and "Traceback" not in errors, errors


def test_a_save_that_outlasts_the_timeout_but_goes_on_is_no_stall(job, tmp_path):
    fault = partial(time.sleep, TIMEOUT_S / 2.5)  # for the probe, the journal, zarr.json and the manifest
    status, errors = job(0, "dist_checkpointing.stores.Store.write", fault, "train.steps=1")
    assert status == 0 and "Still saving a checkpoint" in errors and dc.find_latest(tmp_path / "run"), errors


def test_running_out_of_memory_gives_a_layout_that_needs_less(job, tmp_path):
    large = ["train.global_batch_size=64", "train.micro_batch_size=32", "train.seq_length=512"]
    status, errors = job(1, "training.trainer.run_batch", exhaust_memory, *large)
    assert status == 1 and "rank 1 ran out of memory" in errors and "Traceback" not in errors, errors
    advised = re.findall(r"\w+\.\w+=\w+", errors)
    before, after = (
        fullest(Candidate.of(config_for(tmp_path, *large, *changes), 2, "cpu")).total for changes in ([], advised)
    )
    assert after < before, errors
