"""The functions of `layer_ops`, each as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels import layer_ops
from fastmm.kernels.layer_ops import EightBit, Weight
from fastmm.kernels.triton_rounding import rounded

BLOCK = 1024
WARPS = 4
INT8_STEP = tl.constexpr(layer_ops.INT8_STEP)


@triton.jit
def four_bit_kernel(
    packed: tl.tensor,
    code: tl.tensor,
    scales: tl.tensor,
    scale_code: tl.tensor,
    outer_scales: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    SIZE: tl.constexpr,
    OUTER_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Both levels of a double quantisation at once; `OUTER_SIZE` is 0 without one. A program takes `BLOCK` bytes."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    at = first + tl.arange(0, BLOCK)
    inside = 2 * at < count
    block = at // (SIZE // 2)
    scale = tl.load(scales + block, mask=inside, other=0)
    if OUTER_SIZE > 0:
        outer = tl.load(outer_scales + block // OUTER_SIZE, mask=inside, other=0.0)
        scale = tl.load(scale_code + scale.to(tl.int32)) * outer + tl.load(offset)
    byte = tl.load(packed + at, mask=inside, other=0).to(tl.int32)
    values = tl.interleave(tl.load(code + (byte >> 4)) * scale, tl.load(code + (byte & 15)) * scale)
    place = 2 * first + tl.arange(0, 2 * BLOCK)
    tl.store(out + place, rounded(values, out.dtype.element_ty), mask=place < count)


@triton.jit
def eight_bit_kernel(
    values: tl.tensor, scales: tl.tensor, out: tl.tensor, width: tl.int32, BLOCK: tl.constexpr
) -> None:
    """One program per block of a row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + row * width + column, mask=column < width, other=0).to(tl.float32)
    value = value * tl.load(scales + row) * INT8_STEP
    tl.store(out + row * width + column, rounded(value, out.dtype.element_ty), mask=column < width)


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
def gate_backward_kernel(
    gate_up: tl.tensor,
    grad: tl.tensor,
    grad_gate_up: tl.tensor,
    out: tl.tensor,
    width: tl.int32,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of a row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    narrow, wide = row * width + column, 2 * row * width + column
    active, slope = _activate(tl.load(gate_up + wide, mask=inside, other=0.0).to(tl.float32), GELU)
    up = tl.load(gate_up + wide + width, mask=inside, other=0.0).to(tl.float32)
    upstream = tl.load(grad + narrow, mask=inside, other=0.0).to(tl.float32)
    tl.store(grad_gate_up + wide, rounded(upstream * up * slope, out.dtype.element_ty), mask=inside)
    tl.store(grad_gate_up + wide + width, rounded(upstream * active, out.dtype.element_ty), mask=inside)
    tl.store(out + narrow, rounded(active * up, out.dtype.element_ty), mask=inside)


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


def dequantize(weight: Weight, out: Tensor) -> None:
    """Fill `out`, which is contiguous, with the weight's values."""
    if isinstance(weight, EightBit):
        _launch(eight_bit_kernel, _grid_by_rows(out), weight.values, weight.scales, out, out.shape[1], BLOCK)
        return
    outer_tensors = (weight.scales, weight.scales, weight.scales)  # placeholders, which the kernel does not read
    outer_size = 0
    if weight.nested is not None:
        outer_tensors = (weight.nested.code, weight.nested.scales, weight.nested.offset)
        outer_size = weight.nested.block_size
    grid = (triton.cdiv(out.numel(), 2 * BLOCK),)
    tensors = (weight.packed, weight.code, weight.scales, *outer_tensors, out)
    sizes = (out.numel(), weight.block_size, outer_size, BLOCK)
    # A fused multiply-add would round the scales differently from bitsandbytes.
    _launch(four_bit_kernel, grid, *tensors, *sizes, enable_fp_fusion=False)


def gate(gate_up: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`. `gate_up` is `(tokens, 2 * width)`, with the two side by side."""
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    _launch(gate_kernel, _grid_by_rows(out), gate_up, out, width, activation != "silu", BLOCK)
    return out


def gate_backward(gate_up: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the forward's result again."""
    grad_gate_up = torch.empty_like(gate_up)
    out = torch.empty_like(grad)
    tensors = (gate_up, grad, grad_gate_up, out)
    _launch(gate_backward_kernel, _grid_by_rows(out), *tensors, out.shape[1], activation != "silu", BLOCK)
    return grad_gate_up, out


def rms_norm_backward(rows: Tensor, weight: Tensor, grad: Tensor, offset: float, epsilon: float) -> Tensor:
    """Return the gradient of `rows` under `rows / rms(rows) * (offset + weight)`."""
    out = torch.empty_like(rows)
    width = rows.shape[1]
    block = triton.next_power_of_2(width)
    arguments = (rows, weight, grad, out, width, offset, epsilon, block)
    _launch(rms_norm_backward_kernel, (len(rows),), *arguments, num_warps=warps_for(block))
    return out


def warps_for(block: int) -> int:
    """Return the number of warps for a program that holds `block` elements."""
    return min(16, max(1, block // 256))


def _grid_by_rows(out: Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], BLOCK)


def _launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], first: Tensor, *others: Tensor | float, **options: int
) -> None:
    options.setdefault("num_warps", WARPS)
    with torch.cuda.device_of(first):  # Triton launches on the current device, which need not be the tensors'
        kernel[grid](first, *others, **options)
