from itertools import combinations

import pytest
import torch
import torch.nn.functional as F

from mpcore import GPT, ModelConfig, ParallelState
from mpcore.config import ParallelConfig
from mpcore.kernels import Kernels
from mpcore.models.rotary import rotation
from mpcore.models.stages import split_layers
from tests.harness import AWKWARD, GPT2, LLAMA, Job, assemble, boxes, build, run_batch
from tests.oracle import transformers_model

LLAMA_8B = ModelConfig(
    num_layers=32,
    hidden_size=4096,
    ffn_hidden_size=14336,
    num_attention_heads=32,
    num_query_groups=8,
    vocab_size=128256,
)
TOKENS = torch.randint(128, (2, 31), generator=torch.Generator().manual_seed(0))


def alone(settings, **options):
    return GPT(ModelConfig(**settings), ParallelState.create(device="cpu"), **options)


def weights_of(model):
    return assemble([boxes(model.sharded_state_dict())])


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 3.0},
        {"type": "dynamic", "factor": 2.0, "original_max_position_embeddings": 16},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        {
            "type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 16,
            "beta_fast": 2,
            "attention_factor": 1.5,
        },
        {"type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
        | {"low_freq_factor": 0.2, "high_freq_factor": 2.0},
    ],
    ids=lambda scaling: scaling["type"],
)
def test_rope_scalings_match_transformers_past_the_original_length(scaling):
    settings = LLAMA | {"head_size": 16, "rope_theta": 500.0, "rope_scaling": scaling}
    model = alone(settings)
    parameters = {key: value for key, value in scaling.items() if key != "type"}
    parameters |= {"rope_type": scaling["type"], "rope_theta": 500.0}
    if dynamic := scaling["type"] == "dynamic":
        del parameters["original_max_position_embeddings"]
    theirs, _ = transformers_model(
        settings, weights_of(model), rope_parameters=parameters, max_position_embeddings=16 if dynamic else 64
    )
    torch.testing.assert_close(model(TOKENS), theirs(TOKENS).logits, rtol=1e-5, atol=1e-5)


def test_a_bf16_model_has_fp32_angles_at_position_8192():
    settings = LLAMA | {"num_layers": 1, "head_size": 128, "rope_theta": 500000}
    seen = []

    def spy(qkv, angles, kv_heads):
        seen.append(angles)
        raise StopIteration

    with pytest.raises(StopIteration):
        alone(settings, kernels=Kernels(split_heads=spy)).bfloat16()(torch.zeros(1, 8193, dtype=torch.int64))
    assert torch.equal(seen[0], rotation(ModelConfig(**settings), torch.arange(8193), 8193))
    exact = 8192 * 500000 ** -(torch.arange(64).double() / 64)
    torch.testing.assert_close(seen[0][:, 8192].double(), torch.stack([exact.cos(), exact.sin()]), rtol=0, atol=1e-3)


def test_no_two_rows_or_layers_start_as_copies():
    matrices = [weight for weight in weights_of(alone(LLAMA)).values() if weight.dim() == 2]
    rows = torch.cat([F.normalize(matrix[:, :16]) for matrix in matrices])
    assert len(rows.round(decimals=4).unique(dim=0)) == len(rows)
    assert not torch.equal(weights_of(alone(LLAMA, seed=1))["embedding.weight"], matrices[0])


def test_dropout_differs_between_samples_and_is_off_in_evaluation():
    model, same = alone(GPT2 | {"dropout": 0.3}), TOKENS[:1].expand(2, -1)
    outputs = [*model(same, sample_ids=torch.tensor([0, 1])), *model(same, sample_ids=torch.tensor([2, 0]))]
    assert [torch.equal(a, b) for a, b in combinations(outputs, 2)] == [False, False, True, False, False, False]
    assert torch.equal(model.eval()(TOKENS), alone(GPT2)(TOKENS))
    with pytest.raises(ValueError, match="sample_ids"):
        model.train()(TOKENS)


