import os
from typing import Annotated

import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks, TargetDevice, load_run
from mpcore.errors import ConfigError

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Report a step's memory and collectives at any --nproc, on fake tensors.")
]


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: Ranks = None,
    dry_run: DryRun = False,
    device: TargetDevice = None,
) -> None:
    """Train, or resume if the run has a checkpoint."""
    if device and not dry_run:
        raise ConfigError("--device is for --dry-run; a real run uses the GPUs that it can see")
    settings = load_run(config, overrides, nproc, device)
    if not dry_run:
        from mpcore.training import commands

        raise typer.Exit(commands.train(settings, nproc))
    if os.environ.get("RANK", "0") == "0":  # under torchrun, one process traces the whole job
        from mpcore.diagnostics.dry_run import dry_run as trace_job

        trace_job(settings, nproc or int(os.environ.get("WORLD_SIZE", 0)), device)
