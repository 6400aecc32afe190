"""Keeps bitsandbytes from downloading a CPU inference kernel while it is imported.

On a CPU with AVX512-BF16, bitsandbytes asks the `kernels` package to fetch a 4-bit kernel from the Hub, even if the run
is on a GPU, and prints a warning when that fails. The kernel serves only weights that are repacked for inference, which
cannot be trained. Without it, bitsandbytes runs such weights with the kernel in its own wheel.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace


@contextmanager
def without_kernel_download() -> Iterator[None]:
    """Stand in for the `kernels` package, installed or not, with one that offers no kernel."""
    stand_in = ModuleType("kernels")
    vars(stand_in)["get_kernel"] = _no_kernel
    imported = {}
    if "kernels" in sys.modules:
        imported["kernels"] = sys.modules["kernels"]
    sys.modules["kernels"] = stand_in
    try:
        yield
    finally:
        del sys.modules["kernels"]
        sys.modules.update(imported)


def _no_kernel(*args: object, **kwargs: object) -> SimpleNamespace:
    return SimpleNamespace(gemm_4bit_forward=None)  # None is how bitsandbytes itself records a missing kernel
