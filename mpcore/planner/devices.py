"""The device that a plan is for, which may be that of the machine that this runs on."""

import os

import torch

from mpcore.config.device import CPU, OTHER_GPU, Device, data_sheet, parse_device
from mpcore.dist_checkpointing.host import total_memory

GIB = 2**30

DeviceLike = Device | torch.device | str


def describe(device: DeviceLike, world_size: int) -> Device:
    """A torch.device or `cpu` is this machine's. Other text is like `a100,memory=39` or `memory=45,tflops=362`."""
    if isinstance(device, str):
        return parse_device(device, cpu=detect(torch.device("cpu"), world_size))
    return device if isinstance(device, Device) else detect(device, world_size)


def detect(device: torch.device, world_size: int) -> Device:
    """It reads total memory, not free memory, so that a restart on the same machine gets the same layout."""
    most_here = torch.cuda.device_count() if device.type == "cuda" else world_size
    local_ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", most_here)), world_size)
    host = {"per_host": local_ranks, "host_memory": total_memory() / local_ranks / GIB}
    if device.type != "cuda":
        return CPU.model_copy(update=host | {"memory": host["host_memory"]})
    gpu = torch.cuda.get_device_properties(device)
    sheet = data_sheet(gpu.name) or OTHER_GPU
    return sheet.model_copy(update=host | {"name": gpu.name, "memory": gpu.total_memory / GIB})


def gibibytes(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"
