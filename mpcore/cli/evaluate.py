import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks, load_run


def evaluate(config: ConfigFile, overrides: Overrides = None, nproc: Ranks = None) -> None:
    """Report the validation loss and perplexity of the run's newest checkpoint, or else of train.init_from."""
    settings = load_run(config, overrides, nproc)

    from mpcore.training import commands

    raise typer.Exit(commands.evaluate(settings, nproc))
