"""Each Triton kernel against its definition: on the GPU where there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from mpcore.kernels import Kernels
from mpcore.kernels.split import join
from tests.kernels.cases import ADAMW_SIZES, DEVICE, DIFFERENTIABLE, LOGIT_SIZES, adamw_case, logits_case, randn

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # numpy's, on the interpreter's masked lanes
FAST, DEFINED = Kernels.triton(), Kernels()
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def assert_close(actual, exact):
    """In bf16, two units in the last place: the interpreter truncates, and a norm's input is itself rounded."""
    tolerance = 2**-6 if actual.dtype == torch.bfloat16 else 1e-5
    typical = exact.float().nan_to_num(neginf=0).square().mean().sqrt().item()
    torch.testing.assert_close(actual.float(), exact.float(), rtol=tolerance, atol=tolerance * typical)


def outputs_and_gradients(function, arguments, dtype, compute):
    leaves = {
        index: value.to(compute, copy=True).requires_grad_()
        for index, value in enumerate(arguments)
        if isinstance(value, torch.Tensor) and (index == 0 or function.__name__ != "split_heads")
    }
    outputs = function(*(leaves.get(index, value) for index, value in enumerate(arguments)))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # Transposed, as the gradients that attention returns can be.
    upstream = [(i + randn(*out.mT.shape)).to(dtype).to(compute).mT for i, out in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, list(leaves.values()), upstream)]


@both_dtypes
@pytest.mark.parametrize(("name", "case", "sizes"), DIFFERENTIABLE, ids=[f"{n}{s}" for n, _, s in DIFFERENTIABLE])
def test_forward_and_backward(name, case, sizes, dtype):
    arguments = case(dtype, *sizes)
    fast = outputs_and_gradients(getattr(FAST, name), arguments, dtype, dtype)
    exact = outputs_and_gradients(getattr(DEFINED, name), arguments, dtype, torch.float32)
    for ours, theirs in zip(fast, exact, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, theirs)


@both_dtypes
@pytest.mark.parametrize("sizes", LOGIT_SIZES, ids=str)
def test_cross_entropy(sizes, dtype):
    logits, targets, width = logits_case(dtype, *sizes)
    statistics = DEFINED.logit_statistics(logits, targets, width)
    assert_close(FAST.logit_statistics(logits, targets, width), statistics)

    log_sum = torch.logaddexp(statistics[0], torch.ones_like(statistics[0]))  # other ranks have columns too
    scale = torch.arange(len(logits), device=DEVICE) / 3
    exact = logits.float().clone()
    DEFINED.logit_gradient_(exact, targets, width, log_sum, scale)
    FAST.logit_gradient_(logits, targets, width, log_sum, scale)
    assert_close(logits, exact)
    assert not logits[:, width:].any()


def test_a_nan_logit_gives_a_nan_loss():
    logits, targets, width = logits_case(torch.float32, 2, 5000, 5000)
    logits[1, 4500] = torch.nan
    assert FAST.logit_statistics(logits, targets, width)[0].isnan().tolist() == [False, True]


@both_dtypes
@pytest.mark.parametrize("size", ADAMW_SIZES)
def test_adamw(size, dtype):
    fast, exact = adamw_case(dtype, size), adamw_case(dtype, size)
    FAST.adamw_(*fast)
    DEFINED.adamw_(*exact)
    mains = [state[0] if state[1] is None else join(*state[:2]) for state in (fast, exact)]
    torch.testing.assert_close([mains[0], *fast[2:]], [mains[1], *exact[2:]], rtol=1e-6, atol=1e-6)


@both_dtypes
def test_adamw_skips(dtype):
    state = adamw_case(dtype, 100, apply=0.0)
    state[2].fill_(torch.nan)
    FAST.adamw_(*state)
    before = adamw_case(dtype, 100)
    torch.testing.assert_close([state[i] for i in (0, 1, 3, 4)], [before[i] for i in (0, 1, 3, 4)], rtol=0, atol=0)


def test_every_kernel_compiles_for_hopper(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {
        *("activation._forward", "activation._backward", "norm._forward", "norm._backward", "rope._split"),
        *(
            "cross_entropy._statistics",
            "cross_entropy._gradient",
            "adamw._adamw",
            "fp8_matmul._amax",
            "fp8_matmul._cast",
        ),
    }
