"""The shards that each rank would save of Llama 3 8B: fp32 weights and two moments, in the optimizer's flat ranges."""

from math import prod

import torch

from mpcore.dist_checkpointing.boxes import box_at
from mpcore.dist_checkpointing.plan import ShardInfo
from mpcore.optimizer.layout import Entry, plan_buckets
from mpcore.parallel.flat import boxes_of_range

HIDDEN, FFN, KV, VOCAB, LAYERS = 4096, 14336, 1024, 128256, 32
# Each tensor's shape, and the axis that tensor parallelism splits.
LAYER = {
    "attention_norm": ((HIDDEN,), None),
    "q": ((HIDDEN, HIDDEN), 0),
    "k": ((KV, HIDDEN), 0),
    "v": ((KV, HIDDEN), 0),
    "o": ((HIDDEN, HIDDEN), 1),
    "mlp_norm": ((HIDDEN,), None),
    "gate": ((FFN, HIDDEN), 0),
    "up": ((FFN, HIDDEN), 0),
    "down": ((HIDDEN, FFN), 1),
}


def shards_by_rank(tp, pp, dp):
    ranks = []
    for stage in range(pp):
        layers = range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)
        tensors = [("embedding", (VOCAB, HIDDEN), 0)] if stage == 0 else []
        tensors += [(f"layers.{layer}.{name}", *entry) for layer in layers for name, entry in LAYER.items()]
        tensors += [("norm", (HIDDEN,), None), ("output", (VOCAB, HIDDEN), 0)] if stage == pp - 1 else []
        for tp_rank in range(tp):
            ranks += _data_parallel_ranks(tensors, tp, tp_rank, dp)
    return ranks


def _data_parallel_ranks(tensors, tp, tp_rank, dp):
    local = [tuple(size // tp if i == axis else size for i, size in enumerate(shape)) for _, shape, axis in tensors]
    ranks = [[] for _ in range(dp)]
    for bucket in plan_buckets([Entry(prod(shape), len(shape) == 1, False) for shape in local], dp):
        share = bucket.size // dp
        for index, start in bucket.starts.items():
            (key, shape, axis), size = tensors[index], prod(local[index])
            for rank in range(start // share, -(-(start + size) // share)):
                low, high = max(rank * share - start, 0), min((rank + 1) * share - start, size)
                for flat in boxes_of_range(local[index], low, high):
                    offset = [at + tp_rank * local[index][i] * (i == axis) for i, at in enumerate(flat.offset)]
                    box, replica = box_at(offset, flat.shape), tp_rank if axis is None else 0
                    for prefix in ("", "exp_avg.", "exp_avg_sq."):
                        ranks[rank].append(ShardInfo(prefix + key, torch.float32, shape, box, replica, False))
    return ranks
