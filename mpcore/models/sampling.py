"""Continuing a prompt, a token at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mpcore.models.cache import KVCache
from mpcore.models.gpt import GPT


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
    device, cache = model.state.device, KVCache(len(prompt) + max_tokens)
    generator = torch.Generator(device).manual_seed(seed)
    tokens = torch.tensor([prompt], device=device)
    for _ in range(max_tokens):
        logits = model(tokens, cache=cache)[0, :vocab_size].float()
        token = _draw((logits - logits.max()) / temperature, top_p, generator) if temperature else logits.argmax()
        yield int(token)
        tokens = token.view(1, 1)


def _draw(logits: Tensor, top_p: float, generator: torch.Generator) -> Tensor:
    probabilities, ids = logits.softmax(0).sort(descending=True)
    likelier = probabilities.cumsum(0) - probabilities
    return ids[torch.multinomial(probabilities * (likelier <= top_p), 1, generator=generator)]
