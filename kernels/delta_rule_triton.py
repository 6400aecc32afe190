"""The two functions of `delta_rule`, each as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from fastmm.kernels import delta_rule
from fastmm.kernels.autotune import Unsupported
from fastmm.kernels.delta_rule import DeltaWeights
from fastmm.kernels.triton_common import rounded
from fastmm.utils import gpu

BLOCK = 256
MAX_STATE = 128 * 128  # a head's state is held in registers
UNIT_EPSILON = tl.constexpr(delta_rule.UNIT_EPSILON)


@triton.jit
def convolution_kernel(
    x: tl.tensor,
    history: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_row: tl.int32,
    channels: tl.int32,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each block of a row's channels."""
    row = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    history += (row * channels + channel) * TAPS
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        if tap + 1 < TAPS:
            value = tl.load(history + tap + 1, mask=inside, other=0.0).to(tl.float32)
        else:
            value = tl.load(x + row * x_row + channel, mask=inside, other=0.0).to(tl.float32)
        tl.store(history + tap, rounded(value, history.dtype.element_ty), mask=inside)
        total += value * tl.load(weight + channel * TAPS + tap, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * channels + channel, rounded(total * tl.sigmoid(total), out.dtype.element_ty), mask=inside)


@triton.jit
def _unit(vector: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(vector, mask=inside, other=0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) + UNIT_EPSILON)


@triton.jit
def delta_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    state: tl.tensor,
    log_rate: tl.tensor,
    decay_bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    mixed_row: tl.int32,
    gates_row: tl.int32,
    scale: tl.float32,
    offset: tl.float32,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program for each head of a row. It reads and writes that head's state once."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    v = tl.arange(0, BLOCK_V)
    is_key = k < KEY_WIDTH
    is_value = v < VALUE_WIDTH
    mixed += row * mixed_row
    gates += row * gates_row
    key_head = head // (HEADS // KEY_HEADS)
    query = _unit(mixed + key_head * KEY_WIDTH + k, is_key) * scale
    key = _unit(mixed + (KEY_HEADS + key_head) * KEY_WIDTH + k, is_key)
    value = tl.load(mixed + 2 * KEY_HEADS * KEY_WIDTH + head * VALUE_WIDTH + v, mask=is_value, other=0.0)

    strength = tl.sigmoid(tl.load(gates + HEADS * VALUE_WIDTH + head).to(tl.float32))
    decay = tl.load(gates + HEADS * (VALUE_WIDTH + 1) + head).to(tl.float32) + tl.load(decay_bias + head).to(tl.float32)
    softplus = tl.maximum(decay, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(decay)))
    retained = tl.exp(-tl.exp(tl.load(log_rate + head).to(tl.float32)) * softplus)

    state += (row * HEADS + head).to(tl.int64) * (KEY_WIDTH * VALUE_WIDTH) + k[:, None] * VALUE_WIDTH + v[None, :]
    inside = is_key[:, None] & is_value[None, :]
    updated = tl.load(state, mask=inside, other=0.0).to(tl.float32) * retained
    correction = (value.to(tl.float32) - tl.sum(updated * key[:, None], 0)) * strength
    updated += key[:, None] * correction[None, :]
    tl.store(state, rounded(updated, state.dtype.element_ty), mask=inside)

    output = tl.sum(updated * query[:, None], 0)
    output *= tl.rsqrt(tl.sum(output * output) / VALUE_WIDTH + epsilon)
    output *= offset + tl.load(gain + v, mask=is_value, other=0.0).to(tl.float32)
    gate = tl.load(gates + head * VALUE_WIDTH + v, mask=is_value, other=0.0).to(tl.float32)
    output *= gate * tl.sigmoid(gate)
    tl.store(out + (row * HEADS + head) * VALUE_WIDTH + v, rounded(output, out.dtype.element_ty), mask=is_value)


def convolution_step(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Push `(rows, channels)` into the latest inputs, convolve each channel, and apply SiLU."""
    rows, channels, taps = history.shape
    out = x.new_empty(rows, channels)
    grid = (rows, triton.cdiv(channels, BLOCK))
    gpu.launch(convolution_kernel, grid, x, history, weight, bias, out, x.stride(0), channels, taps, BLOCK, num_warps=4)
    return out


def delta_step(mixed: Tensor, gates: Tensor, state: Tensor, weights: DeltaWeights) -> Tensor:
    """Update the state, read it, and return `(rows, heads * value width)`."""
    rows, heads, key_width, value_width = state.shape
    blocks = (triton.next_power_of_2(key_width), triton.next_power_of_2(value_width))
    if blocks[0] * blocks[1] > MAX_STATE:
        raise Unsupported
    key_heads = (mixed.shape[1] - heads * value_width) // (2 * key_width)
    out = mixed.new_empty(rows, heads * value_width)
    tensors = (mixed, gates, state, weights.log_rate, weights.decay_bias, weights.norm.weight, out)
    numbers = (mixed.stride(0), gates.stride(0), key_width**-0.5, weights.norm.offset, weights.norm.epsilon)
    constants = (heads, key_heads, key_width, value_width, *blocks)
    gpu.launch(delta_kernel, (rows, heads), *tensors, *numbers, *constants, num_warps=8)
    return out