def plain_gradients(layout, own_loss):
    state = ParallelState.create(**layout, device="cpu")
    model = GPT(ModelConfig(**AWKWARD | {"num_query_groups": 4}), state, kernels=Kernels(loss_chunk_tokens=10))
    labels = TOKENS.roll(1)
    logits = model(TOKENS)
    loss = (
        F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") if own_loss else model(TOKENS, labels)
    )
    (loss / 7).backward()
    weights = boxes(model.sharded_state_dict())
    for parameter in model.parameters():
        parameter.data = parameter.grad
    return logits.detach(), weights, boxes(model.sharded_state_dict())


@pytest.mark.parametrize("own_loss", [False, True])
def test_without_our_optimizer_it_is_an_ordinary_module(ranks, own_loss):
    logits, weights, gradients = zip(
        *ranks(2, plain_gradients, {"tp": 2, "sequence_parallel": False}, own_loss), strict=True
    )
    theirs, parameters = transformers_model(AWKWARD | {"num_query_groups": 4}, assemble(weights))
    expected = theirs(TOKENS).logits
    (F.cross_entropy(expected.flatten(0, 1), TOKENS.roll(1).flatten(), reduction="sum") / 7).backward()
    torch.testing.assert_close(list(logits), [expected] * 2, rtol=1e-5, atol=1e-5)
    for key, gradient in assemble(gradients).items():
        assert (gradient - parameters[key].grad).abs().max() < 1e-5 * gradient.abs().max(), key


def test_a_custom_loss_gives_the_gradients_of_the_built_in_one(ranks):
    def gradients(loss_function):
        job = Job(AWKWARD, {"tp": 2, "pp": 2})
        model, optimizer = build(job)
        run_batch(job, model, optimizer, next(job.batches()), loss_function=loss_function)
        return boxes(optimizer.sharded_gradients())

    def summed(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    custom, built_in = (assemble(ranks(4, gradients, function)) for function in (summed, None))
    torch.testing.assert_close(custom, built_in, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("tp", [1, 2])
def test_an_id_beyond_the_vocabulary_is_an_error_at_every_tp(ranks, tp):
    def check():
        model = GPT(ModelConfig(**AWKWARD), ParallelState.create(tp, device="cpu"))
        for tokens, labels in ((TOKENS * 0 + 131, TOKENS), (TOKENS, TOKENS * 0 + 131), (TOKENS * 0 - 1, TOKENS)):
            with pytest.raises(RuntimeError, match="outside the vocabulary of 131"):
                model(tokens, labels)

    ranks(tp, check)


def test_recomputation_keeps_less():
    def kept_bytes(recompute):
        model, tokens = alone(LLAMA, recompute=recompute), TOKENS.repeat(8, 1)
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = model(tokens, tokens)
        assert loss.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    plain, selective, full = map(kept_bytes, ("none", "selective", "full"))
    normed_and_activated = 4 * TOKENS.numel() * 8 * 4 * (2 * 32 + 64)
    assert plain - selective >= normed_and_activated
    assert full < plain / 5


@pytest.mark.parametrize(("pp", "chunks"), [(1, 1), (2, 1), (3, 1), (4, 2), (8, 1), (5, 3), (16, 4)])
def test_stages_cost_about_the_same_counting_the_output_layer(pp, chunks):
    stages = split_layers(LLAMA_8B, 8192, pp, chunks)
    assert [layer for stage in stages for layer in stage] == list(range(32))
    costs = [sum(map(len, stages[rank::pp])) * LLAMA_8B.layer_flops(8192) for rank in range(pp)]
    costs[-1] += LLAMA_8B.output_flops()
    assert max(costs) - min(costs) <= LLAMA_8B.layer_flops(8192)


def test_a_rank_of_16384_builds_only_its_shards():
    state = ParallelState.unconnected(ParallelConfig(tp=16, pp=8), 16384, 16383, torch.device("meta"))
    assert (state.pp.rank, state.dp.rank, state.tp.rank) == (7, 127, 15)
    shards = GPT(LLAMA_8B, state).sharded_state_dict()
    assert "embedding.weight" not in shards and "layers.27.mlp.up.weight" not in shards
    keys = shards["layers.31.attention.k.weight"]
    assert (tuple(keys.data.shape), tuple(keys.global_offset)) == ((128, 4096), (7 * 128, 0))
