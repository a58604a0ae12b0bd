"""What the layers of one GPT share while they are built."""

from dataclasses import dataclass
from typing import Any

import torch

from mpcore.config import ModelConfig
from mpcore.config.run import Recompute
from mpcore.kernels import Kernels
from mpcore.parallel import Axis, ParallelState

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp8": torch.bfloat16}  # of the weights and activations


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
        std = self.config.init_std / depth
        return {"dtype": self.dtype, "init_std": std, "initialize": False, "kernels": self.kernels}
