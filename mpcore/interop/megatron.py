"""Megatron's checkpoints: its names and its interleaving, read from any of its storages and written as torch_dist."""

import argparse
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpcore.config import ModelConfig
from mpcore.data.tokenizer import MAIN_FILE
from mpcore.dist_checkpointing import Source, TensorInfo, save
from mpcore.dist_checkpointing.boxes import Shape
from mpcore.dist_checkpointing.stores import LocalStore
from mpcore.errors import ConfigError
from mpcore.interop.architecture import (
    EMBEDDING,
    dropout_notes,
    given_architecture,
    split_expert,
    split_key,
    weight_shapes,
)
from mpcore.interop.links import Link, Linked, Region, check_links
from mpcore.interop.megatron_args import read_args, write_args
from mpcore.interop.megatron_files import COMMON, METADATA, TRACKER, MegatronFiles
from mpcore.interop.stored import TOKENIZER_FILES, StoredModel
from mpcore.interop.stream import Stream, lazy_shards
from mpcore.optimizer import MOMENTS, UPDATES

# Each is followed by "weight" or "bias".
_NAMES = {
    "embedding": "embedding.word_embeddings.",
    "positions": "embedding.position_embeddings.",
    "attention_norm": "self_attention.linear_qkv.layer_norm_",
    "attention.q": "self_attention.linear_qkv.",
    "attention.k": "self_attention.linear_qkv.",
    "attention.v": "self_attention.linear_qkv.",
    "attention.q_norm": "self_attention.q_layernorm.",
    "attention.k_norm": "self_attention.k_layernorm.",
    "attention.out": "self_attention.linear_proj.",
    "mlp_norm": "mlp.linear_fc1.layer_norm_",
    "mlp.gate": "mlp.linear_fc1.",
    "mlp.up": "mlp.linear_fc1.",
    "mlp.down": "mlp.linear_fc2.",
    "mlp.router": "mlp.router.",
    "mlp.experts.{}.gate": "mlp.experts.experts.linear_fc1.",
    "mlp.experts.{}.up": "mlp.experts.experts.linear_fc1.",
    "mlp.experts.{}.down": "mlp.experts.experts.linear_fc2.",
    "final_norm": "decoder.final_layernorm.",
    "output": "output_layer.",
}
_LAYERS = "decoder.layers."
_TABLE, _HEAD = _VOCABULARY = (_NAMES["embedding"] + "weight", _NAMES["output"] + "weight")
_NORM_BEFORE_EXPERTS = "pre_mlp_layernorm."  # with Transformer Engine; without it, the name is the dense one
_TRAINING_STATE = ("optimizer.", "chained_", "rng_state", "rerun_state_machine")
_MAIN = ("optimizer.state.param.", "optimizer.state.fp32_param.")
_MOMENTS = ("optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
_SIZES = {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "dp": "data_parallel_size"}
_EXPERT_SIZE = "expert_model_parallel_size"


def _links(config: ModelConfig, stacked: bool, own_norm: bool) -> Iterator[Link]:
    """From their tensors to ours. `stacked` tensors hold all layers along a first axis; experts go along the next."""
    names = _NAMES | ({"mlp_norm": _NORM_BEFORE_EXPERTS} if own_norm else {})
    for key, shape in weight_shapes(config).items():
        layer, module, kind = split_key(key)
        module, expert = split_expert(module)
        name = ("" if not layer else _LAYERS if stacked else f"{_LAYERS}{layer}.") + names[module] + kind
        place = [index for index in (int(layer) if layer and stacked else None, expert) if index is not None]
        for ours, theirs, rows in _row_runs(config, module, shape[0]):
            origin = Region.whole(name, shape).narrow(0, theirs, rows)
            origin = Region(name, (*place, *origin.offset), (1,) * len(place) + origin.shape)
            yield Link(Region.whole(key, shape).narrow(0, ours, rows), origin)


def _row_runs(config: ModelConfig, module: str, rows: int) -> list[tuple[int, int, int]]:
    """Our first row, their first row and the count. QKV goes group by group: the query heads, then K, then V."""
    groups, head = config.num_query_groups, config.head_size
    queries = config.num_attention_heads // groups * head
    start = {"attention.q": 0, "attention.k": queries, "attention.v": queries + head}.get(module)
    if start is not None:
        return [(g * rows // groups, g * (queries + 2 * head) + start, rows // groups) for g in range(groups)]
    return [(0, rows if module.endswith(".up") and config.activation == "swiglu" else 0, rows)]


class _WithUpdates(Linked):
    def __init__(self, origin: Source, links: Sequence[Link], updates: int) -> None:
        super().__init__(origin, links)
        self.tensors = {**self.tensors, UPDATES: TensorInfo((), torch.int64)}
        self._updates = updates

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        if key == UPDATES:
            out.fill_(self._updates)
        else:
            super().read(key, offset, out)


def open_megatron(folder: Path, name: str, model: ModelConfig | None) -> StoredModel:
    files = MegatronFiles(folder)
    try:
        recorded = read_args(files.args) if files.args else None
    except ConfigError as error:
        raise ConfigError(f"the args of {name}: {error}") from None
    config = recorded or given_architecture(name, model)
    origin = files.source(gated=config.activation == "swiglu")
    weights = {
        key: info
        for key, info in origin.tensors.items()
        if not key.startswith(_TRAINING_STATE) and "._extra_state" not in key
    }
    stacked = not any(key.startswith(f"{_LAYERS}0.") for key in weights)
    links = list(_links(config, stacked, own_norm=any(_NORM_BEFORE_EXPERTS in key for key in weights)))
    copies = []
    if config.tie_embeddings and _HEAD in weights:  # a last pipeline stage's own copy
        copies.append(Link(links[0].target, links[0].origin._replace(key=_HEAD)))
    rows = max([config.vocab_size, *(weights[_TABLE].shape[:1] if _TABLE in weights else ())])
    padded: dict[str, Shape] = {key: (rows, config.hidden_size) for key in _VOCABULARY if key in weights}
    check_links(name, weights, [*links, *copies], padded)

    notes = dropout_notes(files.args, "attention_dropout")
    if rows > config.vocab_size:
        notes.append(f"The {rows - config.vocab_size} rows of padding after token {config.vocab_size - 1} stay behind.")
    layout = {axis: _count(files.args.get(theirs), 1) for axis, theirs in _SIZES.items()}
    layout |= {"ep": _count(files.args.get(_EXPERT_SIZE), 1)} if config.moe else {}
    step = _count(files.common.get("iteration"), 0)
    live = Linked(origin, links, copies)
    state = _optimizer_links(origin.tensors, weights, links)
    source = _WithUpdates(origin, state, _updates(files.common, step)) if state else live
    in_bf16 = weights[_TABLE].dtype == torch.bfloat16
    source.files = origin.files
    stored = StoredModel.imported(
        name,
        folder,
        "megatron",
        source,
        config,
        notes,
        step=step,
        dtype="bf16" if in_bf16 else "fp32",
        layout=layout,
        tokenizer=name if TOKENIZER_FILES + MAIN_FILE in origin.files else None,
    )
    stored.bf16_weights = live if in_bf16 else None
    return stored


def _count(value: Any, least: int) -> int:
    return max(value, least) if isinstance(value, int) else least


def _optimizer_links(
    stored: Mapping[str, TensorInfo], weights: Mapping[str, TensorInfo], links: Sequence[Link]
) -> list[Link]:
    """To the main parameters and both moments, where all are there. Flat buckets have no names."""

    def complete(prefix: str) -> bool:
        names = {link.origin.key for link in links}
        return all(stored.get(prefix + key) == (weights[key].shape, torch.float32) for key in names)

    main = next(filter(complete, (*_MAIN, "")), None)
    if main is None or not all(map(complete, _MOMENTS)):
        return []
    return [
        Link(target._replace(key=ours + target.key), origin._replace(key=theirs + origin.key))
        for ours, theirs in zip(("", *MOMENTS), (main, *_MOMENTS), strict=True)
        for target, origin, _ in links
    ]


def _updates(common: Mapping[str, Any], iteration: int) -> int:
    """Adam's own count, which leaves out skipped steps; where its groups have none, the iteration."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        return max(int(group["step"]) for group in common["optimizer"]["optimizer"]["param_groups"] if "step" in group)
    return iteration


def export_megatron(model: StoredModel, stream: Stream, folder: Path, layout: Mapping[str, int]) -> None:
    """`stream` has one dtype."""
    config, dtype = model.config, stream.tensors[EMBEDDING].dtype
    model.check_sequence_length(model.context_length)
    args = write_args(config, model.context_length, layout["tp"])
    args |= {theirs: layout[axis] for axis, theirs in _SIZES.items()}
    args |= {_EXPERT_SIZE: layout.get("ep", 1)} if config.moe else {}
    args |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    padded = dict.fromkeys(_VOCABULARY, (args["padded_vocab_size"], config.hidden_size))
    links = _links(config, stacked=True, own_norm=bool(config.moe))
    theirs = Linked(stream, map(Link.reverse, links), padded=padded)
    state: dict[str, Any] = {"shards": lazy_shards(theirs, {})}
    for key, (shape, _) in theirs.tensors.items():
        if re.search(r"linear_\w+\.weight$", key):  # Megatron asks for these, which hold FP8 scales where there are any
            for place in product(*map(range, shape[:-2])):
                where, among = (".".join(map(str, numbers)) for numbers in (place, shape[:-2]))
                state[f"{key.removesuffix('weight')}_extra_state/shard_{where}_{among}"] = [None]
    save(state, folder / "release", "torch", files=model.files, alone=True)

    common = io.BytesIO()
    torch.save({"args": argparse.Namespace(**args), "iteration": 0, "checkpoint_version": 3.0}, common)
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    store = LocalStore(str(folder))
    store.write(f"release/{COMMON}", [common.getvalue()])
    store.write(f"release/{METADATA}", [json.dumps(backends).encode()])
    store.sync("release")
    store.write(TRACKER, [b"release"])
