"""The functions of `layer_ops`, each as one Triton kernel. Their tensors are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels.layer_ops import MAX_ROW_LENGTH, Norm
from fastmm.kernels.triton_common import rounded, warps_for
from fastmm.utils import gpu

BLOCK = 1024


@triton.jit
def _activate(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope. Both are `gate * sigmoid(f(gate))`, since (1 + tanh u) / 2 is sigmoid(2u)."""
    inner = gate
    inner_slope = tl.full(gate.shape, 1.0, tl.float32)
    if GELU:
        inner = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)
        inner_slope = 1.5957691216057308 * (1.0 + 3 * 0.044715 * gate * gate)
    share = tl.sigmoid(inner)
    return gate * share, share + gate * share * (1.0 - share) * inner_slope


@triton.jit
def gate_kernel(gate_up: tl.tensor, out: tl.tensor, width: tl.int32, GELU: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program per block of a row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    gate_up += 2 * row * width + column
    active, _ = _activate(tl.load(gate_up, mask=inside, other=0.0).to(tl.float32), GELU)
    up = tl.load(gate_up + width, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, rounded(active * up, out.dtype.element_ty), mask=inside)


@triton.jit
def scaled_gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    width: tl.int32,
    max_length: tl.float32,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row, which fits in `BLOCK`."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < width
    gate_up += 2 * row * width
    active, _ = _activate(tl.load(gate_up + column, mask=inside, other=0.0).to(tl.float32), GELU)
    gated = active * tl.load(gate_up + width + column, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.sqrt(tl.sum(gated * gated)) / max_length, 1.0)
    tl.store(scales + row, scale)
    tl.store(out + row * width + column, rounded(gated * (1.0 / scale), out.dtype.element_ty), mask=inside)


@triton.jit
def gate_backward_kernel(
    gate_up: tl.tensor,
    grad: tl.tensor,
    scales: tl.tensor,
    grad_gate_up: tl.tensor,
    out: tl.tensor,
    width: tl.int32,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of a row. Unless `scales` is None, the forward divided each row by its scale."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    narrow, wide = row * width + column, 2 * row * width + column
    active, slope = _activate(tl.load(gate_up + wide, mask=inside, other=0.0).to(tl.float32), GELU)
    up = tl.load(gate_up + wide + width, mask=inside, other=0.0).to(tl.float32)
    upstream = tl.load(grad + narrow, mask=inside, other=0.0).to(tl.float32)
    gated = active * up
    if scales is not None:
        inverse = 1.0 / tl.load(scales + row)
        upstream *= inverse
        gated *= inverse
    tl.store(grad_gate_up + wide, rounded(upstream * up * slope, out.dtype.element_ty), mask=inside)
    tl.store(grad_gate_up + wide + width, rounded(upstream * active, out.dtype.element_ty), mask=inside)
    tl.store(out + narrow, rounded(gated, out.dtype.element_ty), mask=inside)


@triton.jit
def rms_norm_kernel(
    rows: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    width: tl.int32,
    offset: tl.float32,
    epsilon: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row, which fits in `BLOCK`. Unless `branch` is None it is added first, which gives `total`."""
    column = tl.arange(0, BLOCK)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(rows + at, mask=inside, other=0.0).to(tl.float32)
    if branch is not None:
        added = rounded(row + tl.load(branch + at, mask=inside, other=0.0).to(tl.float32), total.dtype.element_ty)
        tl.store(total + at, added, mask=inside)
        row = added.to(tl.float32)
    gain = offset + tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    result = row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * gain
    tl.store(out + at, rounded(result, out.dtype.element_ty), mask=inside)


@triton.jit
def rms_norm_backward_kernel(
    rows: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    width: tl.int32,
    offset: tl.float32,
    epsilon: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row, which fits in `BLOCK`."""
    column = tl.arange(0, BLOCK)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(rows + at, mask=inside, other=0.0).to(tl.float32)
    gain = offset + tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    grad_unit = tl.load(grad + at, mask=inside, other=0.0).to(tl.float32) * gain
    inverse = tl.rsqrt(tl.sum(row * row) / width + epsilon)
    unit = row * inverse
    result = inverse * (grad_unit - unit * (tl.sum(grad_unit * unit) / width))
    tl.store(out + at, rounded(result, out.dtype.element_ty), mask=inside)


def gate(gate_up: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`. `gate_up` is `(tokens, 2 * width)`, with the two side by side."""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    gpu.launch(gate_kernel, _grid_by_rows(out), gate_up, out, width, activation != "silu", BLOCK)
    return out


def gate_backward(gate_up: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the forward's result again."""
    return scaled_gate_backward(gate_up, grad, None, activation)


def scaled_gate(gate_up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return `activation(gate) * up` divided by its rows' scales, and those scales."""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    scales = gate_up.new_empty(len(gate_up), 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    arguments = (gate_up, out, scales, width, MAX_ROW_LENGTH, activation != "silu", block)
    gpu.launch(scaled_gate_kernel, (len(out),), *arguments, num_warps=warps_for(block))
    return out, scales


def scaled_gate_backward(
    gate_up: Tensor, grad: Tensor, scales: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    """Return what `gate_backward` does, for `scaled_gate`."""
    grad_gate_up = torch.empty_like(gate_up)
    out = torch.empty_like(grad)
    tensors = (gate_up, grad, scales, grad_gate_up, out)
    gpu.launch(gate_backward_kernel, _grid_by_rows(out), *tensors, out.shape[1], activation != "silu", BLOCK)
    return grad_gate_up, out


def rms_norm(rows: Tensor, norm: Norm) -> Tensor:
    """Normalise along the last axis."""
    out = torch.empty_like(rows, dtype=norm.dtype)
    _launch_by_rows(rms_norm_kernel, norm, rows, None, norm.weight, None, out)
    return out


def add_rms_norm(residual: Tensor, branch: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the sum, and the sum normalised."""
    if norm.dtype in (None, residual.dtype):
        total, out = residual.new_empty(2, *residual.shape)
    else:
        total, out = torch.empty_like(residual), torch.empty_like(residual, dtype=norm.dtype)
    _launch_by_rows(rms_norm_kernel, norm, residual, branch, norm.weight, total, out)
    return total, out


def rms_norm_backward(rows: Tensor, grad: Tensor, norm: Norm) -> Tensor:
    """Return the gradient of `rows`."""
    out = torch.empty_like(rows)
    _launch_by_rows(rms_norm_backward_kernel, norm, rows, norm.weight, grad, out)
    return out


def _launch_by_rows(kernel: triton.JITFunction, norm: Norm, rows: Tensor, *others: Tensor | None) -> None:
    width = rows.shape[-1]
    block = triton.next_power_of_2(width)
    grid = (rows.numel() // width,)
    gpu.launch(kernel, grid, rows, *others, width, norm.offset, norm.epsilon, block, num_warps=warps_for(block))


def _grid_by_rows(out: Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], BLOCK)
