from itertools import islice

import pytest
import torch

from mpcore.data import load_tokenizer
from mpcore.models.cache import KVCache
from mpcore.models.sampling import sample
from mpcore.training.generation import _decode
from tests.harness import AWKWARD, GPT2
from tests.models.test_gpt import TOKENS, alone, weights_of
from tests.oracle import transformers_model


@pytest.mark.parametrize("settings", [AWKWARD | {"qk_norm": True}, GPT2], ids=["rope", "learned"])
@pytest.mark.parametrize("prompt", [1, 20])
@torch.no_grad()
def test_the_cache_gives_the_logits_of_the_whole_sequence(settings, prompt):
    model, cache = alone(settings), KVCache()
    cached = [model(tokens, cache=cache) for tokens in TOKENS.split([prompt] + [1] * (31 - prompt), dim=1)]
    torch.testing.assert_close(torch.stack(cached, dim=1), model(TOKENS)[:, prompt - 1 :])


def test_greedy_text_is_that_of_transformers():
    settings = AWKWARD | {"tie_embeddings": False}
    model = alone(settings)
    theirs, _ = transformers_model(settings, weights_of(model), eos_token_id=None)
    expected = theirs.generate(TOKENS[:1], max_new_tokens=20, do_sample=False)[0, 31:].tolist()
    prompt = TOKENS[0].tolist()
    assert list(sample(model, prompt, 20, temperature=0)) == expected
    assert list(sample(model, prompt, 20, top_p=0)) == expected
    assert list(islice(sample(model, prompt, 10**15, temperature=1e-50), 20)) == expected
    assert list(sample(model, prompt, 20, seed=1)) == list(sample(model, prompt, 20, seed=1)) != expected


def test_a_character_of_several_tokens_appears_whole():
    text = "naïve 实验 🙂🙂🙂 done"
    pieces = list(_decode(load_tokenizer("bytes"), list("é🙂🙂a".encode()), iter(text.encode())))
    assert "".join(pieces) == text and "🙂" in pieces
