import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks, TargetDevice


def check(config: ConfigFile, overrides: Overrides = None, nproc: Ranks = None, device: TargetDevice = None) -> None:
    """Compare this layout's loss and gradients with one process, on a scaled-down copy of a large model."""
    from mpcore.training.settings import load_config

    settings = load_config(config, overrides or ())

    from mpcore.diagnostics import check  # only now, so that a mistake in the config is reported at once

    raise typer.Exit(check.check(settings, nproc, device))
