"""Other libraries' kernels. Each file's `operations()` gives the entries of `Kernels` that it replaces."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from mpcore.errors import ConfigError

_INSTALL = {
    "transformer_engine": "install it with `pip install --no-build-isolation 'transformer_engine[pytorch]>=2.10'`",
    "apex": "in a clone of github.com/NVIDIA/apex, run `APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install "
    "--no-build-isolation .` (the package `apex` on PyPI is another project)",
}


def load(backend: str) -> dict[str, Callable[..., Any]]:
    if backend not in _INSTALL:
        raise ConfigError(f"train.backend must be native, {' or '.join(_INSTALL)}, not {backend!r}")
    try:
        module = import_module(f"{__name__}.{backend}")
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        raise ConfigError(f"train.backend={backend} cannot be imported ({error}); {_INSTALL[backend]}") from error
    return module.operations()
