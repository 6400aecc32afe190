"""Rounding for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to `dtype`, to nearest, ties to even. A GPU casts that way, but Triton's interpreter truncates to bf16."""
    if dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:  # noqa: RET505 - Triton compiles whatever follows an `if`, even after a return
        return value.to(dtype)
