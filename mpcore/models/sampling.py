"""Continuing a prompt, a token at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mpcore.errors import CheckpointError
from mpcore.models.cache import KVCache
from mpcore.models.gpt import GPT

_COLDEST = 1e-6  # below it sampling is greedy, and dividing by it may overflow


@torch.inference_mode()
def sample(
    model: GPT,
    prompt: Sequence[int],
    max_tokens: int,
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    vocab_size: int | None = None,
) -> Iterator[int]:
    """A temperature of 0 is greedy. `vocab_size` is the tokenizer's, where the model has more rows than it has ids."""
    device, cache = model.state.device, KVCache()
    generator = torch.Generator(device).manual_seed(seed)
    tokens = torch.tensor([prompt], device=device)
    for _ in range(max_tokens):
        logits = model(tokens, cache=cache)[0, :vocab_size].float()
        peak, token = logits.max(0)
        if not peak.isfinite():
            raise CheckpointError("the model's logits are not finite; its weights may come from a run that diverged")
        if temperature >= _COLDEST:
            token = _draw((logits - peak) / temperature, top_p, generator)
        yield int(token)
        tokens = token.view(1, 1)


def _draw(logits: Tensor, top_p: float, generator: torch.Generator) -> Tensor:
    probabilities, ids = logits.softmax(0).sort(descending=True)
    likelier = probabilities.cumsum(0) - probabilities
    return ids[torch.multinomial(probabilities * (likelier <= top_p), 1, generator=generator)]
