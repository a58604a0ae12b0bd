"""The hardware that a job is meant for, which need not be this machine's."""

import torch

from mpcore.config import Config
from mpcore.planner import Device, describe
from mpcore.planner.layout import Candidate
from mpcore.planner.report import in_brief, overrides

USUAL_DEVICE = "h100"


def target_device(name: str | None, world_size: int) -> Device:
    return describe(name or (torch.device("cuda", 0) if torch.cuda.device_count() else USUAL_DEVICE), world_size)


def layout_in_words(config: Config, world_size: int, device: Device, planned: bool) -> str:
    run = Candidate.of(config, world_size, device)
    settings = f" ({text})" if (text := overrides(run)) else ""
    return f"{world_size:,} rank(s){f', planned for {device.name}' * planned}: {in_brief(run)}{settings}"
