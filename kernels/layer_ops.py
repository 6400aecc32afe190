"""The small operators of a decoder layer: the gated activation, and the RMS norm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from fastmm.kernels.autotune import kernel

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}
# Rows are scaled down to this L2 norm before an fp16 product, which then cannot overflow for weight norms under 1,023.
MAX_ROW_LENGTH = 64.0


@dataclass(frozen=True)
class Norm:
    """An RMS norm: `x / sqrt(mean(x ** 2) + epsilon) * (offset + weight)`. Gemma's offset is 1."""

    weight: Tensor
    offset: float
    epsilon: float
    dtype: torch.dtype | None = None  # of the result, if not the input's


def row_scales(x: Tensor) -> Tensor:
    """Return the fp32 `(..., 1)` divisors that bring each row's length down to `MAX_ROW_LENGTH`. None is below 1."""
    lengths = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32)
    return lengths.div_(MAX_ROW_LENGTH).clamp_(min=1.0)


def scale_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` divided by its `row_scales`, in 16 bits, and those scales. It is not differentiable."""
    scales = row_scales(x)
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float16
    return torch.div(x, scales, out=torch.empty_like(x, dtype=dtype)), scales


@kernel("gated activation", per_token=["gate_up"])
def gate(gate_up: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`. `gate_up` is `(tokens, 2 * width)`, with the two side by side."""
    gates, ups = gate_up.float().chunk(2, 1)
    return ACTIVATIONS[activation](gates).mul_(ups).to(gate_up.dtype)


@kernel("scaled gated activation", per_token=["gate_up"])
def scaled_gate(gate_up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return `activation(gate) * up` divided by its `row_scales`, so that it fits in fp16, and those scales."""
    gated = gate.reference(gate_up.float(), activation)
    scales = row_scales(gated)
    return gated.div_(scales).to(gate_up.dtype), scales


@kernel("gated activation's backward", per_token=["gate_up", "grad"])
def gate_backward(gate_up: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the forward's result again, so that it need not be saved."""
    return _gate_backward(gate_up, grad, None, activation)


@kernel("scaled gated activation's backward", per_token=["gate_up", "grad", "scales"])
def scaled_gate_backward(gate_up: Tensor, grad: Tensor, scales: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return what `gate_backward` does, for `scaled_gate`. Its scales count as constants."""
    return _gate_backward(gate_up, grad, scales, activation)


def _gate_backward(gate_up: Tensor, grad: Tensor, scales: Tensor | None, activation: str) -> tuple[Tensor, Tensor]:
    gates, ups = gate_up.float().chunk(2, 1)
    activated = ACTIVATIONS[activation](gates)
    upstream = grad.float()
    gated = activated * ups
    if scales is not None:
        upstream, gated = upstream / scales, gated / scales
    if activation == "silu":
        grad_gates = torch.ops.aten.silu_backward(upstream * ups, gates)
    else:
        grad_gates = torch.ops.aten.gelu_backward(upstream * ups, gates, approximate="tanh")
    grad_gate_up = torch.cat([grad_gates, upstream * activated], 1)
    return grad_gate_up.to(gate_up.dtype), gated.to(gate_up.dtype)


@kernel("RMS norm", per_token=["rows"])
def rms_norm(rows: Tensor, norm: Norm) -> Tensor:
    """Normalise along the last axis."""
    gain = norm.weight.float() + norm.offset if norm.offset else norm.weight.float()
    return torch.rms_norm(rows.float(), gain.shape, gain, norm.epsilon).to(norm.dtype or rows.dtype)


@kernel("residual add and RMS norm", per_token=["residual", "branch"])
def add_rms_norm(residual: Tensor, branch: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the sum, in the residual's dtype, and the sum normalised."""
    total = (residual + branch).to(residual.dtype)
    return total, rms_norm.reference(total, norm)


@kernel("RMS norm's backward", per_token=["rows", "grad"])
def rms_norm_backward(rows: Tensor, grad: Tensor, norm: Norm) -> Tensor:
    """Return the gradient of `rows`."""
    inverse_rms = (rows.float().square().mean(1, keepdim=True) + norm.epsilon).rsqrt()
    normalised = rows * inverse_rms
    grad_normalised = grad * (norm.offset + norm.weight.float())
    along_row = (grad_normalised * normalised).mean(1, keepdim=True)
    return (inverse_rms * (grad_normalised - normalised * along_row)).to(rows.dtype)
