"""The `mpcore` command. Each command imports what it needs when it runs, so `--help` does not wait for torch."""

import sys

import typer

from mpcore.cli.convert import convert
from mpcore.cli.evaluate import evaluate
from mpcore.cli.generate import generate
from mpcore.cli.inspect import inspect
from mpcore.cli.preprocess import preprocess
from mpcore.cli.train import train
from mpcore.cli.verify import verify
from mpcore.errors import MpcoreError


def main(arguments: list[str] | None = None) -> None:
    app = typer.Typer(
        help="Train language models in parallel, with checkpoints that load on any layout.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (train, preprocess, evaluate, generate, convert, inspect, verify):
        app.command()(command)
    try:
        app(arguments)
    except MpcoreError as error:
        sys.exit(f"Error: {error}")
