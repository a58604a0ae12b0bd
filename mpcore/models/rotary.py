"""RoPE's angles, always in fp32, with the usual scalings for long contexts."""

import math

import torch
from torch import Tensor

from mpcore.config import ModelConfig, RopeScaling


def rotation(config: ModelConfig, positions: Tensor, length: int) -> Tensor:
    """[2, positions, head_size / 2]: cosines and sines. Only dynamic scaling depends on the sequence's `length`."""
    size, theta, scaling = config.head_size, config.rope_theta, config.rope_scaling
    trained = (scaling and scaling.original_max_position_embeddings) or length
    if scaling and scaling.type == "dynamic" and length > trained:
        theta *= (scaling.factor * (length / trained - 1) + 1) ** (size / (size - 2))
    pairs = torch.arange(size // 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / theta ** (2 * pairs / size)
    amplitude = 1.0
    if scaling and scaling.type != "dynamic":
        kept = _unscaled_share(scaling, pairs, frequencies, theta, trained)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
        if scaling.type == "yarn":
            amplitude = scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)
    angles = positions[:, None].float() * frequencies
    return torch.stack([angles.cos(), angles.sin()]) * amplitude


def _unscaled_share(scaling: RopeScaling, pairs: Tensor, frequencies: Tensor, theta: float, trained: int) -> Tensor:
    """Pairs that turn many times within the trained length keep their frequency (1); slow ones are stretched (0)."""
    if scaling.type == "linear":
        return torch.zeros_like(pairs)
    if scaling.type == "llama3":
        turns = frequencies * trained / math.tau
        return (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)

    def pair_with(turns: float) -> float:
        return len(pairs) * math.log(trained / (math.tau * turns), theta)

    fast = max(math.floor(pair_with(scaling.beta_fast)), 0)
    slow = min(math.ceil(pair_with(scaling.beta_slow)), 2 * len(pairs) - 1)
    return 1 - (pairs - fast) / (slow - fast or 1e-3)
