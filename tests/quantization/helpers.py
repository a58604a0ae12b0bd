from pathlib import Path

import torch

from mpcore import GPT, ModelConfig, ParallelState, forward_backward
from mpcore import dist_checkpointing as dc
from mpcore.interop import open_model
from mpcore.quantization import Quantizer
from tests.harness import AWKWARD
from tests.interop.helpers import save_random

DENSE = AWKWARD | {"num_layers": 2, "qkv_bias": True}
EXPERTS = AWKWARD | {"num_layers": 2, "moe": {"num_experts": 4, "top_k": 2}}
# Three rows of 13 tokens: every layout but one process needs filler rows or padding. Their token, 0, is not here.
TEXT = torch.randint(1, 131, (3, 14), generator=torch.Generator().manual_seed(0))


def save_with_loud_filler(folder, settings):
    """Token 0 gives the first layer its largest input, so a calibration that sees filler is far off."""
    weights = dc.load_plain_tensors(save_random(Path(folder, "random"), settings))
    weights["embedding.weight"][0] = torch.eye(settings["hidden_size"])[
        weights["layers.0.attention_norm.weight"].abs().argmax()
    ]
    return save(Path(folder, "model"), settings, weights)


def save(folder, settings, weights):
    dc.save({**weights, "config": {"model": ModelConfig(**settings).model_dump(mode="json")}}, folder)
    return str(folder)


def load(name, dtype=torch.float32, **layout):
    stored = open_model(str(name))
    model = GPT(stored.config, ParallelState.create(**layout), dtype=dtype, initialize=False).eval()
    dc.load(model.sharded_state_dict(), stored.source)
    return model


def loss_on(model, text):
    rows = text[model.state.dp.rank :: model.state.dp.size]
    return forward_backward(model, rows[:, :-1], rows[:, 1:], micro_batch_size=2).item()


def assert_most_rows_match(actual, expected):
    """The last bit of a sum can tip a value to its next FP8 code, which shows in that row alone."""
    errors = (actual - expected).abs().view(len(expected), -1).amax(1)
    assert errors.median() <= 1e-5, errors


def calibrated(model, scheme=None, text=TEXT):
    quantizer = Quantizer(model, scheme)
    with quantizer.calibrating():
        loss_on(model, text)
    return quantizer
