"""One token of a gated delta net, the linear attention of Qwen3.5: a short convolution, and then the recurrence."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fastmm.kernels.autotune import kernel
from fastmm.kernels.layer_ops import Norm, rms_norm

UNIT_EPSILON = 1e-6  # added to the squared length of a query or key that is scaled to length 1


@dataclass(frozen=True)
class DeltaWeights:
    """A layer's parameters for its recurrence, and the norm of its output."""

    log_rate: Tensor  # (heads,): the state decays by `exp(-exp(log_rate) * softplus(decay + decay_bias))`
    decay_bias: Tensor
    norm: Norm


@kernel("convolution step", changes=["history"])
def convolution_step(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Push `(rows, channels)` into the `(rows, channels, taps)` latest inputs, convolve, and apply SiLU."""
    history.copy_(torch.cat([history[:, :, 1:], x[:, :, None].to(history.dtype)], 2))
    total = (history.float() * weight).sum(2)
    if bias is not None:
        total += bias
    return silu(total).to(x.dtype)


@kernel("delta rule step", changes=["state"])
def delta_step(mixed: Tensor, gates: Tensor, state: Tensor, weights: DeltaWeights) -> Tensor:
    """Update the `(rows, heads, key width, value width)` state, read it, and return `(rows, heads * value width)`.

    `mixed` holds each row's queries, keys and values side by side. Several heads may share a query and a key. `gates`
    holds the output's gate for each value, and then each head's strength of update and each head's decay.
    """
    rows, heads, key_width, value_width = state.shape
    all_values = heads * value_width
    queries_and_keys = mixed[:, :-all_values].float().view(rows, 2, -1, key_width)
    units = queries_and_keys * (queries_and_keys.square().sum(3, keepdim=True) + UNIT_EPSILON).rsqrt()
    query, key = units.repeat_interleave(heads // units.shape[2], 2).unbind(1)
    value = mixed[:, -all_values:].view(rows, heads, 1, value_width)
    output_gate, strength, decay = gates.float().split([all_values, heads, heads], 1)

    rate = weights.log_rate.float().exp() * softplus(decay + weights.decay_bias)
    updated = state.float() * rate.neg().exp()[:, :, None, None]
    correction = (value - key[:, :, None] @ updated) * strength.sigmoid()[:, :, None, None]
    state.copy_(updated.addcmul_(key[:, :, :, None], correction))
    output = (query[:, :, None] @ updated) * key_width**-0.5
    return (rms_norm.reference(output, weights.norm).view(rows, -1) * silu(output_gate)).to(mixed.dtype)
