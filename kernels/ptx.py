"""The instructions of NVIDIA's PTX that Triton does not emit by itself, for kernels that are written lane by lane.

In such a kernel the last axis of every tensor is the program's threads, and any other axis is one thread's registers.
Triton's interpreter runs no PTX, so each instruction has a fallback that computes the same without it.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from fastmm.kernels.triton_common import INTERPRETED

_LOAD_128 = tl.constexpr(
    "{ .reg .pred wanted; setp.ne.b32 wanted, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    " @wanted ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4]; }"
)
_PREFETCH = tl.constexpr(
    "{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
)
_MMA = "mma.sync.aligned.m16n8k8.row.col.f32.TYPE.TYPE.f32 {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
_MMA_FP16 = tl.constexpr(_MMA.replace("TYPE", "f16"))
_MMA_BF16 = tl.constexpr(_MMA.replace("TYPE", "bf16"))


@triton.jit
def load(pointer: tl.tensor) -> tl.tensor:
    """Load a byte as an int32, or an fp32 value. `tl.load` would be free to hand the elements to other threads."""
    if INTERPRETED:
        value = tl.load(pointer)
        value = value.to(tl.int32) if pointer.dtype.element_ty == tl.uint8 else value
    elif pointer.dtype.element_ty == tl.uint8:
        value = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [pointer], tl.int32, True, 1)
    else:
        value = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [pointer], tl.float32, True, 1)
    return value


@triton.jit
def load_128(pointer: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load the four 32-bit words at an address that is a multiple of 16, or give zeros where `mask` is false."""
    if INTERPRETED:
        words = pointer.to(tl.pointer_type(tl.int32))[:, :, None] + tl.arange(0, 4)
        pairs = tl.load(words, mask=mask[:, :, None], other=0)
        even, odd = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1], 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
    else:
        first, second, third, fourth = tl.inline_asm_elementwise(
            _LOAD_128,
            "=&r,=&r,=&r,=&r,l,r",
            [pointer, mask.to(tl.int32)],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            True,
            1,
        )
    return first, second, third, fourth


@triton.jit
def prefetch(pointer: tl.tensor, mask: tl.tensor) -> None:
    """Have memory that will soon be loaded brought into the L2 cache, without waiting for it."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointer, mask.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Pick four of the eight bytes of two words. The selector's four lowest nibbles, each below 8, say which."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@triton.jit
def multiply_add(
    upper: tl.tensor,
    lower: tl.tensor,
    right: tl.tensor,
    c0: tl.tensor,
    c1: tl.tensor,
    c2: tl.tensor,
    c3: tl.tensor,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add a (16, 8) matrix times an (8, 8) one to fp32 sums, on the tensor cores. A warp's lanes share the matrices.

    Lane `4 * g + t` holds two 16-bit values in each word: columns `2t` and `2t + 1` of the left matrix, of row `g` in
    `upper` and of row `g + 8` in `lower`, and those rows of the right matrix's column `g`. Its sums are columns `2t`
    and `2t + 1` of row `g`, and then of row `g + 8`.
    """
    return tl.inline_asm_elementwise(
        _MMA_FP16 if dtype == tl.float16 else _MMA_BF16,
        "=f,=f,=f,=f,r,r,r,f,f,f,f",
        [upper, lower, right, c0, c1, c2, c3],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )


def _permute_in_numpy(low: tl.tensor, high: tl.tensor, selector: tl.tensor | int) -> tl.tensor:
    table = _bits(low) | _bits(high) << np.uint64(32)
    places = _bits(selector)[..., None] >> np.arange(0, 16, 4, dtype=np.uint64) & np.uint64(7)
    picked = (table[..., None] >> places * np.uint64(8)).astype(np.uint8)
    return _tensor_like(low, picked.view(np.int32)[..., 0])


def _multiply_add_in_numpy(
    upper: tl.tensor, lower: tl.tensor, right: tl.tensor, *sums_and_dtype: Any
) -> tuple[tl.tensor, ...]:
    *sums, dtype = sums_and_dtype

    def matrices(words: tl.tensor) -> np.ndarray:
        halves = np.ascontiguousarray(words.handle.data).view(np.uint16).reshape(len(words.handle.data), -1, 8, 8)
        return halves.view(np.float16).astype(np.float32) if dtype == tl.float16 else _widened_bf16(halves)

    products = [
        (matrices(left) @ matrices(right).swapaxes(2, 3)).reshape(*sums[0].handle.data.shape, 2)
        for left in (upper, lower)
    ]
    terms = [product[..., column] for product in products for column in (0, 1)]
    c0, c1, c2, c3 = (_tensor_like(held, held.handle.data + term) for held, term in zip(sums, terms, strict=True))
    return c0, c1, c2, c3


def _widened_bf16(halves: np.ndarray) -> np.ndarray:
    return (halves.astype(np.uint32) << 16).view(np.float32)


def _bits(words: tl.tensor | int) -> np.ndarray:
    values = words.handle.data if isinstance(words, tl.tensor) else np.array(words)
    return values.astype(np.uint32).astype(np.uint64)


def _tensor_like(example: tl.tensor, values: np.ndarray) -> tl.tensor:
    return tl.tensor(type(example.handle)(values, example.dtype), example.type)


if INTERPRETED:
    permute, multiply_add = _permute_in_numpy, _multiply_add_in_numpy
