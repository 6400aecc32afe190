"""What several Triton kernels share."""

import triton
import triton.language as tl

from fastmm.kernels import logit_tiles

FLOOR = tl.constexpr(logit_tiles.FLOOR)


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to `dtype`, to nearest, ties to even. A GPU casts that way, but Triton's interpreter truncates to bf16."""
    if dtype == tl.bfloat16 and INTERPRETED:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:  # noqa: RET505 - Triton compiles whatever follows an `if`, even after a return
        return value.to(dtype)


INTERPRETED = tl.constexpr(not isinstance(rounded, triton.JITFunction))


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A matrix product that sums in fp32, and never uses TF32. The interpreter cannot multiply bf16."""
    if INTERPRETED:
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def tanh(value: tl.tensor) -> tl.tensor:
    """The hyperbolic tangent. Triton's own does not run in its interpreter."""
    decay = tl.exp(-2.0 * tl.abs(value))
    return tl.where(value < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay)


def warps_for(block: int) -> int:
    """Return the number of warps for a program that holds `block` elements."""
    return min(16, max(1, block // 256))
