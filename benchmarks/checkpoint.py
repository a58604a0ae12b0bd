"""Time checkpoints on 2 ranks, beside stock DCP, zarr-python and a raw-I/O floor.

python benchmarks/checkpoint.py large --megabytes 1500 --folder /dev/shm
python benchmarks/checkpoint.py small
python benchmarks/checkpoint.py plan

A time is the slowest rank's, and the mean of the best 3 runs; contenders take turns. Loads start with the page cache
dropped, and are checked against the saved values.
"""

import os
import random
import re
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import typer
from fastcrc.crc32 import iscsi as crc32c
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing.manifest import STORAGES
from mpcore.dist_checkpointing.plan import make_plan

app = typer.Typer()
RANKS, SIDE = 2, 2048
FORMATS = ("zarr", "torch")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = defaultdict(lambda: defaultdict(list))
        self.extra_mib = defaultdict(int)
        self.group = dist.new_group()  # DCP's asynchronous save goes on using the default group

    def measure(self, task: str, contender: str, action):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident = _memory_mib("VmRSS")
        dist.barrier()
        start = time.perf_counter()
        result = action()
        worst = torch.tensor([time.perf_counter() - start, _memory_mib("VmHWM") - resident], dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX, self.group)
        self.seconds[task][contender].append(worst[0].item())
        self.extra_mib[task, contender] = max(self.extra_mib[task, contender], int(worst[1]))
        return result

    def report(self) -> None:
        for task, runs in self.seconds.items() if dist.get_rank() == 0 else ():
            best = {contender: mean(sorted(times)[:3]) for contender, times in runs.items()}
            for contender, seconds in sorted(best.items()):
                baselines = [name for name in ("DCP", "floor", "zarr-python") if name in best and name != contender]
                ratios = "".join(f"{best[name] / seconds:8.2f}x {name}" for name in baselines)
                print(f"{task:15}{contender:18}{seconds:8.4f} s {self.extra_mib[task, contender]:5} MiB{ratios}")


