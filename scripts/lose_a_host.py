"""Trains on two hosts, cuts one off part-way, and checks that the job resumes by itself and matches an unbroken run.

    python scripts/lose_a_host.py [key=value ...]

The hosts are network namespaces joined by a virtual cable, each with its own torchrun and two ranks. The cable is cut
before the second host's processes are killed, so the first hears nothing, as after a power failure.
It needs Linux with unprivileged user namespaces, `unshare` and `ip`, and changes nothing outside its namespaces.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from mpcore import dist_checkpointing as dc

STEPS, LOST_AFTER, TIMEOUT_S = 60, 23, 20
ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}
TRAIN = ["-m", "mpcore", "train", "--config", Path(__file__).parents[1] / "configs/gpt_tiny.yaml"]
TRAIN += [f"train.steps={STEPS}", f"train.timeout_s={TIMEOUT_S}", "train.seq_length=32", "train.eval_every=0"]
TRAIN += ["model.num_layers=2", "model.dropout=0.1", "checkpoint.every=10", "optimizer.eps=1e-4"]
TRAIN += ["optimizer.lr=3e-4"]  # at the demo's own rate, rounding grows past 1e-5 within these steps
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child"]  # killing it kills all that it has started
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def shell(command):
    subprocess.run(command.split(), check=True)


def connect_hosts():
    shell("mount -t tmpfs none /run")
    for host in ADDRESSES:
        shell(f"ip netns add {host}")
    shell("ip link add name cable netns first type veth peer name cable netns second")
    for host, address in ADDRESSES.items():
        for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
            shell(f"ip -n {host} {command}")


def start(host, folder, overrides):
    rendezvous = f"is_host={int(host == 'first')},last_call_timeout=15"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=2", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES['first']}:29400", f"--rdzv-conf={rendezvous}"]
    command = ["ip", "netns", "exec", host, *OWN_PROCESSES, "--mount-proc", *torchrun]
    command += [f"--local-addr={ADDRESSES[host]}", *TRAIN, f"output_dir={folder}/broken", "parallel.tp=2", *overrides]
    with (folder / f"{host}.log").open("w") as log:
        return subprocess.Popen(command, env=ON_CPU | {"GLOO_SOCKET_IFNAME": "cable"}, stdout=log, stderr=log)


def losses(run):
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [json.loads(line)["loss"] for line in lines]


def train_and_lose_a_host(folder, overrides):
    first, second = (start(host, folder, overrides) for host in ADDRESSES)
    while len(losses(folder / "broken")) < LOST_AFTER and first.poll() is None:
        time.sleep(0.01)
    shell("ip -n second link set cable down")
    second.kill()
    lost, status = time.monotonic(), first.wait(600)
    log = (folder / "first.log").read_text()
    print(*re.findall(r"^(?:Layout|Error:|  ranks? \d|Resuming).*", log, re.MULTILINE), sep="\n")
    assert status == 0 and "ranks 2, 3: dead or frozen" in log and "Resuming after step" in log, log
    print(f"The job finished {time.monotonic() - lost:.0f} s after it lost the host.")


def main(*overrides):
    if os.getpid() != 1:
        private = [*OWN_PROCESSES, "--map-root-user", "--net", "--mount-proc"]
        os.execvp(private[0], [*private, sys.executable, __file__, *overrides])
    connect_hosts()
    with tempfile.TemporaryDirectory() as root:
        runs = broken, unbroken = Path(root, "broken"), Path(root, "unbroken")
        train_and_lose_a_host(Path(root), overrides)
        alone = [sys.executable, *TRAIN, f"output_dir={unbroken}", *overrides, "parallel=null"]
        subprocess.run(alone, env=ON_CPU, stdout=subprocess.DEVNULL, check=True)
        torch.testing.assert_close(losses(broken), losses(unbroken), rtol=1e-5, atol=0)
        ours, theirs = (dc.load_plain_tensors(dc.find_latest(run)) for run in runs)
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    worst = max((ours[key] - theirs[key]).abs().max() for key in ours)
    print(f"All {STEPS} losses match one unbroken process, and no saved number differs by more than {worst:.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
