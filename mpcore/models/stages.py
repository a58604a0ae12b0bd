"""Which layers each pipeline stage holds."""

from itertools import accumulate, pairwise

from mpcore.config import ModelConfig


def split_layers(config: ModelConfig, seq_length: int, pp: int, chunks: int) -> list[range]:
    """Each stage's layers, so that ranks, and then stages, cost about the same. The last also runs the output layer.

    A stage may get no layer. Ties go to later stages, which hold fewer micro batches at once.
    """
    counts = [0] * (pp * chunks)
    stage_costs, rank_costs = [0] * len(counts), [0] * pp
    stage_costs[-1] = rank_costs[-1] = config.output_flops()
    for _ in range(config.num_layers):
        rank = min(reversed(range(pp)), key=rank_costs.__getitem__)
        stage = min(reversed(range(rank, len(counts), pp)), key=stage_costs.__getitem__)
        counts[stage] += 1
        stage_costs[stage] += config.layer_flops(seq_length)
        rank_costs[rank] += config.layer_flops(seq_length)
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
