"""Megatron's three storages, each as a source of whole tensors under the names that torch_dist uses."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

from mpcore.dist_checkpointing import Source, TensorInfo, open_checkpoint
from mpcore.dist_checkpointing.boxes import Shape, corner, cut, extent, whole
from mpcore.dist_checkpointing.storage import DTYPES
from mpcore.errors import CheckpointError
from mpcore.interop.files import RawFiles, blaming, read_json, read_side_file
from mpcore.interop.links import Link, Linked, Region
from mpcore.interop.torch_file import TorchFile

TRACKER, METADATA, COMMON = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
_RANK_FILE = "model_optim_rng.pt"
_ZARR_DTYPES = {"<f4": "float32", "<f2": "float16", "bfloat16": "bfloat16"}
_LOCAL_NORMS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
}
_SPLIT_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
_SPLIT_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight$")


def find_megatron(path: Path) -> Path | None:
    """The folder of one iteration, given that or a run's folder."""
    if (path / TRACKER).is_file():
        latest = read_side_file(path / TRACKER).decode(errors="replace").strip()
        if not re.fullmatch(r"release|[0-9]{1,18}", latest):
            raise CheckpointError(f"{path / TRACKER} holds {latest[:40]!r}, not an iteration or 'release'")
        folder = path / (latest if latest == "release" else f"iter_{int(latest):07d}")
        if not _is_iteration(folder):
            raise CheckpointError(f"{path / TRACKER} names {folder.name}, which is missing or incomplete")
        return folder
    return path if _is_iteration(path) else None


def _is_iteration(folder: Path) -> bool:
    marker = folder / METADATA
    return (marker.is_file() and b"sharded_backend" in read_side_file(marker)) or any(folder.glob("mp_rank_*"))


class MegatronFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stages: list[list[TorchFile]] = []
        if not (folder / METADATA).is_file():
            self._stages = _rank_files(folder)
            common = self._stages[0][0].content
        else:
            self._source = self._open_sharded()
            common = TorchFile(folder / COMMON).content if (folder / COMMON).exists() else self._common_object()
        with blaming(folder):
            self.common: dict[str, Any] = dict(common)
            self.args: dict[str, Any] = dict(getattr(self.common.get("args"), "state", None) or {})

    def source(self, gated: bool) -> Source:
        return _join_ranks(self._stages, gated) if self._stages else self._source

    def _open_sharded(self) -> Source:
        metadata = read_json(self.folder / METADATA)
        backend = metadata.get("sharded_backend"), metadata.get("sharded_backend_version")
        if backend == ("torch_dist", 1):
            return open_checkpoint(self.folder)
        if backend == ("zarr", 1):
            return _open_zarr(self.folder)
        raise CheckpointError(f"{self.folder} has Megatron's format {backend}; mpcore reads torch_dist 1 and zarr 1")

    def _common_object(self) -> Any:
        with blaming(self.folder):
            return self._source.values.get("common_state/shard_0_1", [{}])[0]


