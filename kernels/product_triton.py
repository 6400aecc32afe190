"""`stacked_product` as one Triton kernel, which multiplies the weights as they are stored, on the tensor cores.

A T4 has time for 15 instructions while it reads one 4-bit weight, and Triton's `dot` uses none of its tensor cores. So
this kernel is written lane by lane, with the instructions of `ptx.py`. The rows of `x` are the left matrix, and eight
outputs the right one. Lane `4 * g + t` of a warp reads 32 bytes of output `g`, and the inputs that they multiply:

    output g    [ t = 0 ][ t = 1 ][ t = 2 ][ t = 3 ][ t = 0 ][ t = 1 ] ...
                 ------------- warp 0 -------------  ------- warp 1 ---

In 4 bits those are 64 weights with one scale. The lane scales the 16 values that a nibble can stand for, and looks its
weights up among them in registers, so they equal the dequantised weights to the bit.

The weights of a stack stay where they are. A table gives the kernel each one's addresses.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels import weights as stored
from fastmm.kernels.autotune import Unsupported
from fastmm.kernels.product import LowRank
from fastmm.kernels.ptx import load, load_128, multiply_add, permute, prefetch
from fastmm.kernels.triton_common import INTERPRETED, rounded
from fastmm.kernels.weights import Dense, EightBit, FourBit, Weight
from fastmm.utils import gpu

BLOCK_ROWS = tl.constexpr(16)  # of the tensor cores' left matrix
MAX_ROWS = 32  # each block of rows decodes the weights again, and a third would take a T4 longer than reading them
INT8_STEP = tl.constexpr(stored.INT8_STEP)
TILES = {4: 2, 8: 2, 16: 1}  # of eight outputs, in a program, by the bits of a weight
WARPS = 8
FEW_PROGRAMS = 64  # a smaller grid, such as that of LoRA's A, is bound by latency and gets twice the warps

# A weight's row in the table: where its outputs begin, how many it has, and its addresses.
FIRST_OUTPUT, OUTPUTS, VALUES, SCALES, CODE, SCALE_CODE, OUTER_SCALES, OFFSET, FIELDS = map(tl.constexpr, range(9))


@triton.jit
def _address(entry: tl.tensor, FIELD: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(entry + FIELD).to(tl.pointer_type(dtype))


@triton.jit
def _pair(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Two fp32 values in 16 bits each, as one word."""
    low = rounded(first, dtype).to(tl.uint16, bitcast=True).to(tl.int32)
    return low | rounded(second, dtype).to(tl.uint16, bitcast=True).to(tl.int32) << 16


