import json
from pathlib import Path

import numpy as np
import tokenizers

from mpcore.data import Blend, Loader
from mpcore.data.indexed import write_index

MEGATRON = Path(__file__).parent / "megatron"
SEQ_LENGTH = 4
END = "<|endoftext|>"


def write_source(prefix, tokens, dtype="<i4"):
    tokens = np.asarray(tokens, dtype)
    tokens.tofile(f"{prefix}.bin")
    with Path(f"{prefix}.idx").open("wb") as index:
        write_index(index, tokens.dtype, np.array([len(tokens)]), np.array([True]))
    return str(prefix)


def counting_source(prefix, samples, first=0):
    """Each token is `first` plus its position, so a sample shows where it came from."""
    return write_source(prefix, first + np.arange(samples * SEQ_LENGTH + 1))


def make_blend(spec, state=None, **settings):
    blend = Blend(spec, **{"seq_length": SEQ_LENGTH, "seed": 1, "tokenizer": None, "vocab_size": 2**31} | settings)
    if state:
        blend.load_state_dict(json.loads(json.dumps(state)))
    return blend


def draw(blend, samples, batch_size=7):
    """The first token of each of the next samples, and the state after them."""
    batches = list(Loader(blend, batch_size, dp_rank=0, dp_size=1, limit=samples))
    return [int(token) for batch in batches for token in batch.tokens[batch.sample_ids >= 0, 0]], batches[-1].state


def train_bpe(vocab_size=400):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=["<pad>", END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([json.__doc__], trainer)
    return backend


def save(backend, folder, **settings):
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path
