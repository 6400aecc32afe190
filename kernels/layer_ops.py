"""The elementwise operations of a quantised decoder layer, in PyTorch.

This is the CPU path, and the reference implementation for `layer_ops_triton`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

INT8_STEP = 1 / 127
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}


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


@dataclass(frozen=True)
class EightBit:
    """bitsandbytes' int8: a weight is `value * its row's scale / 127`."""

    shape: tuple[int, int]
    values: Tensor
    scales: Tensor


Weight = FourBit | EightBit


class LayerOps(Protocol):
    """The functions that this module and `layer_ops_triton` both have."""

    def dequantize(self, weight: Weight, out: Tensor) -> None: ...

    def gate(self, gate_up: Tensor, activation: str) -> Tensor: ...

    def gate_backward(self, gate_up: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]: ...

    def rms_norm_backward(
        self, rows: Tensor, weight: Tensor, grad: Tensor, offset: float, epsilon: float
    ) -> Tensor: ...


def dequantize(weight: Weight, out: Tensor) -> None:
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


def _block_scales(weight: FourBit) -> Tensor:
    nested = weight.nested
    if nested is None:
        return weight.scales
    outer_scales = nested.scales.repeat_interleave(nested.block_size)[: len(weight.scales)]
    return nested.code[weight.scales.int()] * outer_scales + nested.offset


def gate(gate_up: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`. `gate_up` is `(tokens, 2 * width)`, with the two side by side."""
    gates, ups = gate_up.float().chunk(2, 1)
    return (ACTIVATIONS[activation](gates) * ups).to(gate_up.dtype)


def gate_backward(gate_up: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the forward's result again, so that it need not be saved."""
    gates, ups = gate_up.float().chunk(2, 1)
    activated = ACTIVATIONS[activation](gates)
    upstream = grad.float()
    if activation == "silu":
        grad_gates = torch.ops.aten.silu_backward(upstream * ups, gates)
    else:
        grad_gates = torch.ops.aten.gelu_backward(upstream * ups, gates, approximate="tanh")
    grad_gate_up = torch.cat([grad_gates, upstream * activated], 1)
    return grad_gate_up.to(gate_up.dtype), (activated * ups).to(gate_up.dtype)


def rms_norm_backward(rows: Tensor, weight: Tensor, grad: Tensor, offset: float, epsilon: float) -> Tensor:
    """Return the gradient of `rows` under `rows / rms(rows) * (offset + weight)`."""
    inverse_rms = (rows.float().square().mean(1, keepdim=True) + epsilon).rsqrt()
    normalised = rows * inverse_rms
    grad_normalised = grad * (offset + weight.float())
    along_row = (grad_normalised * normalised).mean(1, keepdim=True)
    return (inverse_rms * (grad_normalised - normalised * along_row)).to(rows.dtype)
