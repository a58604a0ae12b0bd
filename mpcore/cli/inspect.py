from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpcore.terminal import inert

if TYPE_CHECKING:
    from mpcore.dist_checkpointing import Source

Checkpoint = Annotated[
    str, typer.Argument(metavar="CKPT", help="A checkpoint, a run's folder, or a model in another format.")
]


def inspect(
    checkpoint: Checkpoint, json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show a checkpoint's model, step, layout, tensors and sizes."""
    from json import dumps
    from math import prod

    from mpcore.dist_checkpointing.storage import dtype_name

    path, format, source = open_any(checkpoint)
    values = dict(source.values)
    config = values.get("config")
    sizes = {key: prod(shape) * dtype.itemsize for key, (shape, dtype) in source.tensors.items()}
    facts = {
        "path": path,
        "format": format,
        **{name: values.get(name) for name in ("step", "dtype", "layout")},
        "model": config.get("model") if isinstance(config, dict) else None,
        "data": values.get("data"),
        "files": sorted(source.files),
        "bytes": sum(sizes.values()),
    }
    tensors = {
        key: {"shape": list(shape), "dtype": dtype_name(dtype), "bytes": sizes[key]}
        for key, (shape, dtype) in source.tensors.items()
    }
    if json:
        print(dumps(facts | {"tensors": tensors, "values": values}, indent=2, default=repr))
        return
    for name, value in (facts | {"bytes": f"{facts['bytes']:,} in {len(tensors):,} tensors"}).items():
        if isinstance(value, dict):
            value = list(_dotted(value))
        if value not in (None, []):
            print(inert(f"{name:8}{' '.join(map(str, value)) if isinstance(value, list) else value}"))
    print()
    rows = dict(_with_experts_folded(tensors))
    width = max(map(len, rows), default=0)
    for key, row in sorted(rows.items(), key=lambda item: _in_counting_order(item[0])):
        print(inert(f"{key:{width}}  {row['dtype']:9}{row['shape']!s:>18}{row['bytes']:>17,}"))


def open_any(name: str) -> tuple[str, str, "Source"]:
    """The path, the format and the contents. A checkpoint need not hold a model."""
    from mpcore import dist_checkpointing as dc
    from mpcore import interop

    source = dc.open_checkpoint(path) if (path := dc.find_latest(name)) else None
    # Megatron's torch_dist is DCP too, with a metadata.json.
    if source is None or source.format == "dcp" or Path(source.path, "metadata.json").is_file():
        try:
            model = interop.open_model(name)
            return model.path, model.format, model.source
        except interop.ArchitectureUnknown:
            if source is None:
                raise
    return source.path, source.format, source


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}={value}"


def _with_experts_folded(tensors: dict[str, dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """One row for a layer's experts, where they are alike and none is missing."""
    from mpcore.interop.architecture import split_expert

    groups = defaultdict(list)
    for key in tensors:
        groups[split_expert(key)[0]].append(key)
    for pattern, keys in groups.items():
        first, numbered = tensors[keys[0]], (pattern.replace("{}", str(n)) for n in range(len(keys)))
        if keys[1:] and all(tensors.get(key) == first for key in numbered):
            yield pattern.replace("{}", f"{{0..{len(keys) - 1}}}"), first | {"bytes": first["bytes"] * len(keys)}
        else:
            yield from ((key, tensors[key]) for key in keys)


def _in_counting_order(key: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in key.split(".")]
