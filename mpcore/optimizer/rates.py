"""The learning rate as a function of the step, so there is no scheduler state to save or to go stale."""

import math

from mpcore.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Steps count from 1. The rate peaks at the last warm-up step and reaches `min_lr` at the last decay step."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    end = config.decay_steps or total_steps
    start = max(config.warmup_steps, end * (1 - config.cooldown_fraction) if config.schedule == "wsd" else 0)
    progress = 1.0 if step >= end else max(step - start, 0) / (end - start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.min_lr + (config.lr - config.min_lr) * remaining
