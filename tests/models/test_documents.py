import pytest
import torch
import torch.nn.functional as F

from mpcore import GPT, ModelConfig, ParallelState
from mpcore.kernels.attention import causal_attention
from mpcore.kernels.documents import Documents
from tests.harness import GPT2, LLAMA


@pytest.mark.parametrize(("settings", "cp"), [(LLAMA, 1), (GPT2, 1), (LLAMA, 2), (GPT2, 2)])
def test_a_document_does_not_depend_on_what_is_packed_before_it(ranks, settings, cp):
    def logits(first_length, first_token):
        model = GPT(ModelConfig(**settings), ParallelState.create(cp=cp, device="cpu"))
        tokens = F.pad(torch.arange(5, 25), (first_length, 11 - first_length), value=first_token)[None]
        return model(tokens, document_starts=torch.arange(31)[None] == first_length).detach()

    def second_document(first_length, first_token):
        return torch.cat(ranks(cp, logits, first_length, first_token), dim=1)[:, first_length:][:, :20]

    assert torch.equal(second_document(9, 1), second_document(9, 2))
    torch.testing.assert_close(second_document(9, 1), second_document(0, 2), rtol=1e-5, atol=1e-5)


def packed(device="cpu"):
    starts = torch.zeros(2, 333, dtype=torch.bool, device=device)
    starts[:, 0] = starts[0, 1] = starts[0, 128] = starts[0, 300] = True
    generator = torch.Generator().manual_seed(0)
    return Documents(starts), [torch.randn(1, 666, n, 16, generator=generator).to(device) for n in (4, 2, 2)]


def test_the_block_mask_is_the_one_that_torch_builds():
    from torch.nn.attention.flex_attention import create_block_mask

    ours = packed()[0]._block_mask
    theirs = create_block_mask(ours.mask_mod, None, None, 666, 666, device="cpu")
    for name in ("kv_num_blocks", "full_kv_num_blocks", "q_num_blocks", "full_q_num_blocks"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert ours.full_kv_num_blocks.any()


def test_flex_attention_matches_a_document_at_a_time():
    """torch has its backward pass only on a GPU."""
    gpu = torch.cuda.is_available()
    documents, qkv = packed("cuda" if gpu else "cpu")
    plain = [x.cpu().requires_grad_() for x in qkv]
    expected = packed()[0].attend(causal_attention, *plain)
    actual = documents.attend_by_blocks(*(x.detach().requires_grad_(gpu) for x in qkv))
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-5)
    if gpu:
        inputs = [x.detach().requires_grad_() for x in qkv]
        gradients = torch.autograd.grad(documents.attend_by_blocks(*inputs).square().sum(), inputs)
        expected_gradients = torch.autograd.grad(expected.square().sum(), plain)
        torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4, check_device=False)
