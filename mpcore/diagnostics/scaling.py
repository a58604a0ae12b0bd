"""Smaller jobs that behave like a large one."""

import math
from typing import Any

from mpcore.config import Config
from mpcore.config.files import merge
from mpcore.pipeline.schedule import shortened
from mpcore.pipeline.step import micro_batching

_MOST_PARAMETERS = 2e7
_MOST_FLOPS = 1e11
_ALIGNMENT = 16  # FP8 products pad to this; other layers pad to a divisor of it
_VOCABULARY_ALIGNMENT = 64


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    return Config.parse(merge(config.model_dump(), sections))


def scaled_down(config: Config, world_size: int) -> Config:
    """A copy that one process trains in a moment; a job that is already so small stays as it is.

    The layout, the counts of heads and every option stay. Each size keeps its remainder over the ranks that split it
    and the multiple that it is padded to, so that what did not divide still does not.
    """
    model, train, layout = config.model, config.train, config.parallel
    experts = model.moe.num_experts if model.moe else 1
    parameters = model.flops_per_token(0) / 6 * experts  # an upper bound, but for the embedding
    flops = model.flops_per_token(train.seq_length) * train.seq_length * train.global_batch_size
    if parameters <= _MOST_PARAMETERS and flops <= _MOST_FLOPS:
        return config

    chunks = layout.virtual_stages if layout.pp > 1 else 1
    stages, shares = layout.pp * chunks, layout.tp * layout.cp
    sizes: dict[str, Any] = {
        "num_layers": _shrunk(model.num_layers, max(2 * stages, 3), stages),
        "hidden_size": _shrunk(model.hidden_size, 64, _ALIGNMENT),
        "head_size": _shrunk(model.head_size, 16, _ALIGNMENT),
        "ffn_hidden_size": _shrunk(model.ffn_hidden_size, 128, layout.tp * _ALIGNMENT),
        "vocab_size": _shrunk(model.vocab_size, max(256, layout.tp * 64), layout.tp * _VOCABULARY_ALIGNMENT),
    }
    if model.moe:
        sizes["moe"] = {"num_experts": _shrunk(experts, max(8, 2 * layout.ep, 2 * model.moe.top_k), layout.ep)}
    length = _shrunk(train.seq_length, max(64, 2 * shares), math.lcm(shares, _ALIGNMENT))
    if model.position_embedding == "learned":
        sizes["max_position_embeddings"] = length
    dp = layout.data_parallel_size(world_size)
    rows = -(-train.global_batch_size // dp)
    count, size = micro_batching(rows, train.micro_batch_size)
    fewer = shortened(layout.pp, chunks, count) * min(size, 2) - (count * size > rows)  # a filler row stays
    batch = {"global_batch_size": train.global_batch_size - dp * (rows - fewer), "micro_batch_size": min(size, 2)}
    return changed(config, model=sizes, train={"seq_length": length} | batch)


def _shrunk(size: int, least: int, modulus: int) -> int:
    """The smallest size from `least` up with the same remainder."""
    return min(size, least + (size - least) % modulus)
