import signal
from pathlib import Path
from typing import Annotated

import typer

from mpcore.errors import ConfigError
from mpcore.terminal import inert


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SRC", help="A checkpoint, a run's folder, a Hugging Face folder or id, or a Megatron folder."
        ),
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="A folder that does not exist yet.")],
    format: Annotated[
        str | None, typer.Option(metavar="zarr|torch|hf|megatron", show_default="torch from torch, else zarr")
    ] = None,
    tp: Annotated[int | None, typer.Option(min=1, help="Tensor-parallel size.")] = None,
    pp: Annotated[int | None, typer.Option(min=1, help="Pipeline-parallel size.")] = None,
    ep: Annotated[int | None, typer.Option(min=1, help="Expert-parallel size.")] = None,
    dp: Annotated[int | None, typer.Option(min=1, help="Data-parallel size.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="bf16|fp32", help="bf16 implies --weights-only.")] = None,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave the optimizer's state behind.")] = False,
    config: Annotated[
        Path | None, typer.Option(help="A config with the `model` of a source that records no architecture.")
    ] = None,
) -> None:
    """Rewrite a checkpoint for another parallel layout, or in another format."""
    from rich import progress
    from rich.console import Console

    from mpcore.config import ModelConfig, read_settings

    if config and not (settings := read_settings(config).get("model")):
        raise ConfigError(f"{config} has no `model` section")
    model = ModelConfig.parse(settings) if config else None

    from mpcore import interop  # only now, so that a mistake in the config is reported at once

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    layout = {axis: size for axis, size in {"tp": tp, "pp": pp, "ep": ep, "dp": dp}.items() if size}
    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        notes = interop.convert(
            source,
            destination,
            format,
            layout=layout,
            dtype=dtype,
            weights_only=weights_only,
            model=model,
            on_progress=lambda done, total: bar.update(task, advance=done, total=total),
        )
    print(inert("\n".join([*notes, f"Wrote {destination}"])))