@triton.jit
def _four_entries(code: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Four values of the code, scaled and in 16 bits: a word of their low bytes, and a word of their high bytes."""
    first, second, third, fourth = load_128(code, tl.full(code.shape, 1, tl.int1))
    front = _pair(first.to(tl.float32, bitcast=True) * scale, second.to(tl.float32, bitcast=True) * scale, dtype)
    back = _pair(third.to(tl.float32, bitcast=True) * scale, fourth.to(tl.float32, bitcast=True) * scale, dtype)
    return permute(front, back, 0x6420), permute(front, back, 0x7531)


@triton.jit
def _look_up(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor, places: tl.tensor, halves: tl.tensor
) -> tl.tensor:
    """Four of a table's 16 bytes. `permute` reaches only eight, so it picks from each half, and then between them."""
    return permute(permute(first, second, places), permute(third, fourth, places), halves)


@triton.jit
def _pick(index: tl.constexpr, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return first if index == 0 else second if index == 1 else third if index == 2 else fourth


@triton.jit
def _prefetch_weights(
    values: tl.tensor,
    scale_bytes: tl.tensor,
    output_start: tl.tensor,
    column: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    OUTER_SIZE: tl.constexpr,
) -> None:
    """Ask for each lane's weights from `column` on, and for their scale."""
    if not INTERPRETED:
        index = (output_start + column).to(tl.uint32)
        prefetch(values + index // (32 // BITS), column < inputs)
        if BITS == 4:
            prefetch(scale_bytes + index // SIZE * (1 if OUTER_SIZE > 0 else 4), column < inputs)


@triton.jit
def _two_int8(word: tl.tensor, FIRST: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Two bytes of a word as 16-bit floats. A byte that is put under the exponent of 2 ** 23 needs no conversion."""
    unsigned = word ^ -0x7F7F7F80  # 0x80 in each byte, which adds 128 to it
    low = permute(unsigned, 0x4B000000, 0x7650 + FIRST).to(tl.float32, bitcast=True)
    high = permute(unsigned, 0x4B000000, 0x7651 + FIRST).to(tl.float32, bitcast=True)
    return _pair(low - 8388736.0, high - 8388736.0, dtype)  # 2 ** 23 + 128


@triton.jit
def _add_eight(
    inputs: tl.tensor,
    stride: tl.tensor,
    has_upper: tl.tensor,
    has_lower: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    w3: tl.tensor,
    c0: tl.tensor,
    c1: tl.tensor,
    c2: tl.tensor,
    c3: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Add the products of each lane's next eight weights, which are four pairs, to the sums."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    u0, u1, u2, u3 = load_128(inputs, has_upper)
    l0, l1, l2, l3 = load_128(inputs + 8 * stride, has_lower)
    c0, c1, c2, c3 = multiply_add(u0, l0, w0, c0, c1, c2, c3, dtype)
    c0, c1, c2, c3 = multiply_add(u1, l1, w1, c0, c1, c2, c3, dtype)
    c0, c1, c2, c3 = multiply_add(u2, l2, w2, c0, c1, c2, c3, dtype)
    return multiply_add(u3, l3, w3, c0, c1, c2, c3, dtype)


@triton.jit
def _products(
    x: tl.tensor,
    entry: tl.tensor,
    first_output: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    OUTER_SIZE: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """The `(TILES, 128)` products of 16 rows and `8 * TILES` outputs, with each lane's four sums side by side."""
    dtype: tl.constexpr = x.dtype.element_ty
    SPAN: tl.constexpr = 256 // BITS  # the weights in a lane's 32 bytes
    STEP: tl.constexpr = 4 * WARPS * SPAN
    thread = tl.arange(0, 32 * WARPS)[None, :]
    line = thread // 4 % 8
    lane_start = (thread // 32 * 4 + thread % 4) * SPAN
    output = first_output + 8 * tl.arange(0, TILES)[:, None] + line
    output_start = tl.minimum(output, tl.load(entry + OUTPUTS).to(tl.int32) - 1) * inputs
    values = _address(entry, VALUES, tl.int32)
    code = _address(entry, CODE, tl.float32) + 0 * thread
    scale_bytes, scale_code = _address(entry, SCALES, tl.uint8), _address(entry, SCALE_CODE, tl.float32)
    factors = _address(entry, OUTER_SCALES if OUTER_SIZE > 0 else SCALES, tl.float32)
    if OUTER_SIZE > 0:
        offset = tl.load(_address(entry, OFFSET, tl.float32))

    # The compiler puts each load just before its use, where a miss would stall the lane. So they are asked for early.
    for turn in tl.static_range(2):
        _prefetch_weights(values, scale_bytes, output_start, lane_start + turn * STEP, inputs, BITS, SIZE, OUTER_SIZE)
    c0 = tl.zeros((TILES, 32 * WARPS), tl.float32)
    c1, c2, c3 = c0, c0, c0
    for start in range(0, inputs, STEP):
        column = start + lane_start
        inside = column < inputs
        index = (output_start + tl.where(inside, column, 0)).to(tl.uint32)  # of the lane's first weight
        words = values + index // (32 // BITS)
        _prefetch_weights(values, scale_bytes, output_start, column + 2 * STEP, inputs, BITS, SIZE, OUTER_SIZE)
        own_inputs = x + line * inputs + column
        has_upper, has_lower = inside & (line < rows), inside & (line + 8 < rows)
        if OUTER_SIZE > 0:
            scale = load(scale_code + load(scale_bytes + index // SIZE))
            scale = scale * load(factors + index // (SIZE * OUTER_SIZE)) + offset
        elif BITS == 4:
            scale = load(factors + index // SIZE)
        if BITS == 4:
            low0, high0 = _four_entries(code, scale, dtype)
            low1, high1 = _four_entries(code + 4, scale, dtype)
            low2, high2 = _four_entries(code + 8, scale, dtype)
            low3, high3 = _four_entries(code + 12, scale, dtype)

        for half in tl.static_range(2):
            q0, q1, q2, q3 = load_128(words + 4 * half, inside)
            for eighth in tl.static_range(SPAN // 16):
                if BITS == 4:
                    word = _pick(eighth, q0, q1, q2, q3)
                    places = word & 0x77777777
                    halves = word >> 1 & 0x44444444 | 0x32103210
                    # A byte's high nibble is the earlier weight.
                    low = _look_up(low0, low1, low2, low3, places, halves)
                    high = _look_up(high0, high1, high2, high3, places, halves)
                    w0, w1 = permute(low, high, 0x4051), permute(low, high, 0x6273)
                    low = _look_up(low0, low1, low2, low3, places >> 16, halves >> 16)
                    high = _look_up(high0, high1, high2, high3, places >> 16, halves >> 16)
                    w2, w3 = permute(low, high, 0x4051), permute(low, high, 0x6273)
                elif BITS == 8:
                    front, back = _pick(2 * eighth, q0, q1, q2, q3), _pick(2 * eighth + 1, q0, q1, q2, q3)
                    w0, w1 = _two_int8(front, 0, dtype), _two_int8(front, 2, dtype)
                    w2, w3 = _two_int8(back, 0, dtype), _two_int8(back, 2, dtype)
                else:
                    w0, w1, w2, w3 = q0, q1, q2, q3
                at = own_inputs + (SPAN // 2 * half + 8 * eighth)
                c0, c1, c2, c3 = _add_eight(at, inputs, has_upper, has_lower, w0, w1, w2, w3, c0, c1, c2, c3)

    by_warp = tl.reshape(tl.join(tl.join(c0, c2), tl.join(c1, c3)), (TILES, WARPS, 128))
    return tl.sum(by_warp, 1)


@triton.jit(do_not_specialize=["rows", "inputs", "all_outputs"])
def product_kernel(
    x: tl.tensor,
    table: tl.tensor,
    features: tl.tensor,
    up: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    inputs: tl.int32,
    all_outputs: tl.int32,
    RANK: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    OUTER_SIZE: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """One program for 16 rows and `8 * TILES` outputs of one weight. `features`, `gains` and `bias` may be None."""
    which, weights = tl.program_id(1), tl.num_programs(1)
    entry = table + which * FIELDS
    blocks = tl.cdiv(rows, BLOCK_ROWS)  # which are neighbours in the grid, so that the later ones read from the cache
    first_row = tl.program_id(0) % blocks * BLOCK_ROWS
    first_output = tl.program_id(0) // blocks * 8 * TILES
    outputs = tl.load(entry + OUTPUTS).to(tl.int32)
    if first_output >= outputs:  # the grid is as wide as the stack's largest weight
        return
    place = tl.arange(0, 128)[None, :]  # four sums of each lane, as `multiply_add` lays them out
    row = first_row + place // 16 + place // 2 % 2 * 8
    output = first_output + 8 * tl.arange(0, TILES)[:, None] + place // 4 % 4 * 2 + place % 2
    inside = (row < rows) & (output < outputs)
    in_stack = output + tl.load(entry + FIRST_OUTPUT).to(tl.int32)
    if features is not None:
        prefetch(up + in_stack * RANK, inside)

    x += first_row * inputs
    total = _products(x, entry, first_output, rows - first_row, inputs, BITS, SIZE, OUTER_SIZE, TILES, WARPS)
    if BITS == 8:
        total *= tl.load(_address(entry, SCALES, tl.float32) + output, mask=inside, other=0.0) * INT8_STEP
    if features is not None:
        for first in range(0, RANK, 16):
            rank = first + tl.arange(0, 16)[None, None, :]
            own_features = features + (row * weights + which)[:, :, None] * RANK
            left = tl.load(own_features + rank, mask=(row < rows)[:, :, None] & (rank < RANK), other=0.0)
            right = tl.load(up + in_stack[:, :, None] * RANK + rank, mask=inside[:, :, None] & (rank < RANK), other=0.0)
            total += tl.sum(left.to(tl.float32) * right.to(tl.float32), 2)
    if gains is not None:
        total *= tl.load(gains + in_stack, mask=inside, other=0.0)
    if bias is not None:
        total += tl.load(bias + in_stack, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * all_outputs + in_stack, rounded(total, out.dtype.element_ty), mask=inside)


def stacked_product(
    x: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None,
    low_rank: LowRank | None,
    gains: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply contiguous `(rows, inputs)` by each weight, and return `(rows, all outputs)`."""
    rows, inputs = x.shape
    formats = {_format(weight, x.dtype) for weight in weights}
    if len(formats) > 1 or x.data_ptr() % 16 or not gpu.has_tensor_cores(x.device, x.dtype):
        raise Unsupported
    bits, size, outer_size = formats.pop()
    sizes = [weight.shape[0] for weight in weights]
    # A small stack takes as long as its launch. cuBLAS reads one large dense weight faster, if nothing is to be added.
    is_small = sum(sizes) < FEW_PROGRAMS * 8 * TILES[bits]
    is_for_cublas = bits == 16 and len(weights) == 1 and low_rank is None and dtype in (None, x.dtype)
    if not is_small and (rows > MAX_ROWS or is_for_cublas):
        raise Unsupported
    tiles, warps = TILES[bits], 2 * WARPS if is_small and bits == 16 else WARPS
    if INTERPRETED:  # where the time goes by the number of programs
        tiles, warps = 32, 2

    starts = list(accumulate(sizes, initial=0))
    entries = [(start, weight.shape[0], *_addresses(weight)) for start, weight in zip(starts, weights, strict=False)]
    features, up, rank = None, None, 0
    if low_rank is not None:
        features, up, rank = low_rank.features, low_rank.up, low_rank.up.shape[1]

    out = x.new_empty(rows, starts[-1], dtype=dtype)
    gpu.launch(
        product_kernel,
        (triton.cdiv(max(sizes), 8 * tiles) * triton.cdiv(rows, BLOCK_ROWS.value), len(weights)),
        *(x, _table(tuple(entries), x.device), features, up, gains, bias, out),
        *(rows, inputs, starts[-1]),
        *(rank, bits, size, outer_size, tiles, warps),
        num_warps=warps,
        num_stages=1,
        enable_fp_fusion=False,  # a fused multiply-add would round the scales differently from bitsandbytes
    )
    return out


def _format(weight: Weight, dtype: torch.dtype) -> tuple[int, int, int]:
    """Return the bits of a value, and the sizes of the two levels of blocks."""
    outputs, inputs = weight.shape
    if _addresses(weight)[0] % 16 or outputs * inputs >= 1 << 31:
        raise Unsupported
    if isinstance(weight, FourBit) and inputs % 64 == weight.block_size % 64 == 0:
        return 4, weight.block_size, weight.nested.block_size if weight.nested else 0
    if isinstance(weight, EightBit) and inputs % 32 == 0 and weight.values.is_contiguous():
        return 8, 0, 0
    is_dense = isinstance(weight, Dense) and weight.values.dtype == dtype and weight.values.is_contiguous()
    if is_dense and inputs % 16 == 0:
        return 16, 0, 0
    raise Unsupported


def _addresses(weight: Weight) -> list[int]:
    """Return the fields of the table from `VALUES` on."""
    if isinstance(weight, FourBit):
        tensors = [weight.packed, weight.scales, weight.code]
        if weight.nested:
            tensors += [weight.nested.code, weight.nested.scales, weight.nested.offset]
    elif isinstance(weight, EightBit):
        tensors = [weight.values, weight.scales]
    else:
        tensors = [weight.values]
    return [tensor.data_ptr() for tensor in tensors] + [0] * (6 - len(tensors))


@cache  # a CUDA graph goes on reading it, so it is never dropped
def _table(entries: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(entries, dtype=torch.int64, device=device)
