"""A linear layer's frozen weight as it is stored, and its dequantisation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastmm.kernels.autotune import Arguments, kernel

INT8_STEP = 1 / 127


@dataclass(frozen=True)
class NestedScales:
    """Double quantisation: a block's scale is `code[byte] * scales[block // block_size] + offset`."""

    code: Tensor  # (256,)
    scales: Tensor
    block_size: int
    offset: Tensor  # ()


@dataclass(frozen=True)
class FourBit:
    """NF4 or FP4 as bitsandbytes stores it: weight i is `code[nibble i] * scale of block (i // block_size)`."""

    shape: tuple[int, int]  # (outputs, inputs)
    packed: Tensor  # uint8, the high nibble first
    code: Tensor  # (16,)
    scales: Tensor  # fp32, or bytes if `nested`
    block_size: int
    nested: NestedScales | None
    kind: str  # "nf4" or "fp4"

    @property
    def signature(self) -> Hashable:
        """What decides a kernel's branches and speed."""
        return self.kind, self.shape, self.block_size, self.nested and self.nested.block_size

    def __getitem__(self, first: slice) -> "FourBit":
        """Return the first outputs' weights."""
        outputs = min(first.stop, self.shape[0])
        count = outputs * self.shape[1]
        packed, scales = self.packed[: -(-count // 2)], self.scales[: -(-count // self.block_size)]
        return replace(self, shape=(outputs, self.shape[1]), packed=packed, scales=scales)


@dataclass(frozen=True)
class EightBit:
    """bitsandbytes' int8: a weight is `value * its row's scale / 127`."""

    shape: tuple[int, int]
    values: Tensor
    scales: Tensor

    @property
    def signature(self) -> Hashable:
        """What decides a kernel's branches and speed."""
        return "int8", self.shape

    def __getitem__(self, first: slice) -> "EightBit":
        """Return the first outputs' weights."""
        return EightBit((min(first.stop, self.shape[0]), self.shape[1]), self.values[first], self.scales[first])


@dataclass(frozen=True)
class Dense:
    """A weight that is not quantised."""

    shape: tuple[int, int]
    values: Tensor


Quantized = FourBit | EightBit
Weight = Quantized | Dense


def _is_bit_identical(args: Arguments, found: Sequence[Tensor]) -> bool:
    expected = torch.empty_like(args[0])
    dequantize.reference(expected, args[1])
    return torch.equal(found[0], expected)


@kernel("dequantisation", changes=["out"], per_token=["out", "weight"], verify=_is_bit_identical)
def dequantize(out: Tensor, weight: Quantized) -> None:
    """Fill `out`, which is contiguous. The arithmetic is bitsandbytes' own, in fp32, with one rounding at the end."""
    if isinstance(weight, EightBit):
        out.copy_((weight.values * weight.scales[:, None]).mul_(INT8_STEP))
        return
    scales = _block_scales(weight)
    # One look-up for each byte: its two fp32 values, side by side, are one 64-bit word.
    pairs = torch.cartesian_prod(weight.code, weight.code).contiguous().view(torch.int64)[:, 0]
    values = pairs.index_select(0, weight.packed.int()).view(torch.float32)

    flat = out.view(-1)
    in_full_blocks = len(flat) // weight.block_size * weight.block_size
    blocks = values[:in_full_blocks].view(-1, weight.block_size)
    torch.mul(blocks, scales[: len(blocks), None], out=flat[:in_full_blocks].view(-1, weight.block_size))
    if in_full_blocks < len(flat):
        flat[in_full_blocks:] = values[in_full_blocks : len(flat)] * scales[-1]


def dequantized(weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
    """Return the weights' values as one `(all outputs, inputs)` matrix. A lone dense weight is not copied."""
    first = weights[0]
    if len(weights) == 1 and isinstance(first, Dense):
        return first.values.to(dtype)
    sizes = [weight.shape[0] for weight in weights]
    stored = first.packed if isinstance(first, FourBit) else first.values
    stacked = stored.new_empty(sum(sizes), first.shape[1], dtype=dtype)
    for weight, part in zip(weights, stacked.split_with_sizes(sizes) if len(sizes) > 1 else [stacked], strict=True):
        if isinstance(weight, Dense):
            part.copy_(weight.values)
        else:
            dequantize(part, weight)
    return stacked


def _block_scales(weight: FourBit) -> Tensor:
    nested = weight.nested
    if nested is None:
        return weight.scales
    outer_scales = nested.scales.repeat_interleave(nested.block_size)[: len(weight.scales)]
    return nested.code[weight.scales.int()] * outer_scales + nested.offset
