"""Other launchers: torchrun's restarts, and the example batch script."""

import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import psutil
import pytest

from mpcore import dist_checkpointing as dc
from mpcore.errors import ConfigError
from mpcore.training.launch import find_job
from tests.cli.test_train import ENDLESS, ON_CPU, TRAIN
from tests.training.runs import CONFIG, config_for, metrics


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_torchrun_goes_on_with_fewer_hosts_and_its_own_end_saves(tmp_path, port):
    log, run, started = tmp_path / "log", tmp_path / "run", []

    def host(first):
        rendezvous = f"is_host={int(first)},last_call_timeout=2,keep_alive_interval=1"
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"]
        command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        command += [f"--rdzv-conf={rendezvous}", *TRAIN, *ENDLESS, "checkpoint.every=5", f"output_dir={run}"]
        with log.open("a") as file:
            started.append(psutil.Popen(command, env=ON_CPU, stdout=file, stderr=file))
        return started[-1]

    def saved_under(layout, since=0):
        assert first.poll() is None
        return "Saved" in log.read_text()[since:].partition(layout)[2]

    try:
        first, second = host(True), host(False)
        wait_until(lambda: saved_under("DP 2"))
        lost = len(log.read_text())
        for process in (*second.children(), second):
            process.kill()
        wait_until(lambda: saved_under("DP 1", lost))
        started.extend(ranks := first.children())
        first.send_signal(signal.SIGUSR1)  # which torchrun does not pass on
        wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks))
    finally:
        for process in filter(psutil.Process.is_running, started):
            for each in (*process.children(), process):
                each.kill()
        print(output := log.read_text())
    assert "rank 1: dead or frozen" in output and "Resuming after step" in output and "the end of torchrun" in output
    last = dc.open_checkpoint(dc.find_latest(run)).values["step"]
    assert metrics(run, "step") == [{"step": step} for step in range(1, last + 1)]


def test_sigterm_to_torchrun_saves(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [*TRAIN, *ENDLESS, f"output_dir={tmp_path}"]
    with subprocess.Popen(command, env=ON_CPU, stdout=subprocess.PIPE, text=True) as torchrun:
        next(line for line in torchrun.stdout if line.startswith("step"))
        torchrun.terminate()
        assert "on SIGTERM" in torchrun.stdout.read()
    assert dc.find_latest(tmp_path).endswith(f"step_{metrics(tmp_path)[-1]['step']:08d}")


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (8, 5), (4, None)])
def test_an_srun_task_finds_its_gpu_and_its_share_of_the_host(monkeypatch, visible, index):
    step = {"STEP_NUM_TASKS": "16", "STEP_NUM_NODES": "2", "JOB_ID": "7", "PROCID": "13", "LOCALID": "5"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{key}": value for key, value in step.items()} | {"MASTER_ADDR": "a"})
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible)
    with nullcontext() if index is not None else pytest.raises(ConfigError, match="need a GPU each"):
        job = find_job(config_for("run"), None)
        assert (job.world_size, job.local_ranks, job.device.index) == (16, 8, index)


SAVE = "mkdir -p run/checkpoints/step_2; touch run/checkpoints/step_2/manifest.json"


@pytest.mark.parametrize(
    ("step", "status", "calls"),
    [
        (SAVE, 0, []),
        ("exit 1", 1, []),
        (f"{SAVE}; exit 1", 1, ["scontrol requeue 7"]),
        (
            "sleep 0.2; kill -USR1 $PPID; until [ -s calls ]; do sleep 0.05; done; sleep 0.2; echo saved >> calls",
            0,
            ["scancel --signal=USR1 7", "saved", "scontrol requeue 7"],
        ),
    ],
    ids=["finished", "a mistake", "a fault after progress", "warned"],
)
def test_when_the_batch_script_requeues(tmp_path, step, status, calls):
    for name, body in {
        "srun": step,
        "scancel": "echo scancel $@ >>calls",
        "scontrol": "echo scontrol $@ >>calls",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "2", "SLURM_NTASKS_PER_NODE": "2"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", CONFIG.parents[1] / "examples/slurm.sbatch", "run"]
    assert subprocess.run(command, cwd=tmp_path, env=environment, timeout=60, check=False).returncode == status
    assert (tmp_path / "calls").read_text().splitlines() == calls
