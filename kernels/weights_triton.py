"""`dequantize` as one Triton kernel for each format."""

import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels import weights
from fastmm.kernels.triton_common import rounded
from fastmm.kernels.weights import EightBit, Quantized
from fastmm.utils import gpu

BLOCK = 1024
INT8_STEP = tl.constexpr(weights.INT8_STEP)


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


def dequantize(out: Tensor, weight: Quantized) -> None:
    """Fill `out`, which is contiguous, with the weight's values."""
    if isinstance(weight, EightBit):
        by_rows = (len(out), triton.cdiv(out.shape[1], BLOCK))
        gpu.launch(eight_bit_kernel, by_rows, weight.values, weight.scales, out, out.shape[1], BLOCK)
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
    gpu.launch(four_bit_kernel, grid, *tensors, *sizes, enable_fp_fusion=False)
