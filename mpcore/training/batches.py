"""A loader's batch through the model, for training and for validation."""

from typing import Any

import torch
from torch import Tensor

from mpcore.data import Batch
from mpcore.models import GPT
from mpcore.optimizer import DistributedOptimizer
from mpcore.pipeline import forward_backward


def run_batch(model: GPT, batch: Batch, micro_batch_size: int, optimizer: DistributedOptimizer | None = None) -> Tensor:
    rows = {name: getattr(batch, name) for name in ("tokens", "labels", "sample_ids", "document_starts")}
    tensors: dict[str, Any] = {name: on_device(x, model.state.device) for name, x in rows.items() if x is not None}
    return forward_backward(model, optimizer=optimizer, micro_batch_size=micro_batch_size, equal_rows=True, **tensors)


def on_device(values: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
