"""Times conversions against a durable file copy and torch's `dcp_to_torch_save`, and measures their peak memory.

    python benchmarks/convert.py FOLDER --gb 5

The sources hold the same fp32 weights, a fifth of them in one tensor. They are made in FOLDER once and left there.
Each run is a fresh process that starts with its source out of the page cache and ends when its output is durable.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from mpcore import ModelConfig
from mpcore import dist_checkpointing as dc
from mpcore.interop import convert
from mpcore.interop.architecture import weight_shapes


def for_each_file(folder: Path, action: Callable[[int], None]) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            action(file.fileno())


def copy(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination)
    for_each_file(destination, os.fsync)


def to_torch_save(source: Path, destination: Path) -> None:
    destination.mkdir()
    dcp_to_torch_save(source, destination / "model.pt")
    for_each_file(destination, os.fsync)


def to(format: str, **options: object) -> Callable[[Path, Path], object]:
    return lambda source, destination: convert(str(source), str(destination), format, **options)


CASES = {
    "copy": ("hf", copy),
    "dcp_to_torch_save": ("dcp", to_torch_save),
    "dcp to zarr": ("dcp", to("zarr")),
    "zarr to zarr at TP 4": ("zarr", to("zarr", layout={"tp": 4})),
    "zarr to zarr at TP 8": ("zarr", to("zarr", layout={"tp": 8})),
    "zarr to torch": ("zarr", to("torch")),
    "zarr to hf": ("zarr", to("hf")),
    "zarr to hf in bf16": ("zarr", to("hf", dtype="bf16")),
    "zarr to megatron": ("zarr", to("megatron")),
    "hf to zarr": ("hf", to("zarr")),
    "legacy to hf": ("legacy", to("hf")),
}


def make_sources(folder: Path, gb: float) -> None:
    hidden = 2048 if gb >= 2 else 1024
    sizes = {"num_layers": max(round(0.8 * gb * 1e9 / (44 * hidden**2)), 1), "vocab_size": int(gb * 5e7 / hidden)}
    config = ModelConfig(hidden_size=hidden, num_attention_heads=16, num_query_groups=4, tie_embeddings=True, **sizes)
    state = {key: torch.rand(shape) for key, shape in weight_shapes(config).items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state | {"config": {"model": config.model_dump()}}, checkpoint_id=folder / "dcp", no_dist=True)
    del state
    for format in ("zarr", "hf", "megatron"):
        convert(str(folder / "dcp"), str(folder / format), format)
    model = {}
    for key, tensor in dc.load_plain_tensors(folder / "megatron/release").items():
        stacked = key.startswith("decoder.layers.")
        model |= {key.replace("layers.", f"layers.{i}."): x for i, x in enumerate(tensor)} if stacked else {key: tensor}
    common = torch.load(folder / "megatron/release/common.pt", weights_only=False)
    (folder / "legacy/mp_rank_00").mkdir(parents=True)
    torch.save(common | {"model": model}, folder / "legacy/mp_rank_00/model_optim_rng.pt")
    shutil.rmtree(folder / "megatron")
    for_each_file(folder / "legacy", os.fsync)


def resident_mib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def measure(folder: Path, case: str) -> tuple[float, int]:
    name, run = CASES[case]
    for_each_file(folder / name, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))
    before, started = resident_mib("VmRSS"), time.perf_counter()
    run(folder / name, folder / "output")
    result = time.perf_counter() - started, resident_mib("VmHWM") - before
    shutil.rmtree(folder / "output")
    os.sync()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gb", type=float, default=0.5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression that chooses cases")
    arguments = parser.parse_args()
    folder = arguments.folder / f"{arguments.gb}GB"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mpcore.interop", "torch.distributed.checkpoint.format_utils"])
    results = defaultdict(list)
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        if not folder.exists():
            pool.submit(make_sources, folder, arguments.gb).result()
        for case in [case for case in CASES if re.search(arguments.only, case)] * arguments.repeats:
            results[case].append(pool.submit(measure, folder, case).result())

    gb = sum(path.stat().st_size for path in (folder / "hf").iterdir()) / 1e9
    print(f"{gb:.2f} GB\n{'':24}{'best s':>8}{'worst s':>9}{'GB/s':>7}{'peak MiB':>10}")
    for case, runs in results.items():
        seconds, peaks = zip(*runs, strict=True)
        print(f"{case:24}{min(seconds):8.2f}{max(seconds):9.2f}{gb / min(seconds):7.2f}{max(peaks):10}")


if __name__ == "__main__":
    main()
