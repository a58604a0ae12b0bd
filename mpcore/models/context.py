"""What the layers of one GPT share: how they are built, and the micro batch that passes through them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore.config import ModelConfig
from mpcore.config.run import Recompute
from mpcore.kernels import Kernels
from mpcore.models.cache import KVCache
from mpcore.parallel import Axis, ParallelState

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Blueprint:
    config: ModelConfig
    state: ParallelState
    kernels: Kernels
    dtype: torch.dtype
    seed: int
    recompute: Recompute
    kv_replicas: Axis
    """The TP ranks that share this rank's KV heads."""

    def matrix_options(self, residual: bool = False) -> dict[str, Any]:
        # GPT-2's rule: what is added to the residual stream starts smaller, so its variance does not grow with depth.
        depth = (2 * self.config.num_layers) ** 0.5 if residual else 1
        return {"dtype": self.dtype, "init_std": self.config.init_std / depth, "initialize": False}


class Positions(NamedTuple):
    """Activations are [tokens, hidden], sample after sample. This says where those tokens are."""

    indices: Tensor
    """The positions of one sample's tokens."""
    rotation: Tensor | None
    token_ids: Tensor | None
    """For dropout, where it is on: a number for each of this rank's tokens that is unique in the whole run."""
    cache: KVCache | None
