"""Streams a model from any format into any other, in one process and in bounded memory."""

import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from mpcore.config import ModelConfig, ParallelConfig
from mpcore.dist_checkpointing import save
from mpcore.dist_checkpointing.boxes import Box, box_at, volume
from mpcore.dist_checkpointing.stores import LocalStore, open_store
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop.architecture import EMBEDDING, weight_shapes, weight_shards
from mpcore.interop.huggingface import export_huggingface
from mpcore.interop.megatron import export_megatron
from mpcore.interop.opening import open_model
from mpcore.interop.stored import StoredModel
from mpcore.interop.stream import Progress, Stream, lazy_shards
from mpcore.models import DTYPES
from mpcore.optimizer import MOMENTS, UPDATES

_STORAGES, _EXPORTS = ("zarr", "torch"), ("hf", "megatron")
_DTYPES = ("bf16", "fp32")


@contextmanager
def serial_operators() -> Iterator[None]:
    """Pieces are converted on several threads, each of which would otherwise start a whole team of torch's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@serial_operators()
def convert(
    source: str,
    destination: str,
    format: str | None = None,
    *,
    layout: Mapping[str, int] | None = None,
    dtype: str | None = None,
    weights_only: bool = False,
    model: ModelConfig | None = None,
    on_progress: Progress = lambda done, total: None,
) -> list[str]:
    """Writes `destination`, whole or not at all, and returns what the user should be told.

    `layout` has any of "tp", "pp", "ep" and "dp", and the rest are the least that fit. Without it, the source's stays.
    """
    destination = os.path.expanduser(destination)  # noqa: PTH111 (pathlib would change a URL)
    _check_request(destination, format, layout, dtype)
    stored = open_model(source, model)
    format = format or ("torch" if stored.format == "torch" else "zarr")
    sizes = _layout(stored, layout)
    notes = list(stored.notes)
    if model is not None and model.model_dump() != stored.config.model_dump():
        notes.append(f"The config's model is not used: {source} records its own architecture.")
    if not weights_only and (format in _EXPORTS or dtype == "bf16"):
        weights_only = True
        if stored.has_optimizer:
            cause = "An export holds" if format in _EXPORTS else "bf16 implies"
            notes.append(f"{cause} weights only: the optimizer's state stays behind.")
    if stored.format == "megatron" and not weights_only:
        notes.append(
            "Adam's state came, but not the data position: a resumed run reads its data from the start."
            if stored.has_optimizer
            else "Only the weights came: this checkpoint has no fp32 Adam state under the weights' names."
        )
    dtypes = _dtypes(stored, format, dtype, weights_only)
    stream = Stream(stored.weights_for(dtypes[EMBEDDING]) if weights_only else stored.source, dtypes, on_progress)

    if "://" in destination:  # in a bucket, the manifest alone makes a checkpoint appear
        _save(stored, stream, destination, format, sizes, dtype)
        return notes
    with staged_folder(destination, stored, stream.size) as folder:
        if format == "hf":
            notes += export_huggingface(stored, stream, folder)
        elif format == "megatron":
            export_megatron(stored, stream, folder, sizes)
        else:
            _save(stored, stream, str(folder), format, sizes, dtype)
    return notes


def _check_request(destination: str, format: str | None, layout: Mapping[str, int] | None, dtype: str | None) -> None:
    for option, value, choices in (("format", format, (*_STORAGES, *_EXPORTS)), ("dtype", dtype, _DTYPES)):
        if value is not None and value not in choices:
            raise ConfigError(f"{option} {value!r} is not one of {', '.join(choices)}")
    if layout and format == "hf":
        raise ConfigError("a Hugging Face model has no parallel layout; leave out --tp, --pp, --ep and --dp")
    check_destination(destination, export=format in _EXPORTS)


def check_destination(destination: str, export: bool) -> None:
    if not destination:
        raise ConfigError("the destination's name is empty")
    if "://" in destination and export:
        raise ConfigError(f"an export is written to a folder, not to {destination}")
    if open_store(destination).entries() if "://" in destination else os.path.lexists(destination.rstrip("/") or "/"):
        raise CheckpointError(f"{destination} already exists; give a new destination")
    if "://" not in destination:
        parent = next(folder for folder in Path(destination).absolute().parents if os.path.lexists(folder))
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise CheckpointError(f"cannot write {destination}: {parent} is not a folder that may be written to")


def _layout(stored: StoredModel, asked: Mapping[str, int] | None) -> dict[str, int]:
    given = asked or stored.source.values.get("layout") or {}
    sizes = {"tp": 1, "pp": 1, "dp": given.get("ep", 1), **given}
    parallel = ParallelConfig.parse({axis: size for axis, size in sizes.items() if axis != "dp"})
    parallel.check(stored.config)
    if sizes["dp"] < 1:
        raise ConfigError(f"dp must be at least 1, not {sizes['dp']}")
    if asked and sizes["dp"] * parallel.cp % parallel.ep:
        raise ConfigError(f"ep={parallel.ep} is taken out of the data-parallel ranks: it must divide dp={sizes['dp']}")
    if asked and sizes["pp"] > (most := stored.config.num_layers + 2):
        raise ConfigError(
            f"pp={sizes['pp']} would leave stages empty: {most - 2} layers, the embedding and the output layer "
            f"fill at most {most}"
        )
    return sizes


def _dtypes(stored: StoredModel, format: str, dtype: str | None, weights_only: bool) -> dict[str, torch.dtype]:
    """The tensors to write, with the dtype of each."""
    held = {key: info.dtype for key, info in stored.source.tensors.items()}
    weights = list(weight_shapes(stored.config))
    if dtype is None and format in _EXPORTS and stored.precision == "bf16":
        dtype = "bf16"
    if dtype:
        held |= dict.fromkeys(weights, DTYPES[dtype])
    elif format in _EXPORTS:
        held |= dict.fromkeys(weights, reduce(torch.promote_types, (held[key] for key in weights)))
    return {key: held[key] for key in (weights if weights_only else held)}


def _save(
    stored: StoredModel, stream: Stream, path: str, format: str, layout: dict[str, int], dtype: str | None
) -> None:
    values: dict[str, Any] = {**stored.source.values, "layout": layout}
    values["config"] = {"model": stored.config.model_dump(mode="json"), **values.get("config", {})}
    if dtype == "bf16":
        values["dtype"] = dtype
    if UPDATES not in stream.tensors:
        values.pop("data", None)
    shards = lazy_shards(stream, _shard_boxes(stored.config, layout["tp"]))
    save({**values, "shards": shards}, path, format, files=stored.files, alone=True)


def _shard_boxes(config: ModelConfig, tp: int) -> dict[str, set[Box]]:
    """Only TP cuts columns. PP and EP ranks take whole tensors and DP ranks runs of rows, which any chunk can give."""
    boxes: dict[str, set[Box]] = defaultdict(set)
    for rank in range(tp):
        for key, piece in weight_shards(config, tp, rank).items():
            if volume(box := box_at(piece.global_offset, piece.shape)):
                for prefix in ("", *MOMENTS):
                    boxes[prefix + key].add(box)
    return boxes


def outside_source(destination: str, stored: StoredModel) -> Path:
    target = Path(os.path.realpath(destination))
    if target.is_relative_to(Path(stored.path).resolve()):
        raise CheckpointError(f"{destination} is inside the source, {stored.path}, which is never changed")
    return target


@contextmanager
def staged_folder(destination: str, stored: StoredModel, size: int) -> Iterator[Path]:
    """A folder beside the destination, which takes its name once it is complete and durable."""
    target = outside_source(destination, stored)
    staged = target.with_name(f"{target.name}.partial-{uuid.uuid4().hex[:8]}")
    store = LocalStore(str(staged))
    try:
        if (free := store.free_bytes()) < size:
            raise CheckpointError(f"{destination} needs {size / 2**30:.2f} GiB, and {free / 2**30:.2f} are free")
        staged.mkdir(parents=True)
        yield staged
        store.sync("")
        staged.rename(target)
        LocalStore(str(target.parent)).sync("")
    except OSError as error:
        raise CheckpointError(f"cannot write {destination}: {error.strerror}") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
