"""xformers as an attention back end. It imports on machines where it cannot run, so only a real call shows."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "xformers"


@cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why it cannot be used, or None once its forward and backward have matched SDPA's and it is registered."""
    values = torch.linspace(0, 999, 3 * 2 * 16 * 64, device=device).sin().view(3, 1, 2, 16, 64)
    results = []
    try:
        for attend in (_efficient, scaled_dot_product_attention):
            inputs = values.to(dtype, copy=True).requires_grad_()
            with torch.enable_grad():
                output = attend(*inputs, is_causal=True)  # type: ignore[misc]
                results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    except (ImportError, AttributeError, NotImplementedError, OSError, RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if not all((found - right).norm() <= 0.05 * right.norm() for found, right in zip(*results, strict=True)):
        return "its result differs from SDPA's"
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, sdpa_mask)
    return None


def _efficient(query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, **options: Any) -> Tensor:
    """`(rows, heads, tokens, width)` in and out."""
    from xformers import ops

    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    inputs = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    bias = ops.LowerTriangularMask() if is_causal else None
    return ops.memory_efficient_attention(*inputs, attn_bias=bias, **options).transpose(1, 2)


def _attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Padding, a window or a head of odd width goes to SDPA."""
    if attention_mask is not None or query.shape[-1] % 8:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    causal = options.get("is_causal")
    causal = query.shape[2] > 1 and (getattr(layer, "is_causal", True) if causal is None else causal)
    output = _efficient(
        query, key, value, is_causal=causal, p=options.get("dropout", 0.0), scale=options.get("scaling")
    )
    return output.transpose(1, 2).contiguous(), None
