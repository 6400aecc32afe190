"""Checking a Triton kernel against its PyTorch reference, the first time that it is used on a device."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastmm.notices import warn_once

Backend = TypeVar("Backend")


def find_problem(
    build: Callable[[], Backend], reference: Backend, run: Callable[[Backend], Sequence[Tensor]], tolerance: float
) -> str | None:
    """Say what is wrong with the backend that `build` returns, or return None if it matches `reference`.

    `run` computes some tensors with a backend, and `tolerance` bounds the relative error of each.
    """
    with torch.no_grad():
        expected_results = run(reference)
        try:
            found_results = run(build())
        except Exception as error:  # noqa: BLE001 - Triton's import, C compiler, ptxas and driver share no error type
            return f"could not be built ({type(error).__name__}: {error})"
    for found, expected in zip(found_results, expected_results, strict=True):
        difference = (found.float() - expected.float()).norm()
        if difference.isnan() or difference > tolerance * expected.float().norm():
            return "disagrees with PyTorch"
    return None


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding alone can cause in `dtype`."""
    return max(1e-4, 2 * torch.finfo(dtype).eps)


def warn_of_fallback(kernel: str, problem: str, device: torch.device, dtype: torch.dtype) -> None:
    """Tell the user that a kernel failed its check, and what runs in its place."""
    warn_once(f"The Triton {kernel} kernel {problem} on {device} in {dtype}. Its slower PyTorch version runs instead.")
