"""Taking a nested state apart into shards and JSON values, and putting it together again."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from math import prod
from typing import Any

import torch
from torch import Tensor

from mpcore.dist_checkpointing.tensors import ShardedTensor
from mpcore.errors import CheckpointError

Globs = str | Sequence[str]
_ABSENT = object()


def matches(key: str, globs: Globs) -> bool:
    return any(fnmatchcase(key, glob) for glob in ([globs] if isinstance(globs, str) else globs))


def shards_of(state: Any, rank: int, ignore: Globs = ()) -> list[ShardedTensor]:
    """Every tensor as a shard. One that is not a `ShardedTensor` is named by its dotted path."""
    if not isinstance(state, Mapping | list | tuple):
        raise CheckpointError(f"a state is a dict or a list, not a {type(state).__name__}")
    shards: dict[int, ShardedTensor] = {}  # by identity, as a tree may hold one shard twice
    offsets: dict[Any, tuple[int, ...]] = {}
    for path, leaf in _tensors(state, ""):
        if ignore and matches(leaf.key if isinstance(leaf, ShardedTensor) else path, ignore):
            continue
        if isinstance(leaf, ShardedTensor):
            shard = leaf
        elif not hasattr(leaf, "device_mesh"):
            shard = ShardedTensor(path, leaf, leaf.shape, (0,) * leaf.ndim, rank)
        elif leaf.device_mesh.get_coordinate() is None:
            continue
        else:
            layout = (leaf.shape, leaf.placements, leaf.device_mesh)
            if layout not in offsets:
                offsets[layout] = _dtensor_offset(path, leaf)
            with torch.no_grad():
                shard = ShardedTensor(path, leaf.to_local(), leaf.shape, offsets[layout], rank)
        data = shard.data
        if isinstance(data, Tensor) and (data.is_meta or data.layout != torch.strided or hasattr(data, "device_mesh")):
            raise CheckpointError(f"{shard.key}: a shard's data cannot be a meta tensor, a sparse tensor or a DTensor")
        if isinstance(data, Tensor) and data.numel() and not data.untyped_storage().nbytes():
            raise CheckpointError(f"{shard.key}: its memory has been freed, as FSDP does with gathered weights")
        shards[id(shard)] = shard
    return list(shards.values())


def values_of(state: Any, ignore: Globs = (), prefix: str = "") -> dict[str, Any]:
    """A copy of the tree without its tensors. A list that holds tensors becomes a dict of its other items."""
    values = {}
    for name, child in _children(state):
        path = f"{prefix}{name}"
        if isinstance(child, Tensor | ShardedTensor) or matches(path, ignore):
            continue
        if not _holds_tensors(child):
            try:
                values[str(name)] = json.loads(json.dumps(child))
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"{path} is neither a tensor nor a JSON value: {error}") from None
        elif nested := values_of(child, ignore, f"{path}."):
            values[str(name)] = nested
    return values


def empty_dicts(state: Any, prefix: str = "") -> Iterator[str]:
    for name, child in _children(state):
        if isinstance(child, Mapping) and not child:
            yield f"{prefix}{name}"
        yield from empty_dicts(child, f"{prefix}{name}.")


def merge_values(into: dict[str, Any], other: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Add another rank's values, and yield the paths at which they differ."""
    for name, value in other.items():
        ours = into.setdefault(name, value)
        if isinstance(ours, dict) and isinstance(value, dict):
            yield from merge_values(ours, value, f"{prefix}{name}.")
        elif repr(ours) != repr(value):
            yield f"{prefix}{name}"


def with_values(state: Any, saved: Any, missing: list[str], ignore: Globs = (), prefix: str = "") -> Any:
    """The tree with each shard's data and the saved values. Paths that have no saved value are added to `missing`."""
    unused = {str(name): child for name, child in _children(saved)}
    tree = {}
    for name, child in _children(state):
        path, value = f"{prefix}{name}", unused.pop(str(name), _ABSENT)
        if isinstance(child, Tensor | ShardedTensor):
            tree[name] = child.data if isinstance(child, ShardedTensor) else child
        elif _holds_tensors(child):
            tree[name] = with_values(child, value, missing, ignore, f"{path}.")
        elif matches(path, ignore):
            tree[name] = child
        elif value is _ABSENT:
            tree[name] = child
            if not (isinstance(child, Mapping | list | tuple) and not child):  # a rank may have no shards to list
                missing.append(path)
        else:
            tree[name] = _like(child, value)
    if isinstance(state, Mapping):
        return tree | {name: _like(None, value) for name, value in unused.items() if not matches(prefix + name, ignore)}
    return tuple(tree.values()) if isinstance(state, tuple) else list(tree.values())


def _like(template: Any, value: Any) -> Any:
    """A copy of a saved value, with the template's tuples and integer keys, which JSON has lost."""
    known = {str(name): (name, child) for name, child in _children(template)}
    copy = {}
    for name, child in _children(value):
        original, inner = known.get(str(name), (name, None))
        copy[original if isinstance(template, Mapping) and isinstance(value, Mapping) else name] = _like(inner, child)
    if isinstance(value, list | tuple):
        return tuple(copy.values()) if isinstance(template, tuple) else list(copy.values())
    return copy if isinstance(value, Mapping) else value


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def _tensors(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in _children(node):
        if isinstance(child, Tensor | ShardedTensor):
            yield f"{prefix}{name}", child
        else:
            yield from _tensors(child, f"{prefix}{name}.")


def _holds_tensors(node: Any) -> bool:
    return next(_tensors(node, ""), None) is not None


def _dtensor_offset(path: str, tensor: Any) -> tuple[int, ...]:
    for index, placement in enumerate(tensor.placements):
        # A strided shard is one box only where later mesh axes undo the stride, as with FSDP2 over tensor parallelism.
        factor = getattr(placement, "split_factor", 1)
        later = zip(tensor.placements[index + 1 :], tensor.device_mesh.shape[index + 1 :], strict=True)
        if placement.is_partial() or (
            factor > 1 and factor != prod(size for other, size in later if getattr(other, "dim", None) == placement.dim)
        ):
            raise CheckpointError(f"{path}: redistribute this DTensor first; {placement!r} is not a box of the tensor")
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets) if 0 not in chunk.sizes else (0,) * tensor.ndim
