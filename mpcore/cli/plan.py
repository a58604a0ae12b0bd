import gc
from typing import Annotated

import typer

from mpcore.cli.options import ConfigFile, Overrides, load_run

_DEVICES = "a100, h100, h200, b200 or cpu; with changes, as a100,memory=39; or numbers alone, as memory=45,tflops=362."


def plan(
    config: ConfigFile,
    gpus: Annotated[int, typer.Option(min=1, max=1 << 20, help="The job's ranks.")],
    overrides: Overrides = None,
    device: Annotated[str, typer.Option(help=_DEVICES)] = "h100",
    json: Annotated[bool, typer.Option("--json", help="Print one JSON list, best first.")] = False,
) -> None:
    """Rank the layouts that fit. Keys that the config or an override sets are kept."""
    from json import dumps

    settings = load_run(config, overrides, gpus, device)

    gc.disable()  # importing torch and searching make many objects and few cycles; this saves a quarter of the time
    try:
        from mpcore import planner
        from mpcore.planner.report import as_json, as_text

        plans = planner.plan(settings, gpus, device)
    finally:
        gc.freeze()
        gc.enable()
    print(dumps([as_json(each) for each in plans], indent=2) if json else as_text(plans))
