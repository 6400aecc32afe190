"""The elementwise work of a quantised layer, in PyTorch: the CPU path, and the oracle for `layer_ops_triton`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

INT8_STEP = 1 / 127
ACTIVATIONS = {"silu": silu, "gelu_tanh": lambda gate: gelu(gate, approximate="tanh")}


@dataclass(frozen=True)
class CodedScales:
    """Double quantisation: a block's scale is `code[byte] * scales[block // size] + offset`."""

    code: Tensor  # (256,)
    scales: Tensor
    size: int
    offset: Tensor  # ()


@dataclass(frozen=True)
class FourBit:
    """NF4 or FP4 as bitsandbytes stores it: weight i is `code[nibble i] * scale of block (i // size)`."""

    shape: tuple[int, int]  # (outputs, inputs)
    packed: Tensor  # uint8, the high nibble first
    code: Tensor  # (16,)
    scales: Tensor  # fp32, or bytes if `coded`
    size: int
    coded: CodedScales | None


@dataclass(frozen=True)
class EightBit:
    """bitsandbytes' int8: a weight is `value * its row's scale / 127`."""

    shape: tuple[int, int]
    values: Tensor
    scales: Tensor


Weight = FourBit | EightBit


def dequantize(weight: Weight, out: Tensor) -> None:
    """Fill `out`, which is contiguous. The arithmetic is bitsandbytes' own, in fp32, with one rounding at the end."""
    if isinstance(weight, EightBit):
        out.copy_((weight.values * weight.scales[:, None]).mul_(INT8_STEP))
        return
    scales = weight.scales
    if coded := weight.coded:
        scales = coded.code[scales.int()] * coded.scales.repeat_interleave(coded.size)[: len(scales)] + coded.offset
    # One look-up for each byte: its two fp32 values, side by side, are one 64-bit word.
    pairs = torch.cartesian_prod(weight.code, weight.code).contiguous().view(torch.int64)[:, 0]
    values = pairs.index_select(0, weight.packed.int()).view(torch.float32)
    whole, flat = out.numel() // weight.size * weight.size, out.view(-1)
    blocks = values[:whole].view(-1, weight.size)
    torch.mul(blocks, scales[: len(blocks), None], out=flat[:whole].view(-1, weight.size))
    if whole < len(flat):
        flat[whole:] = values[whole : len(flat)] * scales[-1]


def gate(both: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, from `(tokens, 2 * width)`: the two side by side."""
    gates, ups = both.float().chunk(2, 1)
    return (ACTIVATIONS[activation](gates) * ups).to(both.dtype)


def gate_backward(both: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradient of `both`, and the forward's result again, so that it need not be kept."""
    gates, ups = both.float().chunk(2, 1)
    active, upstream = ACTIVATIONS[activation](gates), grad.float()
    if activation == "silu":
        grad_gates = torch.ops.aten.silu_backward(upstream * ups, gates)
    else:
        grad_gates = torch.ops.aten.gelu_backward(upstream * ups, gates, approximate="tanh")
    return torch.cat([grad_gates, upstream * active], 1).to(both.dtype), (active * ups).to(both.dtype)


def rms_norm_backward(rows: Tensor, weight: Tensor, grad: Tensor, offset: float, epsilon: float) -> Tensor:
    """The gradient of `rows` under `rows / rms(rows) * (offset + weight)`."""
    inverse = (rows.float().square().mean(1, keepdim=True) + epsilon).rsqrt()
    unit, pulled = rows * inverse, grad * (offset + weight.float())
    return (inverse * (pulled - unit * (pulled * unit).mean(1, keepdim=True))).to(rows.dtype)
