"""What a rank will hold, worked out before anything is allocated."""

from typing import NamedTuple

import torch

from mpcore.config import Config
from mpcore.dist_checkpointing.host import total_memory
from mpcore.errors import JobError
from mpcore.kernels import Kernels
from mpcore.models import DTYPES, GPT
from mpcore.parallel import ParallelState
from mpcore.pipeline.schedule import most_in_flight, one_f_one_b
from mpcore.pipeline.step import micro_batching


class RankMemory(NamedTuple):
    state: int
    """Weights, gradients and optimizer state."""
    activations: int
    """What is kept for backward, and a chunk of logits. Short-lived temporaries come on top."""


def rank_memory(config: Config, world_size: int, pp_rank: int, training: bool = True) -> RankMemory:
    layout, train = config.parallel, config.train
    state = ParallelState.unconnected(layout, world_size, pp_rank * world_size // layout.pp, torch.device("meta"))
    model = GPT(config.model, state, seq_length=train.seq_length)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    width = DTYPES[train.precision].itemsize
    if not training:
        return RankMemory(parameters * width, 0)

    count, rows = micro_batching(-(-train.global_batch_size // state.dp.size), train.micro_batch_size)
    tokens = rows * train.seq_length
    kept, transient = _layer_elements(config, state)
    stages = range(pp_rank, layout.pp * state.chunks, layout.pp)
    sizes = {stage: len(layers) * kept for stage, layers in zip(stages, model.chunk_layers, strict=True)}
    in_flight = most_in_flight(one_f_one_b(layout.pp, state.chunks, count)[pp_rank], sizes)
    logits = min(tokens, Kernels.loss_chunk_tokens) * config.model.vocab_size / layout.tp
    elements = tokens * in_flight + max(tokens * transient, logits if pp_rank == layout.pp - 1 else 0)
    # A main parameter is the weight plus whatever of its 4 bytes the weight lacks.
    return RankMemory(int(parameters * (width + 4 + (4 - width + 8) / state.dp.size)), int(elements * width))


def _layer_elements(config: Config, state: ParallelState) -> tuple[float, float]:
    """For each token: what one layer keeps for backward, and what recomputing one adds meanwhile."""
    model, tp = config.model, state.tp.size
    residual = model.hidden_size / (tp if state.sequence_parallel else 1)
    heads = 2 * model.head_size * (model.num_attention_heads / tp + max(model.num_query_groups / tp, 1))
    ffn = model.ffn_hidden_size / tp
    selective = 2 * residual + heads + (2 if model.activation == "swiglu" else 1) * ffn
    if config.train.recompute == "full":
        return residual, selective
    return (selective, ffn) if config.train.recompute == "selective" else (selective + 2 * residual + ffn, 0)


def check_fits(config: Config, world_size: int, local_ranks: int, device: torch.device, training: bool = True) -> None:
    """Refuses a job whose least need is above what this machine has."""
    needs = [rank_memory(config, world_size, rank, training) for rank in range(config.parallel.pp)]
    largest = max(needs, key=sum)
    if device.type == "cuda":
        need, have = sum(largest), torch.cuda.get_device_properties(device).total_memory
        where = f"on each GPU, and a {torch.cuda.get_device_name(device)} has {gibibytes(have)}"
    else:
        need, have = local_ranks * sum(map(sum, needs)) // len(needs), total_memory()
        where = f"for its {local_ranks} CPU rank(s), and this machine has {gibibytes(have)}"
    if need > have:
        smaller = "a smaller train.micro_batch_size or train.seq_length, or train.recompute=full"
        remedy = (
            smaller if largest.state < largest.activations else "more GPUs, with a larger parallel.tp or parallel.pp"
        )
        raise JobError(
            f"This run needs at least {gibibytes(need)} of memory {where}. The fullest rank holds "
            f"{gibibytes(largest.state)} of weights, gradients and optimizer state, and "
            f"{gibibytes(largest.activations)} of activations. Use {remedy}; or a smaller model, such as "
            "configs/gpt_tiny.yaml."
        )


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