def _memory_mib(counter: str) -> int:
    return int(re.search(rf"{counter}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def drop_cache(folder: Path) -> None:
    os.sync()
    for path in sorted(filter(Path.is_file, folder.rglob("*")))[dist.get_rank() :: RANKS]:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def clear(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        os.sync()
    dist.barrier()


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def raw_io(state: dict, folder: Path, write: bool) -> None:
    """The floor: one raw file for each shard, with CRC32C, on threads, through the page cache."""

    def transfer(key: str) -> int:
        view = local(state[key]).numpy().reshape(-1).view("u1").data
        with (folder / f"{key}.{dist.get_rank()}").open("wb" if write else "rb", buffering=0) as file:
            if write:
                file.write(view)
                os.fsync(file.fileno())
            else:
                file.readinto(view)
        return crc32c(view)

    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(transfer, state))


def contenders() -> dict:
    table = {
        "DCP": (
            lambda state, path: dcp.save(state, checkpoint_id=path),
            lambda state, path: dcp.load(state, checkpoint_id=path),
        )
    }
    return table | {name: (partial(dc.save, format=name), dc.load) for name in FORMATS}


def in_turn(table: dict, run: int) -> list:
    """Another order in each run, since what one contender leaves in memory and on the disk affects the next."""
    return random.Random(run).sample(list(table.items()), len(table))


def timed_load(watch: Stopwatch, task: str, name: str, load, state: dict, path: Path) -> None:
    expected = [local(tensor).sum() for tensor in state.values()]
    for tensor in state.values():
        local(tensor).zero_()
    drop_cache(path)
    watch.measure(task, name, lambda: load(state, path))
    assert expected == [local(tensor).sum() for tensor in state.values()], f"{name} loaded other values"


def run_large(folder: Path, megabytes: int, runs: int) -> None:
    mesh, watch = init_device_mesh("cpu", (RANKS,)), Stopwatch()
    by_rows, by_columns = {}, {}
    for index in range(round(megabytes * 1e6 / (4 * SIDE**2))):
        matrix = torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(index))
        for axis, state in enumerate((by_rows, by_columns)):
            shard = matrix.chunk(RANKS, axis)[dist.get_rank()].clone(memory_format=torch.contiguous_format)
            state[f"w{index}"] = DTensor.from_local(shard, mesh, [Shard(axis)])
    table = contenders() | {"floor": (partial(raw_io, write=True), partial(raw_io, write=False))}
    path = folder / "checkpoint"

    def copy_into_kept_buffers() -> None:
        for key, tensor in by_rows.items():
            kept[key].copy_(local(tensor))

    kept = {key: local(tensor).clone() for key, tensor in by_rows.items()}
    with dc.Saver() as saver:
        pauses = {
            "DCP": lambda: dcp.async_save(by_rows, checkpoint_id=path),
            "Saver": lambda: saver.async_save(by_rows, path),
            "async_save": lambda: dc.async_save(by_rows, path),
        }
        for run in range(runs):
            for name, (save, load) in in_turn(table, run):
                watch.measure("save", name, partial(save, by_rows, path))
                timed_load(watch, "load", name, load, by_rows, path)
                if name != "floor":
                    timed_load(watch, "resharded load", name, load, by_columns, path)
                clear(path)
            for name, start in in_turn(pauses, run):
                watch.measure("async pause", name, start).result()
                clear(path)
            watch.measure("async pause", "floor", copy_into_kept_buffers)
    watch.report()


def run_small(folder: Path, count: int, runs: int) -> None:
    import zarr

    def zarr_save(state: dict, path: Path) -> None:
        for key, tensor in state.items():
            zarr.create_array(path / key, data=tensor.numpy(), compressors=zarr.codecs.Crc32cCodec())

    def zarr_load(state: dict, path: Path) -> None:
        for key, tensor in state.items():
            tensor.numpy()[...] = zarr.open_array(path / key, mode="r", zarr_format=3)[...]

    state = {f"w{index}": torch.rand(32, 32) for index in range(dist.get_rank(), count, RANKS)}
    watch, path = Stopwatch(), folder / "checkpoint"
    for run in range(runs):
        for name, (save, load) in in_turn(contenders() | {"zarr-python": (zarr_save, zarr_load)}, run):
            watch.measure("save", name, partial(save, state, path))
            timed_load(watch, "load", name, load, state, path)
            clear(path)
    watch.report()


def _rank_main(rank: int, port: int, folder: str, run, *args) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)  # as under torchrun
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    run(Path(folder), *args)
    dist.destroy_process_group()


def launch(parent: Path | None, *args) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        torch.multiprocessing.spawn(_rank_main, (store.port, folder, *args), RANKS)


@app.command()
def large(megabytes: int = 150, folder: Path | None = None, runs: int = 8) -> None:
    """fp32 matrices of 2048 x 2048, saved split by rows; a resharded load splits them by columns."""
    launch(folder, run_large, megabytes, runs)


@app.command()
def small(count: int = 10_000, folder: Path | None = None, runs: int = 3) -> None:
    """Tensors of 4 KiB, each whole on one rank. zarr-python does not fsync; the others do."""
    launch(folder, run_small, count, runs)


@app.command()
def plan() -> None:
    """Plan the 8B model's weights and moments for 1,024 ranks."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.dist_checkpointing.llama_8b import shards_by_rank

    for tp, pp, dp in ((1, 1, 1024), (8, 1, 128), (4, 4, 64)):
        shards = shards_by_rank(tp, pp, dp)
        start = time.perf_counter()
        result = make_plan(shards, STORAGES["zarr"])
        seconds = time.perf_counter() - start
        files = len(result.file_names()) + len(result.layouts)
        written = [rank.written_bytes for rank in result.ranks]
        print(
            f"tp {tp} pp {pp} dp {dp}: {sum(map(len, shards)):,} shards in {seconds:.1f} s, {files:,} files, "
            f"{len(result.ranks[0].rounds)} rounds, busiest rank at {max(written) / mean(written):.2f}x the mean"
        )


if __name__ == "__main__":
    app()
