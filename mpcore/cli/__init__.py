"""The `mpcore` command. Each command imports what it needs when it runs, so `--help` does not wait for torch."""

import sys

import typer

from mpcore.cli.check import check
from mpcore.cli.convert import convert
from mpcore.cli.evaluate import evaluate
from mpcore.cli.generate import generate
from mpcore.cli.inspect import inspect
from mpcore.cli.plan import plan
from mpcore.cli.preprocess import preprocess
from mpcore.cli.quantize import quantize
from mpcore.cli.train import train
from mpcore.cli.verify import verify
from mpcore.errors import MpcoreError
from mpcore.terminal import inert


def main(arguments: list[str] | None = None) -> None:
    app = typer.Typer(
        help="Train language models in parallel, with checkpoints that load on any layout.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (train, plan, check, preprocess, evaluate, generate, convert, quantize, inspect, verify):
        app.command()(command)
    try:
        app(arguments)
    except MpcoreError as error:
        sys.exit(inert(f"Error: {error}"))
