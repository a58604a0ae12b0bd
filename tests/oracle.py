"""The harness's jobs, run by transformers and torch.optim.AdamW."""

import torch
import torch.nn.functional as F
import transformers

from mpcore import ModelConfig
from tests.harness import OPTIMIZER

_RENAMES = {
    "model.": "",
    "embed_tokens": "embedding",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn": "attention",
    "o_proj": "out",
    "_proj": "",
}


def _our_name(name):
    name = name.replace("model.norm", "final_norm")
    for theirs, ours in _RENAMES.items():
        name = name.replace(theirs, ours)
    return name


def transformers_model(settings, weights, **extra):
    """A Llama, or a Qwen3 for QK norm, that holds `weights`; and its parameters under our names."""
    config = ModelConfig(**settings)
    family = transformers.Qwen3Config if config.qk_norm else transformers.LlamaConfig
    theirs = family(
        num_hidden_layers=config.num_layers,
        hidden_size=config.num_attention_heads,
        intermediate_size=config.ffn_hidden_size,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_query_groups,
        head_dim=config.head_size,
        vocab_size=config.vocab_size,
        tie_word_embeddings=config.tie_embeddings,
        rms_norm_eps=config.norm_eps,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        **extra,
    )
    theirs.hidden_size = config.hidden_size  # its constructor wants a multiple of the heads, which the model does not
    model = transformers.AutoModelForCausalLM.from_config(theirs, attn_implementation="eager")
    parameters = {_our_name(name): parameter for name, parameter in model.named_parameters()}
    assert parameters.keys() == weights.keys()
    for name, parameter in parameters.items():
        parameter.detach().copy_(weights[name])
    return model, parameters


def train_with_transformers(job, initial):
    model, parameters = transformers_model(job.model, initial)
    groups = [
        {"params": [p for p in parameters.values() if p.dim() == 2], "weight_decay": OPTIMIZER.weight_decay},
        {"params": [p for p in parameters.values() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=OPTIMIZER.lr, betas=OPTIMIZER.betas, eps=OPTIMIZER.eps)
    record = {"initial": initial, "losses": [], "norms": [], "gradients": []}

    def loss_of(tokens, labels):
        loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        record["losses"].append(loss.item())
        return loss

    for tokens, labels, _ in job.batches():
        optimizer.zero_grad()
        loss_of(tokens, labels).backward()
        record["gradients"].append({name: parameter.grad.clone() for name, parameter in parameters.items()})
        record["norms"].append(torch.nn.utils.clip_grad_norm_(parameters.values(), OPTIMIZER.clip_grad).item())
        optimizer.step()
    loss_of(tokens, labels)
    return record | {"final": {name: parameter.detach() for name, parameter in parameters.items()}}
