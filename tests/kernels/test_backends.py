"""Transformer Engine and apex: through stand-ins everywhere, and themselves where they are installed beside a GPU."""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from mpcore.errors import ConfigError
from mpcore.kernels import Kernels
from mpcore.kernels.split import join
from tests.harness import AWKWARD, GPT2, LLAMA, MOE, Job, assert_matches, train
from tests.kernels import stand_ins
from tests.kernels.cases import DEVICE, adamw_case

BACKENDS = ["transformer_engine", "apex"]


@pytest.fixture
def install(monkeypatch):
    """Returns the stand-in's modules and its count of calls."""

    def forget():
        for backend in BACKENDS:
            sys.modules.pop(f"mpcore.kernels.backends.{backend}", None)

    def install(backend):
        modules = getattr(stand_ins, backend)(calls := Counter())
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        return modules, calls

    forget()
    yield install
    forget()


def assert_trains_as_native(job, backend):
    """To the rounding of bf16, which in FP8 tips some of the later roundings."""
    actual, native = train(replace(job, backend=backend)), train(job)
    assert actual["final"].keys() == native["final"].keys()
    torch.testing.assert_close(actual["losses"], native["losses"], rtol=1e-2, atol=0)
    for key, gradient in native["gradients"][0].items():
        assert (actual["gradients"][0][key] - gradient).norm() < (
            0.25 if job.precision == "fp8" else 0.05
        ) * gradient.norm()


@pytest.mark.parametrize("model", [AWKWARD, GPT2, MOE], ids=["llama", "gpt2", "experts"])
def test_apex_trains_as_native(install, model):
    _, calls = install("apex")
    job = Job(model | {"num_layers": 1}, steps=2)
    assert_matches(train(replace(job, backend="apex")), train(job))
    assert min(calls[name] for name in ("norm", "weight gradient", "adam")) > 4  # more than the start-up check's


def test_apex_keeps_fp32_main_parameters_under_bf16(install):
    install("apex")
    for apply in (0.0, 1.0):
        theirs, ours = (adamw_case(torch.bfloat16, 1000, apply) for _ in range(2))
        Kernels.select(DEVICE, backend="apex").adamw_(*theirs)
        Kernels().adamw_(*ours)
        torch.testing.assert_close([join(*theirs[:2]), *theirs[2:]], [join(*ours[:2]), *ours[2:]])


@pytest.mark.parametrize(("model", "precision"), [(AWKWARD, "bf16"), (LLAMA, "fp8")], ids=["bf16", "fp8"])
def test_transformer_engine_trains_as_native(install, model, precision):
    _, calls = install("transformer_engine")
    job = Job(model | {"num_layers": 1}, steps=1, dtype=torch.bfloat16, precision=precision)
    assert_trains_as_native(job, "transformer_engine")
    assert calls["attention"] > 1
    assert min(calls["gemm"], calls["accumulating gemm"]) > 1 if precision == "fp8" else len(calls) == 1


def test_transformer_engine_multiplies_as_native_at_any_size(install):
    """In fp32 the attention is not replaced."""
    install("transformer_engine")
    job = Job(AWKWARD | {"num_layers": 1}, steps=1, length=3, precision="fp8")
    assert_matches(
        train(replace(job, backend="transformer_engine")), train(job), 1e-2 if DEVICE.type == "cuda" else 1e-5
    )


def _no_accumulation(gemm, *args, **options):
    return gemm(*args, **options | {"accumulate": False})


def _no_gradient(norm, x, *rest):
    return norm(x, *rest).detach() + 0 * norm(x, *rest)


def _needs_cuda(*_):
    raise RuntimeError("needs CUDA")


@pytest.mark.parametrize(
    ("module", "name", "fault", "message"),
    [
        ("apex.normalization.fused_layer_norm", "fused_rms_norm_affine", lambda f, *a: f(*a[:3]), "rms_norm differs"),
        ("apex.normalization.fused_layer_norm", "fused_layer_norm_affine", _no_gradient, "layer_norm differs"),
        ("amp_C", "multi_tensor_adam", lambda f, *a: f(*a[:-2], 1, 0), "adamw differs"),
        ("fused_weight_gradient_mlp_cuda", "wgrad_gemm_accum_fp32", _needs_cuda, "gradient fails on .*needs CUDA"),
        ("transformer_engine.pytorch.cpp_extensions", "general_gemm", _no_accumulation, "add_scaled_mm differs"),
        (
            "transformer_engine.pytorch",
            "DotProductAttention",
            lambda *_, **__: lambda q, k, v: q.flatten(2) + 0 * (k + v).sum(),
            "attention differs",
        ),
    ],
)
def test_a_faulty_back_end_stops_the_run(install, module, name, fault, message):
    backend = "transformer_engine" if module.startswith("transformer_engine") else "apex"
    module = install(backend)[0][module]
    setattr(module, name, partial(fault, getattr(module, name)))
    with pytest.raises(ConfigError, match=f"train.backend={backend}: its .*{message}"):
        Kernels.select(DEVICE, precision="fp8", backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_missing_back_end_says_how_to_install_it(install, monkeypatch, backend):
    for name in install(backend)[0]:
        monkeypatch.setitem(sys.modules, name, None)
    Kernels.select(DEVICE, precision="fp8")
    with pytest.raises(ConfigError, match=r"cannot be imported .*pip install --no-build-isolation"):
        Kernels.select(DEVICE, backend=backend)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_real_library(backend, precision):
    if DEVICE.type != "cuda" or not find_spec(backend):
        pytest.skip(f"needs a GPU and {backend}")
    model = LLAMA | {"num_layers": 1, "head_size": 64}
    assert_trains_as_native(Job(model, steps=1, dtype=torch.bfloat16, precision=precision), backend)
