"""The hardware that a job is meant for, which need not be this machine's."""

import torch

from mpcore.config import Config
from mpcore.planner import Device, describe
from mpcore.planner.advice import words
from mpcore.planner.layout import Candidate, Layout
from mpcore.planner.report import in_brief

USUAL_DEVICE = "h100"


def target_device(name: str | None, world_size: int) -> Device:
    return describe(name or (torch.device("cuda", 0) if torch.cuda.device_count() else USUAL_DEVICE), world_size)


def layout_in_words(config: Config, world_size: int, device: Device, planned: bool) -> str:
    run = Candidate.of(config, world_size, device)
    defaults = Layout().overrides
    unusual = {key: value for key, value in run.layout.overrides.items() if value != defaults[key]}
    settings = f" ({words(unusual)})" if unusual else ""
    return f"{world_size:,} rank(s){f', planned for {device.name}' * planned}: {in_brief(run)}{settings}"
