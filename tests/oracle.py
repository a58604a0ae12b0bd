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


def _by_our_names(model, of):
    """transformers stacks a layer's experts, with gate and up fused."""
    tensors = {}
    for name, parameter in model.named_parameters():
        layer, is_expert, kind = _our_name(name).partition(".experts.")
        if not is_expert:
            tensors[layer.replace("mlp.gate.", "mlp.router.") if hasattr(model, "num_experts") else layer] = of(
                parameter
            )
            continue
        parts = kind.split("_")
        for index, expert in enumerate(of(parameter)):
            keys = [f"{layer}.experts.{index}.{part}.weight" for part in parts]
            tensors.update(zip(keys, expert.chunk(len(parts)), strict=True))
    return tensors


def transformers_model(settings, weights, **extra):
    """A Llama, a Qwen3 for QK norm or a Mixtral that holds `weights`; and its parameters under our names."""
    config = ModelConfig(**settings)
    family = transformers.Qwen3Config if config.qk_norm else transformers.LlamaConfig
    if config.moe:
        family = transformers.MixtralConfig
        extra |= {"num_local_experts": config.moe.num_experts, "num_experts_per_tok": config.moe.top_k}
        extra |= {"experts_implementation": "eager", "rope_parameters": {"rope_theta": config.rope_theta}}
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
    parameters = _by_our_names(model, lambda parameter: parameter)
    assert parameters.keys() == weights.keys()
    for name, parameter in parameters.items():
        parameter.detach().copy_(weights[name])
    return model, parameters


def _logits(model, tokens, starts):
    """Each document runs alone. With experts, also [layers, rows, tokens, experts] of router logits."""
    if starts is None:
        output = model(tokens, **{"output_router_logits": True} if hasattr(model, "num_experts") else {})
        routers = torch.stack(output.router_logits).unflatten(1, tokens.shape) if "router_logits" in output else None
        return output.logits, routers
    rows = []
    for row, marks in zip(tokens, starts, strict=True):
        documents = row.tensor_split(marks[1:].nonzero()[:, 0] + 1)
        rows.append(torch.cat([model(document[None]).logits[0] for document in documents]))
    return torch.stack(rows), None


def _balance(routers, labels, moe):
    """Each layer's loss, as the Switch Transformer's for each sequence; and each expert's tokens."""
    probabilities, scored = routers.softmax(-1), (labels != -100).sum(1)
    routes = F.one_hot(probabilities.topk(moe.top_k).indices, moe.num_experts).float()
    by_sequence = moe.num_experts * (routes.mean((2, 3)) * probabilities.mean(2)).sum(-1)
    return (by_sequence * scored).sum(1) / scored.sum(), routes.sum((1, 2, 3))


def train_with_transformers(job, initial):
    model, _ = transformers_model(job.model, initial)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": OPTIMIZER.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=OPTIMIZER.lr, betas=OPTIMIZER.betas, eps=OPTIMIZER.eps)
    record = {"initial": initial, "losses": [], "norms": [], "gradients": [], "loads": []}

    def loss_of(tokens, labels):
        logits, routers = _logits(model, tokens, job.document_starts(tokens))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        record["losses"].append(loss.item())
        return loss, routers

    for tokens, labels, _ in job.batches():
        optimizer.zero_grad()
        loss, routers = loss_of(tokens, labels)
        if moe := ModelConfig(**job.model).moe:
            by_layer, loads = _balance(routers, labels, moe)
            record["loads"].append([by_layer.mean().item(), loads.tolist()])
            loss = loss + moe.aux_loss_weight * by_layer.sum()
        loss.backward()
        record["gradients"].append(_by_our_names(model, lambda parameter: parameter.grad.clone()))
        record["norms"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER.clip_grad).item())
        optimizer.step()
    loss_of(tokens, labels)
    return record | {"final": _by_our_names(model, lambda parameter: parameter.detach())}
