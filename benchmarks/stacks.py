"""The training steps that `train.py` times. Each takes this rank's rows, and returns a function that runs one step.

All compute in bf16, keep fp32 main parameters and AdamW moments, and clip the gradient. On several ranks all shard
their parameters, and reduce gradients in fp32.
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from mpcore import GPT, DistributedOptimizer, ParallelState, forward_backward
from mpcore.kernels import Kernels
from mpcore.kernels.attention import causal_attention

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mpcore(config, tokens, micro_batch_size, compile=False, precision="bf16", recompute="selective"):
    state = ParallelState.create(shard_parameters=dist.is_initialized())
    kernels = Kernels.select(state.device, compile, precision=precision)
    model = GPT(config, state, dtype=torch.bfloat16, kernels=kernels, recompute=recompute)
    optimizer = DistributedOptimizer(model, state, kernels=kernels)

    def step():
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        forward_backward(model, inputs, labels, optimizer, micro_batch_size=micro_batch_size, equal_rows=True)
        return optimizer.step()

    return step


def transformers(config, tokens, micro_batch_size, compile=False, liger=False, experts="grouped_mm"):
    import transformers

    sizes = {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_query_groups,
        "vocab_size": config.vocab_size,
        "use_cache": False,
    }
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    if moe := config.moe:
        sizes |= {"num_local_experts": moe.num_experts, "num_experts_per_tok": moe.top_k}
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, experts_implementation=experts))
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))

    def head(hidden, labels):
        return _cross_entropy(model.lm_head(hidden), labels)

    head = torch.compile(head) if compile else head

    def loss_of(inputs, labels):
        if liger:
            return model(inputs, labels=labels, shift_labels=labels.contiguous()).loss
        return head(model.model(inputs).last_hidden_state, labels)

    wrapper = _Loss(model, loss_of).to(DEVICE)
    return _torch_step(wrapper, model.model.layers, tokens, micro_batch_size, compile)


def torchtitan(config, tokens, micro_batch_size):
    """Its model, with blocks and loss compiled as its trainer does it. torch 2.11 needs version 0.2.2."""
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs

    if config.moe:
        raise NotImplementedError("only its Llama is compared")
    arguments = TransformerModelArgs(
        dim=config.hidden_size,
        n_layers=config.num_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_query_groups,
        vocab_size=config.vocab_size,
        multiple_of=config.ffn_hidden_size,  # it rounds a smaller size up to this
        ffn_dim_multiplier=0.1,
        max_seq_len=tokens.shape[1] - 1,
    )
    with DEVICE, torch.no_grad():
        model = Transformer(arguments)
        model.init_weights()
    loss = torch.compile(_cross_entropy)
    wrapper = _Loss(model, lambda inputs, labels: loss(model(inputs), labels))
    return _torch_step(wrapper, model.layers.values(), tokens, micro_batch_size, compile=True)


def _cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class _Loss(torch.nn.Module):
    def __init__(self, model, loss_of):
        super().__init__()
        self.model, self.forward = model, loss_of


def _torch_step(model, layers, tokens, micro_batch_size, compile):
    """Mixed precision is FSDP2's on several ranks, and autocast on one."""
    for layer in layers if compile else ():
        layer.compile()
    if dist.is_initialized():
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for module in (*layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        for rows in tokens.split(micro_batch_size):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not dist.is_initialized()):
                loss = model(rows[:, :-1], rows[:, 1:])
            (loss * len(rows) / len(tokens)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def floor(config, tokens, micro_batch_size, attention=True):
    """The linear layers' three products each, the fastest attention, and nothing else. Experts get even shares."""
    hidden, ffn, length = config.hidden_size, config.ffn_hidden_size, tokens.shape[1] - 1
    heads = (config.num_attention_heads, config.num_query_groups, config.num_query_groups)
    experts, top_k = (config.moe.num_experts, config.moe.top_k) if config.moe else (1, 1)
    count, options = micro_batch_size * length, {"dtype": torch.bfloat16, "device": DEVICE}
    mlp = [(count * top_k // experts, *shape) for shape in ((2 * ffn, hidden), (hidden, ffn))]
    layer = [(count, sum(heads) * config.head_size, hidden), (count, hidden, hidden), *mlp * experts]
    shapes = [*layer * config.num_layers, (count, config.vocab_size, hidden)]
    operands = {s: (torch.randn(s[0], s[2], **options), torch.randn(s[1:], **options)) for s in set(shapes)}
    qkv = [torch.randn(micro_batch_size, length, n, config.head_size, **options).requires_grad_() for n in heads]
    attend = causal_attention if DEVICE.type == "cuda" else Kernels.select(DEVICE).attention

    def step():
        for _ in range(len(tokens) // micro_batch_size):
            for x, weight in map(operands.get, shapes):
                out = x @ weight.T
                out @ weight
                gradient = out.T @ x
            for _ in range(config.num_layers * attention):
                torch.autograd.grad(attend(*qkv), qkv, qkv[0])
        return gradient[0, 0]

    return step


STACKS = {
    "transformers": transformers,
    "transformers-compiled": partial(transformers, compile=True),
    "transformers-expert-loop": partial(transformers, experts="eager"),
    "transformers-liger": partial(transformers, liger=True),
    "torchtitan-compiled": torchtitan,
    "mpcore": mpcore,
    "mpcore-compiled": partial(mpcore, compile=True),
    "mpcore-no-recompute": partial(mpcore, compile=True, recompute="none"),
    "mpcore-fp8": partial(mpcore, compile=True, precision="fp8"),
    "products-and-attention": floor,
    "products": partial(floor, attention=False),
}
