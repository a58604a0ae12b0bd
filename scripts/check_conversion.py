"""Checks conversion against the real thing, which the test suite does not download.

    python scripts/check_conversion.py [MODEL ...]    Hugging Face models: in, to another layout, to torch, and out
    python scripts/check_conversion.py --megatron     tiny exports, loaded and run on a CPU by megatron-core

It exits non-zero at the first difference.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mpcore import GPT, ModelConfig, ParallelState
from mpcore import dist_checkpointing as dc
from mpcore.interop import convert, open_model

PROMPT, NEW_TOKENS = "The history of the printing press begins", 20
TINY = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 131, "max_position_embeddings": 64}
LLAMA3 = {"type": "llama3", "factor": 32, "original_max_position_embeddings": 8192}
GPT2 = {"normalization": "layernorm", "position_embedding": "learned", "attention_bias": True, "mlp_bias": True}
MEGATRON_CASES = {
    "Llama 3": TINY | {"num_query_groups": 2, "head_size": 16, "rope_scaling": LLAMA3},
    "QKV bias, QK norm, linear RoPE": TINY
    | {"num_query_groups": 2, "qkv_bias": True, "qk_norm": True, "rope_scaling": {"type": "linear", "factor": 2}},
    "GPT-2": TINY | GPT2 | {"activation": "gelu_tanh", "tie_embeddings": True},
    "GPT-2 with exact GELU": TINY | GPT2 | {"activation": "gelu"},
    "Mixtral": TINY | {"moe": {"num_experts": 4}},
    "Qwen3-MoE": TINY | {"qk_norm": True, "moe": {"num_experts": 6, "top_k": 3, "normalize_top_k": False}},
}


def load_ours(name: str) -> GPT:
    stored = open_model(name)
    model = GPT(stored.config, ParallelState.create(device="cpu"), initialize=False).eval()
    dc.load(model.sharded_state_dict(), stored.source)
    return model


def greedy(model: GPT, tokens: Tensor) -> Tensor:
    for _ in range(NEW_TOKENS):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], dim=1)
    return tokens


def check_huggingface(name: str, scratch: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = open_model(name).config
    tp = next((size for size in range(2, 9) if config.num_query_groups % size == 0), 1)
    hops = {"as published": name}
    for hop, format, layout in (
        ("in", "zarr", None),
        (f"TP {tp} x PP 2 x DP 2", "zarr", {"tp": tp, "pp": 2, "dp": 2}),
        ("torch storage", "torch", None),
        ("out", "hf", None),
    ):
        previous, hops[hop] = list(hops.values())[-1], str(scratch / hop)
        convert(previous, hops[hop], format, layout=layout)

    original, exported = (
        AutoModelForCausalLM.from_pretrained(hops[hop], dtype="auto") for hop in ("as published", "out")
    )
    for (key, before), after in zip(original.state_dict().items(), exported.state_dict().values(), strict=True):
        assert before.dtype == after.dtype and torch.equal(before.view(torch.uint8), after.view(torch.uint8)), key
    tokenizer = AutoTokenizer.from_pretrained(hops["out"])
    prompt = tokenizer(PROMPT, return_tensors="pt")
    assert prompt.input_ids[0].tolist() == AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
    text = original.float().generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    assert torch.equal(exported.float().generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False), text)
    print(f"{name}: the exported weights are bit-identical. Greedy text: {tokenizer.decode(text[0])!r}")

    expected = original(text).logits
    for hop, source in hops.items():
        model = load_ours(source)
        error = (model(text) - expected).abs().max()
        assert error <= 1e-5 * expected.abs().max() and torch.equal(greedy(model, prompt.input_ids), text), hop
        print(f"  {hop}: the same greedy text; logits of up to {expected.abs().max():.0f} are within {error:.1e}")


def megatron_logits(folder: Path, tokens: Tensor) -> Tensor:
    """Builds Megatron-Core's GPT from the exported `args` alone."""
    from megatron.core import dist_checkpointing
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    args = dist_checkpointing.load_common_state_dict(str(folder))["args"]
    experts = getattr(args, "num_experts", None)
    config = TransformerConfig(
        **{key: value for key, value in vars(args).items() if key in TransformerConfig.__dataclass_fields__},
        gated_linear_unit=args.swiglu,
        activation_func=F.silu if args.swiglu else F.gelu,
        bias_activation_fusion=args.bias_gelu_fusion,
        num_moe_experts=experts,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(experts, normalization=args.normalization, qk_layernorm=args.qk_layernorm)
    if experts:  # the export has the name that this norm has under Transformer Engine
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    model = GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=getattr(args, "use_rope_scaling", False),
        rope_scaling_factor=getattr(args, "rope_scaling_factor", 8.0),
        seq_len_interpolation_factor=getattr(args, "rotary_seq_len_interpolation_factor", None),
    ).eval()
    model.load_state_dict(dist_checkpointing.load({"model": model.sharded_state_dict()}, str(folder))["model"])
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(length).expand_as(tokens), future)[..., : args.vocab_size]


def check_megatron(scratch: Path) -> None:
    import megatron.core
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    cases = {}
    torch.manual_seed(0)
    for name, settings in MEGATRON_CASES.items():
        model = GPT(ModelConfig(**settings), ParallelState.create(device="cpu")).eval()
        for shard in model.sharded_state_dict().values():
            shard.data.normal_(0, 0.2 if shard.data.dim() == 2 else 0.7)
        dc.save(model.sharded_state_dict(), scratch / name)
        convert(str(scratch / name), str(scratch / f"{name}, exported"), "megatron", model=model.config)
        tokens = torch.randint(model.config.vocab_size, (2, 64))
        cases[name] = tokens, model(tokens)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # Megatron-Core asks for a GPU only to place tensors and to fork the random state of dropout.
    with (
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch("torch.cuda.synchronize"),
        mock.patch.object(CudaRNGStatesTracker, "fork", lambda *_: ExitStack()),
        # Without Transformer Engine, 0.16.1 leaves this name undefined.
        mock.patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True),
    ):
        megatron.core.parallel_state.initialize_model_parallel()
        for name, (tokens, expected) in cases.items():
            error = (megatron_logits(scratch / f"{name}, exported/release", tokens) - expected).abs().max()
            assert error <= 1e-5, (name, error)
            print(f"{name}: megatron-core {megatron.core.__version__} gives our logits within {error:.1e}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
    parser.add_argument("--megatron", action="store_true")
    arguments = parser.parse_args()
    with torch.no_grad():
        for name in [None] if arguments.megatron else arguments.models:
            with tempfile.TemporaryDirectory() as scratch:
                check_huggingface(name, Path(scratch)) if name else check_megatron(Path(scratch))


if __name__ == "__main__":
    main()
