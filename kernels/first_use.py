"""Trusting a Triton kernel on a device only after it has matched its PyTorch twin there."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastmm.notices import warn_once

Backend = TypeVar("Backend")


def problem_with(
    build: Callable[[], Backend], twin: Backend, run: Callable[[Backend], Sequence[Tensor]], tolerance: float
) -> str | None:
    """What is wrong with the back end that `build` returns, if anything. `tolerance` is relative."""
    with torch.no_grad():
        expected = run(twin)
        try:
            found = run(build())
        except Exception as error:  # noqa: BLE001 - Triton's import, C compiler, ptxas and driver share no error type
            return f"could not be built ({type(error).__name__}: {error})"
    pairs = ((ours.float(), theirs.float()) for ours, theirs in zip(found, expected, strict=True))
    return None if all((a - b).norm() <= tolerance * b.norm() for a, b in pairs) else "disagrees with PyTorch"


def rounding_tolerance(dtype: torch.dtype) -> float:
    return max(1e-4, 2 * torch.finfo(dtype).eps)


def announce(kernel: str, problem: str, device: torch.device, dtype: torch.dtype) -> None:
    warn_once(f"The Triton {kernel} kernel {problem} on {device} in {dtype}. Its slower PyTorch twin runs instead.")
