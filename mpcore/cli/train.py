import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks


def train(config: ConfigFile, overrides: Overrides = None, nproc: Ranks = None) -> None:
    """Train, or resume if the run has a checkpoint."""
    from mpcore.training.settings import load_config

    settings = load_config(config, overrides or ())

    from mpcore.training import commands  # only now, so that a mistake in the config is reported at once

    raise typer.Exit(commands.train(settings, nproc))
