import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks


def evaluate(config: ConfigFile, overrides: Overrides = None, nproc: Ranks = None) -> None:
    """Report the validation loss and perplexity of the run's newest checkpoint, or else of train.init_from."""
    from mpcore.training.settings import load_config

    settings = load_config(config, overrides or ())

    from mpcore.training import commands  # only now, so that a mistake in the config is reported at once

    raise typer.Exit(commands.evaluate(settings, nproc))
