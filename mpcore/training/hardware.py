"""What the device can do, and what this process has used of it."""

import resource
import sys
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from mpcore.planner.devices import Device, data_sheet, detect


class Peak(NamedTuple):
    flops: float
    basis: str


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"


def weakest_device(device: torch.device) -> Device:
    """The least of each number over the job's ranks, under the first one's name. Every rank must call it."""
    if not dist.is_initialized():
        return detect(device, 1)
    numbers = detect(device, dist.get_world_size()).model_dump()
    name = [numbers.pop("name")]
    least = torch.tensor(list(numbers.values()), dtype=torch.float64, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    dist.broadcast_object_list(name, device=device)
    return Device(name=name[0], **dict(zip(numbers, least.tolist(), strict=True)))


def peak_flops(device: torch.device, dtype: torch.dtype) -> Peak:
    """One rank's ceiling, for MFU."""
    if (sheet := data_sheet(device_name(device))) and dtype == torch.bfloat16:
        return Peak(sheet.tflops * 1e12, "data sheet")
    size = 4096 if device.type == "cuda" else 512
    x = torch.ones(size, size, dtype=dtype, device=device)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < 0.2):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return Peak(2 * size**3 / min(times), "timed matrix product")


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
