"""The arguments of the commands that take a config."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from mpcore.config import Config

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The run's YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides by dotted path, such as parallel.tp=2.")
]
Ranks = Annotated[
    int | None,
    typer.Option(min=1, help="Local ranks to start.", show_default="one for each GPU, or what the layout needs"),
]
TargetDevice = Annotated[
    str | None,
    typer.Option(help="The device that the job is meant for, such as h100: `parallel: auto` is planned for it."),
]


def load_run(config: Path, overrides: list[str] | None, nproc: int | None, device: str | None = None) -> "Config":
    """Call it before importing torch, so that a mistake is reported at once."""
    from mpcore.config.device import parse_device
    from mpcore.training.settings import load_config

    if device:
        parse_device(device)
    settings = load_config(config, overrides or ())
    if not {"RANK", "SLURM_STEP_NUM_TASKS"} & os.environ.keys():  # under a launcher, --nproc may be one host's ranks
        settings.parallel.check(settings.model, nproc)
    return settings
