import hashlib
import json
from pathlib import Path

import torch
import transformers

from mpcore import GPT, ModelConfig, ParallelState
from mpcore import dist_checkpointing as dc
from mpcore.interop import open_model

TOKENS = torch.randint(101, (2, 40), generator=torch.Generator().manual_seed(0))
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "max_position_embeddings": 64,
}
_GPT2_SIZES = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 101, "n_positions": 64}


def save_transformers(folder, family="llama", dtype=torch.float32, shard_size="1GB", stacked=False, **settings):
    """A tiny model whose every number is random, so that a misplaced bias or norm shows."""
    settings = (_GPT2_SIZES if family == "gpt2" else _SIZES) | {"bos_token_id": 3, "eos_token_id": 4} | settings
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        parameter.detach().normal_(0, 0.2 if parameter.dim() > 1 else 0.7)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)
    return str(folder)


def save_random(folder, settings, dtype=torch.float32):
    """A weights-only checkpoint of any architecture."""
    config = ModelConfig(**settings)
    torch.manual_seed(0)
    shards = GPT(config, ParallelState.create(device="cpu"), dtype=dtype).sharded_state_dict()
    for shard in shards.values():
        shard.data.normal_(0, 0.2 if shard.data.dim() == 2 else 0.7)
    dc.save({"model": shards, "config": {"model": config.model_dump(mode="json")}}, folder)
    return str(folder)


def load_in_transformers(folder):
    """With every key used. Its grouped products would refuse experts of odd sizes."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def their_logits(folder, tokens=TOKENS):
    return load_in_transformers(folder)(tokens).logits


@torch.no_grad()
def our_logits(name, tokens=TOKENS, config=None):
    """An fp32 forward pass, with the weights as the model ran with them: in bf16, not its fp32 main parameters."""
    stored = open_model(str(name), config)
    dtype = torch.bfloat16 if stored.source.values.get("dtype") == "bf16" else torch.float32
    model = GPT(stored.config, ParallelState.create(device="cpu"), dtype=dtype, initialize=False).eval()
    dc.load(model.sharded_state_dict(), stored.source)
    return model.float()(tokens)


def tensors_of(name):
    return dc.load_plain_tensors(open_model(str(name)).source)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(x.flatten().view(torch.uint8) for x in (actual[key], tensor))), key


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=tolerance)


def edit_json(path, remove=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def digest(folder):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).rglob("*")}
