"""The product of a decode step: a few rows times several weights and their LoRA. It is bound by reading the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastmm.kernels.autotune import Unsupported, kernel
from fastmm.kernels.layer_ops import scale_rows
from fastmm.kernels.weights import Dense, FourBit, Weight, dequantized

FEW_ROWS = 256  # with more, the time is that of multiplying, and cuBLAS on dequantised weights is the fastest


@dataclass(frozen=True)
class LowRank:
    """The LoRA terms of stacked weights. An adapter of a lower rank, or a missing one, is padded with zeros."""

    features: Tensor  # (rows, weights * rank): the input times each A, in the dtype of the result
    up: Tensor  # (all outputs, rank): each B, times its scale


def _needs_timing(x: Tensor, *_: object) -> bool:
    """Whether a library could be faster. Up to 16 rows, the Triton kernel reads any stack once and in one launch."""
    return len(x) > 16


@kernel("stacked product", needs_timing=_needs_timing)
def stacked_product(
    x: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None,
    low_rank: LowRank | None,
    gains: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `gains * (x @ W.T + features @ up.T) + bias`, as `(rows, all outputs)`, for contiguous `(rows, inputs)`.

    The products run in `x`'s dtype. With `dtype=torch.float32`, the result may pass the largest number of that dtype.
    `gains` are DoRA's, in fp32.
    """
    return _stacked(_by_cublas, x, weights, bias, low_rank, gains, dtype)


def _stacked(
    multiply: Callable[[Tensor, Weight], Tensor],
    x: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None,
    low_rank: LowRank | None,
    gains: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`stacked_product`, around a library's product of one weight."""
    if dtype in (None, x.dtype):
        outputs = [multiply(x, weight) for weight in weights]
    else:
        scaled, scales = scale_rows(x)
        outputs = [multiply(scaled, weight) * scales for weight in weights]
    if low_rank is not None:
        ups = low_rank.up.to(outputs[0].dtype).split([output.shape[1] for output in outputs])
        for output, features, up in zip(outputs, low_rank.features.chunk(len(outputs), 1), ups, strict=True):
            output.addmm_(features, up.T)
    stacked = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    if gains is not None:
        stacked.mul_(gains)
    return stacked if bias is None else stacked.add_(bias)


def _by_cublas(x: Tensor, weight: Weight) -> Tensor:
    return linear(x, dequantized([weight], x.dtype))


def _dense_by_cublas(x: Tensor, weight: Weight) -> Tensor:
    """Multiply by a dense weight. Dequantising first cannot beat a kernel that reads the weight once."""
    if not isinstance(weight, Dense):
        raise Unsupported
    return _by_cublas(x, weight)


def _by_bitsandbytes(x: Tensor, weight: Weight) -> Tensor:
    """Multiply by bitsandbytes' fused 4-bit product, which decides by itself when to dequantise instead."""
    if not isinstance(weight, FourBit) or not hasattr(torch.ops.bitsandbytes, "gemm_4bit"):
        raise Unsupported
    nested = weight.nested
    if weight.shape[1] % weight.block_size or (nested and nested.block_size != 256):
        raise Unsupported
    scales, nesting = weight.scales, {}
    if nested:
        scales = nested.scales
        nesting = {"absmax_8bit": weight.scales, "absmax_code": nested.code, "absmax_offset": nested.offset}
    stored = (weight.packed[:, None], weight.shape, scales, weight.block_size, weight.kind)
    return torch.ops.bitsandbytes.gemm_4bit(x, *stored, **nesting)


stacked_product.candidates["bitsandbytes"] = partial(_stacked, _by_bitsandbytes)
stacked_product.candidates["cuBLAS"] = partial(_stacked, _dense_by_cublas)
