"""xformers as an attention backend. It imports on machines where it cannot run, so it is tried before it is used."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fastmm.utils import patching

NAME = "xformers"
_REASON = patching.on_demand("transformers' attention and mask functions", "Add attn_implementation='xformers'.")


def try_to_register(device: torch.device, dtype: torch.dtype) -> str | None:
    """Register the backend if its forward and backward match SDPA's here. Otherwise return what is wrong."""
    problem = _problem(device, dtype) if patching.is_on() else "fastmm's patches are switched off"
    if problem is None:
        for interface, function in ((AttentionInterface, _attention), (AttentionMaskInterface, sdpa_mask)):
            patching.put(interface._global_mapping, NAME, _REASON, function, label=f"transformers.{interface.__name__}")
    return problem


@cache
def _problem(device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        found_results = _output_and_gradient(_memory_efficient_attention, device, dtype)
    except Exception as error:  # noqa: BLE001 - a build for another torch can raise anything, even at import
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    expected_results = _output_and_gradient(scaled_dot_product_attention, device, dtype)
    for found, expected in zip(found_results, expected_results, strict=True):
        is_close = (found - expected).norm() <= 0.05 * expected.norm()
        if not is_close:
            return "its result differs from SDPA's"
    return None


@torch.enable_grad()
def _output_and_gradient(attend: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    values = torch.linspace(0, 999, 3 * 2 * 16 * 64, device=device).sin()
    inputs = values.view(3, 1, 2, 16, 64).to(dtype).requires_grad_()  # a query, a key and a value
    output = attend(*inputs, is_causal=True)
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


def _memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """Call xformers with SDPA's layout, which is `(rows, heads, tokens, width)` in and out."""
    from xformers import ops

    group_size = query.shape[1] // key.shape[1]
    query = query.transpose(1, 2).to(value.dtype)
    key = key.repeat_interleave(group_size, 1).transpose(1, 2).to(value.dtype)
    value = value.repeat_interleave(group_size, 1).transpose(1, 2)
    bias = ops.LowerTriangularMask() if is_causal else None
    return ops.memory_efficient_attention(query, key, value, attn_bias=bias, p=dropout, scale=scale).transpose(1, 2)


def _attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls. Padding, a sliding window or a head of odd width goes to SDPA."""
    if attention_mask is not None or query.shape[-1] % 8:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(layer, "is_causal", True)
    is_causal = is_causal and query.shape[2] > 1
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    output = _memory_efficient_attention(query, key, value, is_causal=is_causal, dropout=dropout, scale=scale)
    return output.transpose(1, 2).contiguous(), None
