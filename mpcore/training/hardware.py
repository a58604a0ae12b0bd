"""What the device can do, and what this process has used of it."""

import resource
import sys
import time
from typing import NamedTuple

import torch

# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
_BF16_PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12, "H200": 989e12}
_BF16_PEAKS |= {"A100": 312e12, "GB200": 2500e12, "B200": 2250e12}


class Peak(NamedTuple):
    flops: float
    basis: str


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"


def peak_flops(device: torch.device, dtype: torch.dtype) -> Peak:
    """One rank's ceiling, for MFU."""
    known = [flops for name, flops in _BF16_PEAKS.items() if name in device_name(device)]
    if known and dtype == torch.bfloat16:
        return Peak(known[0], "data sheet")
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
