"""Runs a function on every rank: those of the torchrun or srun job that this process is in, or local ones."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch
import torch.distributed as dist

from mpcore.config import Config
from mpcore.errors import ConfigError, JobError
from mpcore.parallel.state import backend_for
from mpcore.planner import advice_after_out_of_memory
from mpcore.planner.devices import detect
from mpcore.training.stopping import STOP_SIGNALS
from mpcore.training.watchdog import Heartbeat, Watchdog

RankFunction = Callable[[Config, Heartbeat], None]

_SECONDS_TO_EXPLAIN = 10  # after a rank's end, for the others to say why


@dataclass(frozen=True)
class Job:
    world_size: int
    local_ranks: int
    device: torch.device
    joined: bool
    """Whether another launcher started this process as one of the ranks."""


def find_job(config: Config, nproc: int | None) -> Job:
    _adopt_slurm_step()
    gpus, joined = torch.cuda.device_count(), "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if joined:
        world_size, local_ranks = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if nproc not in (None, local_ranks, world_size):
            raise ConfigError(f"--nproc {nproc} contradicts the {world_size} ranks that the launcher started")
    else:
        world_size = local_ranks = nproc or gpus or config.parallel.least_ranks
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    # A launcher may show each rank only its own GPU, and call it 0.
    if 0 < gpus <= (local_rank if joined else local_ranks - 1):
        raise ConfigError(
            f"{local_ranks} ranks on this machine need a GPU each, and it has {gpus}; "
            "to run them on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
    device = torch.device("cuda", local_rank) if gpus else torch.device("cpu")
    return Job(world_size, local_ranks, device, joined)


def launch(function: RankFunction, config: Config, job: Job) -> int:
    """Returns the exit status. A failure has been reported by then, once."""
    _allow_all_open_files()
    if job.joined:
        _run_rank(function, config, _fresh_store(config.train.timeout_s))
    elif job.world_size == 1:
        _run_rank(function, config, dist.HashStore())
    else:
        return _run_local_ranks(function, config, job.world_size)
    return 0


def _run_rank(function: RankFunction, config: Config, store: dist.Store) -> None:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    # A connection of its own: the main thread holds the other one while it waits for a key.
    own_store = dist.PrefixStore("watchdog", store.clone())  # type: ignore[attr-defined]
    watchdog = Watchdog(own_store, rank, world_size, config.train.timeout_s)
    try:
        if "WORLD_SIZE" in os.environ:
            backend = backend_for("cuda" if torch.cuda.device_count() else "cpu")
            timeout = timedelta(seconds=watchdog.heartbeat.collective_timeout_s or 0)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        function(config, watchdog.heartbeat)
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))  # nobody closes a connection that a peer still reads
        watchdog.finish()
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        watchdog.fail(error, partial(_advise_on_memory, config))


def _advise_on_memory(config: Config, device_type: str) -> str:
    job = find_job(config, None if "WORLD_SIZE" in os.environ else 1)
    if device_type != job.device.type:
        return "It is the host's memory that ran out, not the GPU's."
    try:
        return advice_after_out_of_memory(config, job.world_size, detect(job.device, job.world_size))
    except Exception as error:  # memory is short, and the job must still end with its message
        return f"The planner could not suggest a layout ({error}); try `mpcore plan`."


def _run_local_ranks(function: RankFunction, config: Config, world_size: int) -> int:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="mpcore-") as folder:
        ranks = [
            context.Process(target=_local_rank, args=(function, config, rank, world_size, f"{folder}/store"))
            for rank in range(world_size)
        ]

        def forward(*_: object) -> None:
            for process in ranks:
                if process.pid and process.exitcode is None:
                    os.kill(process.pid, signal.SIGUSR1)

        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the ranks inherit this, until they can stop in good order
            for process in ranks:
                process.start()
            for number in STOP_SIGNALS:
                signal.signal(number, forward)
            return _await_ranks(ranks)
        finally:
            for process in ranks:
                if process.pid:
                    process.kill()
                    process.join()


def _await_ranks(ranks: Sequence[BaseProcess]) -> int:
    deadline = None
    while running := [process.sentinel for process in ranks if process.exitcode is None]:
        if any(process.exitcode for process in ranks):
            deadline = deadline or time.monotonic() + _SECONDS_TO_EXPLAIN
        # Status 1 follows a watchdog's message, so there is nothing more to wait for.
        if any(process.exitcode == 1 for process in ranks) or not wait(
            running, deadline and deadline - time.monotonic()
        ):
            break
    for rank, process in enumerate(ranks):
        if process.exitcode is not None and process.exitcode < 0:
            name = signal.Signals(-process.exitcode).name
            if name == "SIGUSR1":
                raise JobError("stopped by a signal, outside the training loop")
            hint = ", which is also how the system ends a process when memory runs out" * (name == "SIGKILL")
            raise JobError(f"rank {rank} was ended by {name}{hint}")
    return int(any(process.exitcode != 0 for process in ranks))


def _local_rank(function: RankFunction, config: Config, rank: int, world_size: int, store: str) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # local ranks have no reason to listen on the network
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // world_size, 1))
    _run_rank(function, config, dist.FileStore(store))


def _end_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)


def _adopt_slurm_step() -> None:
    """Gives a task of srun the variables that torchrun would have set."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    if "MASTER_ADDR" not in env:
        try:
            hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise JobError(f"cannot ask Slurm for the job's first host; set MASTER_ADDR to it ({error})") from None
        env["MASTER_ADDR"] = hosts.split()[0]
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    env["LOCAL_WORLD_SIZE"] = str(int(env["WORLD_SIZE"]) // int(env["SLURM_STEP_NUM_NODES"]))
    env["LOCAL_RANK"] = "0" if torch.cuda.device_count() == 1 else env["SLURM_LOCALID"]  # each may see only its own


def _allow_all_open_files() -> None:
    """Each gloo group has a socket to every rank, so the usual limit of 1,024 ends at about 300 ranks."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _fresh_store(timeout_s: float) -> dist.Store:
    """The job's store under a prefix that is new in each attempt: torchrun keeps old keys when it restarts ranks."""
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
        nonce = uuid.uuid4().hex
        if rank:
            store.set(f"mpcore/hello/{rank}", nonce)
            nonce = store.get(f"mpcore/attempt/{nonce}").decode()
            store.set(f"mpcore/{nonce}/joined/{rank}", "")
        missing, deadline = [] if rank else list(range(1, world_size)), time.monotonic() + timeout_s
        while missing := [other for other in missing if not store.check([f"mpcore/{nonce}/joined/{other}"])]:
            if time.monotonic() > deadline:
                raise JobError(f"ranks {missing[:8]} did not start within train.timeout_s={timeout_s:g}")
            for hello in (f"mpcore/hello/{other}" for other in missing):
                if store.check([hello]):
                    store.set(f"mpcore/attempt/{store.get(hello).decode()}", nonce)
            time.sleep(0.02)
    except (dist.DistError, ValueError) as error:
        raise JobError(f"cannot join the job: {str(error).splitlines()[0]}") from None
    return dist.PrefixStore(f"mpcore/{nonce}", store)
