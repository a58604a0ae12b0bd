import os

import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks, TargetDevice


def check(config: ConfigFile, overrides: Overrides = None, nproc: Ranks = None, device: TargetDevice = None) -> None:
    """Compare this layout's loss and gradients with one process, on a scaled-down copy of a large model."""
    from mpcore.config.device import parse_device
    from mpcore.training.settings import load_config

    if device:
        parse_device(device)
    settings = load_config(config, overrides or ())
    if not os.environ.keys() & {"RANK", "SLURM_PROCID"}:  # under a launcher, --nproc may count one host's ranks
        settings.parallel.check(settings.model, nproc)

    from mpcore.diagnostics import check  # only now, so that a mistake is reported before torch is imported

    raise typer.Exit(check.check(settings, nproc, device))
