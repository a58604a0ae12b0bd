"""Text from a stored model, on one device."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

import torch

from mpcore import dist_checkpointing as dc
from mpcore.data import Tokenizer
from mpcore.errors import ConfigError, DataError, JobError
from mpcore.interop import StoredModel
from mpcore.models import DTYPES, GPT
from mpcore.models.sampling import sample
from mpcore.parallel import ParallelState

_CONTEXT_TOKENS = 8  # decoded before each new token, since a token's text depends on its neighbours


def generate_text(
    stored: StoredModel,
    tokenizer: Tokenizer,
    prompt: str,
    max_tokens: int,
    *,
    dtype: str | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[str]:
    """Pieces of the continuation, up to a token that ends it. `dtype` defaults to the one that the model ran in."""
    if prompt.encode(errors="replace").decode() != prompt:
        raise DataError("the prompt is not valid UTF-8")
    ids = tokenizer.encode_prompt(prompt) or [tokenizer.end_of_text]
    if max(ids) >= stored.config.vocab_size:
        raise ConfigError(f"the tokenizer {tokenizer.name} gives ids beyond the model's {stored.config.vocab_size}")
    stored.config.check_sequence_length(len(ids) + max_tokens - 1)
    stored.check_sequence_length(len(ids) + max_tokens - 1)
    precision = DTYPES[dtype or stored.precision]
    try:
        model = GPT(stored.config, ParallelState.create(), dtype=precision, initialize=False).eval()
    except torch.OutOfMemoryError:
        raise JobError(f"{stored.name} does not fit on one GPU; CUDA_VISIBLE_DEVICES= runs it on the CPU") from None
    dc.load(model.sharded_state_dict(), stored.weights_for(precision))

    ends = stored.end_tokens
    with suppress(DataError):
        ends.append(tokenizer.end_of_text)
    options = {"temperature": temperature, "top_p": top_p}
    tokens = sample(model, ids, max_tokens, seed=seed, vocab_size=tokenizer.vocab_size, **options)
    return _decode(tokenizer, ids, takewhile(lambda token: token not in ends, tokens))


def _decode(tokenizer: Tokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    shown = prompt[-_CONTEXT_TOKENS:]
    waiting: list[int] = []

    def new_text() -> str:
        return tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]

    for token in tokens:
        waiting.append(token)
        if not (text := new_text()).endswith("\N{REPLACEMENT CHARACTER}"):  # otherwise a character is not whole yet
            yield text
            shown, waiting = (shown + waiting)[-_CONTEXT_TOKENS:], []
    yield new_text()
