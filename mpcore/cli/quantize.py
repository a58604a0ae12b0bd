from typing import Annotated, Literal

import typer

from mpcore.cli.options import ConfigFile, Overrides, Ranks, load_run


def quantize(
    config: ConfigFile,
    output: Annotated[str, typer.Option(metavar="DIR", help="A folder that does not exist yet.")],
    overrides: Overrides = None,
    weights: Annotated[Literal["channel", "tensor"], typer.Option(help="What has a scale of its own.")] = "channel",
    inputs: Annotated[
        Literal["dynamic", "static"], typer.Option(help="A scale for each token, or a calibrated one for each layer.")
    ] = "dynamic",
    samples: Annotated[int, typer.Option(min=1, help="Samples of data.train to calibrate on.")] = 128,
    nproc: Ranks = None,
) -> None:
    """Calibrate the run's newest checkpoint, or else train.init_from, and export it in FP8 for Hugging Face."""
    settings = load_run(config, overrides, nproc)

    from mpcore.quantization import Scheme, command

    raise typer.Exit(command.start(settings, output, Scheme(weights=weights, inputs=inputs), samples, nproc))
