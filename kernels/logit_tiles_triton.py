"""The two functions of `logit_tiles`, each as one Triton kernel that reads its tile once.

The matrix products stay with cuBLAS: Triton emits no tensor-core instructions for a T4.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels.logit_tiles import LogitTransform
from fastmm.kernels.triton_common import FLOOR, rounded, tanh
from fastmm.utils import gpu

BLOCK = 2048
WARPS = 8


@triton.jit
def _transform(raw: tl.tensor, inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logit `outer * tanh(inner * raw)`, without the tanh unless capped, and its slope."""
    value = raw.to(tl.float32) * inner
    slope = tl.full(raw.shape, 1.0, tl.float32)
    if CAPPED:
        value = tanh(value)
        slope = 1.0 - value * value
    logit = value * outer
    return tl.where(logit < FLOOR, FLOOR, logit), slope * (inner * outer)


@triton.jit
def accumulate_kernel(
    tile: tl.tensor,
    targets: tl.tensor,
    running: tl.tensor,
    columns: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row."""
    row = tl.program_id(0).to(tl.int64)
    tile += row * columns
    running += row * 4
    target = tl.load(targets + row)
    peak = tl.load(running)
    mass = tl.load(running + 1)
    moment = tl.load(running + 2)
    chosen = tl.load(running + 3)

    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < columns
        logit, _ = _transform(tl.load(tile + column, mask=inside, other=0.0), inner, outer, CAPPED)
        chosen += tl.sum(tl.where(inside & (column == target), logit, 0.0))
        logit = tl.where(inside, logit, FLOOR)
        new_peak = tl.maximum(peak, tl.max(logit))
        drop = peak - new_peak
        weight = tl.where(inside, tl.exp(logit - new_peak), 0.0)
        moment = tl.exp(drop) * (moment + drop * mass) + tl.sum(weight * (logit - new_peak))
        mass = tl.exp(drop) * mass + tl.sum(weight)
        peak = new_peak

    tl.store(running, peak)
    tl.store(running + 1, mass)
    tl.store(running + 2, moment)
    tl.store(running + 3, chosen)


@triton.jit
def differentiate_kernel(
    tile: tl.tensor,
    targets: tl.tensor,
    totals: tl.tensor,
    columns: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of a row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    tile += row * columns
    totals += row * 4
    entropy = tl.load(totals + 1)
    grad_logp = tl.load(totals + 2)
    grad_entropy = tl.load(totals + 3)

    logit, slope = _transform(tl.load(tile + column, mask=inside, other=0.0), inner, outer, CAPPED)
    logp = tl.where(inside, logit - tl.load(totals), 0.0)
    probability = tl.exp(logp)
    grad = tl.where(column == tl.load(targets + row), grad_logp, 0.0)
    grad -= probability * grad_logp + probability * (logp + entropy) * grad_entropy
    tl.store(tile + column, rounded(grad * slope, tile.dtype.element_ty), mask=inside)


def accumulate(tile: Tensor, targets: Tensor, running: Tensor, transform: LogitTransform) -> None:
    """Add a tile to the running state of an online softmax."""
    _launch(accumulate_kernel, (len(tile),), tile, targets, running, transform)


def differentiate(tile: Tensor, targets: Tensor, totals: Tensor, transform: LogitTransform) -> None:
    """Overwrite a tile with its gradient."""
    grid = (len(tile), triton.cdiv(tile.shape[1], BLOCK))
    _launch(differentiate_kernel, grid, tile, targets, totals, transform)


def _launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    tile: Tensor,
    targets: Tensor,
    state: Tensor,
    transform: LogitTransform,
) -> None:
    cap = transform.softcap or 1.0
    inner = transform.scale / cap
    outer = cap / transform.temperature
    capped = transform.softcap is not None
    gpu.launch(kernel, grid, tile, targets, state, tile.shape[1], inner, outer, capped, BLOCK, num_warps=WARPS)
