"""Validation loss, on the same samples every time and under every layout."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import torch

from mpcore.config import TrainConfig
from mpcore.data import Blend, Loader
from mpcore.models import GPT
from mpcore.training.batches import run_batch


class Validation(NamedTuple):
    loss: float
    """The sources' losses, weighted by their shares."""
    by_source: dict[str, float]


def validate(model: GPT, sources: Mapping[str, tuple[float, Blend]], config: TrainConfig) -> Validation:
    was_training = model.training
    model.eval()
    try:
        losses = {name: _mean_loss(model, blend, config) for name, (_, blend) in sources.items()}
    finally:
        model.train(was_training)
    return Validation(sum(share * losses[name] for name, (share, _) in sources.items()), losses)


@torch.no_grad()
def _mean_loss(model: GPT, blend: Blend, config: TrainConfig) -> float:
    samples, dp = min(config.eval_samples, blend.total_samples), model.state.dp
    size, total = min(config.global_batch_size, samples), 0.0
    with closing(Loader(blend, size, dp_rank=dp.rank, dp_size=dp.size, limit=samples)) as loader:
        for index, batch in enumerate(loader):
            total += run_batch(model, batch, config.micro_batch_size).item() * min(size, samples - index * size)
    return total / samples
