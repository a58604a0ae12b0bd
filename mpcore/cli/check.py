import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks, TargetDevice, load_run


def check(config: ConfigFile, overrides: Overrides = None, nproc: Ranks = None, device: TargetDevice = None) -> None:
    """Compare this layout's loss and gradients with one process, on a scaled-down copy of a large model."""
    settings = load_run(config, overrides, nproc, device)

    from mpcore.diagnostics import check

    raise typer.Exit(check.check(settings, nproc, device))
