"""Questions about a linear layer, which may be quantised by bitsandbytes and wrapped by PEFT's LoRA."""

from collections.abc import Sequence
from typing import TypeAlias

import bitsandbytes as bnb
from peft.tuners.lora import LoraLayer
from torch import nn

from fastmm.kernels.lora import Adapter

LinearLayer: TypeAlias = "LoraLayer | nn.Linear"  # bitsandbytes' layers are subclasses of `nn.Linear`


def base_layer(layer: LinearLayer) -> LinearLayer:
    """Return the layer inside a LoRA wrapper, or the layer itself if it has none."""
    if isinstance(layer, LoraLayer):
        return layer.base_layer
    return layer


def is_quantized(module: nn.Module) -> bool:
    """Say whether a module is a linear layer with 4-bit or 8-bit weights."""
    base = base_layer(module)
    if isinstance(base, bnb.nn.Linear8bitLt):
        return not base.state.has_fp16_weights
    return isinstance(base, bnb.nn.Linear4bit)


def active_adapters(layer: LinearLayer) -> list[str]:
    """List the names of the LoRA adapters that the layer applies now."""
    if not isinstance(layer, LoraLayer) or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def lora_adapter(layer: LoraLayer, name: str) -> Adapter:
    """Return the matrices and the scale of one of a layer's adapters."""
    return Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


def unsupported_feature(layer: LinearLayer, adapters: Sequence[str]) -> str | None:
    """Name what makes the layer more than `x @ (W + scale * B @ A).T + frozen bias`, or return None if nothing does."""
    base = base_layer(layer)
    if len(adapters) > 1:
        return "several active adapters"
    if getattr(layer, "merged", False):
        return "a merged adapter"
    if base.bias is not None and base.bias.requires_grad:
        return "a trained bias"
    if base.weight.is_meta or getattr(getattr(base, "_hf_hook", None), "offload", False):
        return "offloaded weights"
    if adapters:
        return _unsupported_lora_feature(layer, adapters[0])
    return None


def _unsupported_lora_feature(layer: LoraLayer, name: str) -> str | None:
    if name in layer.lora_variant:
        return "DoRA or another variant of LoRA"
    if layer.lora_B[name].bias is not None:
        return "a trained bias"
    dropout = layer.lora_dropout[name]
    if dropout.training and getattr(dropout, "p", 0):
        return "LoRA dropout"
    return None