def _open_zarr(folder: Path) -> Source:
    """The zarr package refuses Megatron's bf16, and would read a missing chunk as zeros."""
    files, links = RawFiles(), []
    for path in sorted(folder.glob("*/.zarray")):
        key, array = path.parent.name, read_json(path)
        if key.startswith("optimizer.") and array.get("dtype") != "<f4":
            continue
        with blaming(path):
            if array["compressor"] or array["filters"] or array["order"] != "C" or array["dtype"] not in _ZARR_DTYPES:
                raise CheckpointError(f"{path} is not an uncompressed fp32, bf16 or fp16 array")
            chunk = TensorInfo(tuple(array["chunks"]), DTYPES[_ZARR_DTYPES[array["dtype"]]])
            count = prod(-(-size // step) for size, step in zip(array["shape"], chunk.shape, strict=True))
            if not 0 < count < sum(1 for _ in path.parent.iterdir()):
                raise CheckpointError(f"{path.parent} lacks some of its {count} chunks")
            for position, box in cut(whole(array["shape"]), chunk.shape):
                name = f"{key}/{'.'.join(map(str, position)) or 0}"
                if (folder / name).stat().st_size != prod(chunk.shape) * chunk.dtype.itemsize:
                    raise CheckpointError(f"{folder / name} does not have the size of a chunk")
                files.add(name, chunk, folder / name, 0)
                links.append(Link(Region(key, corner(box), extent(box)), Region.whole(name, extent(box))))
    return Linked(files, links)


def _rank_files(folder: Path) -> list[list[TorchFile]]:
    """By pipeline stage, then by tensor-parallel rank."""
    found = {}
    for path in folder.glob("mp_rank_*"):
        if re.fullmatch(r"mp_rank_\d\d_\d{3}_\d{3}", path.name):
            raise _legacy_experts(path)
        if not (match := re.fullmatch(r"mp_rank_(\d\d)(?:_(\d{3}))?", path.name)):
            raise CheckpointError(f"{path} is not the folder of a tensor- and pipeline-parallel rank")
        found[int(match[2] or 0), int(match[1])] = path / _RANK_FILE
    pp, tp = (max(ranks) + 1 for ranks in zip(*found, strict=True))
    if len(found) != pp * tp:
        raise CheckpointError(f"{folder} has {len(found)} of the {pp * tp} mp_rank folders of TP {tp} x PP {pp}")
    return [[TorchFile(found[stage, rank]) for rank in range(tp)] for stage in range(pp)]


def _legacy_experts(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} holds experts in Megatron's legacy format; mpcore reads them from torch_dist")


def _join_ranks(stages: Sequence[Sequence[TorchFile]], gated: bool) -> Source:
    files = RawFiles()
    shards = defaultdict(list)
    for key, file, name, tensor in _named_tensors(stages):
        file.add_tensor(files, name, tensor)
        shards[key].append(name)
    links: list[Link] = []
    for key, names in shards.items():
        shape = files.tensors[names[0]].shape
        if len(names) != len(stages[0]) or any(files.tensors[name].shape != shape for name in names):
            raise CheckpointError(f"{stages[0][0].path.parents[1]}: the ranks do not hold equal shards of {key}")
        links += _shard_links(key, names, shape, gated)
    return Linked(files, links)


def _named_tensors(stages: Sequence[Sequence[TorchFile]]) -> Iterator[tuple[str, TorchFile, str, Any]]:
    """Each record with its global key and a name of its own. Layers count from 0 in each chunk of each stage."""
    chunks = [name for name in stages[0][0].content if re.fullmatch(r"model\d*", str(name))]
    layers = 0
    for chunk in sorted(chunks, key=lambda name: int(name.removeprefix("model") or 0)):
        for stage in stages:
            first = layers
            for file in stage:
                with blaming(file.path):
                    if "language_model" in file.content[chunk]:
                        raise CheckpointError(f"{file.path} holds a model from before Megatron-Core, which is not read")
                    for local, tensor in file.content[chunk].items():
                        if ".experts." in local:
                            raise _legacy_experts(file.path)
                        key = local
                        if match := re.fullmatch(r"decoder\.layers\.(\d+)(\..+)", local):
                            layers = max(layers, first + int(match[1]) + 1)
                            key = f"decoder.layers.{first + int(match[1])}{match[2]}"
                        for norm, fused in _LOCAL_NORMS.items():
                            key = key.replace(norm, fused)
                        if tensor is not None and not key.endswith("_extra_state"):
                            yield key, file, f"{file.path.parent.name}/{chunk}/{local}", tensor


def _shard_links(key: str, names: Sequence[str], shape: Shape, gated: bool) -> Iterator[Link]:
    axis = 0 if _SPLIT_ROWS.search(key) else 1 if _SPLIT_COLUMNS.search(key) else len(shape)
    if axis >= len(shape):
        yield Link(Region.whole(key, shape), Region.whole(names[0], shape))
        return
    halves = 2 if gated and ".linear_fc1." in key else 1  # each rank holds its gate, then its up
    size = shape[axis] // halves
    for rank, name in enumerate(names):
        for half in range(halves):
            target = Region.whole(key, shape).narrow(axis, (half * len(names) + rank) * size, size)
            yield Link(target, Region.whole(name, shape).narrow(axis, half * size, size))
