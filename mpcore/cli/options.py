"""The arguments of the commands that take a config."""

from pathlib import Path
from typing import Annotated

import typer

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
