"""Inspecting a linear layer, which may be quantised by bitsandbytes and wrapped by PEFT's LoRA."""

from collections.abc import Sequence
from typing import TypeAlias

import bitsandbytes as bnb
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.kernels.lora import Adapter
from fastmm.models.devices import has_offloaded_weights

LinearLayer: TypeAlias = "LoraLayer | nn.Linear"  # bitsandbytes' layers are subclasses of `nn.Linear`


def base_layer(layer: LinearLayer) -> LinearLayer:
    """Return the layer inside a LoRA wrapper, or the layer itself if it has none."""
    return layer.base_layer if isinstance(layer, LoraLayer) else layer


def is_quantized(module: nn.Module) -> bool:
    """Whether a module is a linear layer with 4-bit or 8-bit weights."""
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


def lora_bias(layer: LoraLayer, name: str) -> Tensor | None:
    """Return what an adapter adds to the layer's bias, or None if it has no bias."""
    bias = getattr(layer.lora_B[name], "bias", None)  # AdaLoRA's B is a bare matrix
    return None if bias is None else layer.scaling[name] * bias


def biases(layer: LinearLayer) -> list[Tensor]:
    """List the layer's own bias, and those of the adapters that are not merged into it."""
    found = [base_layer(layer).bias]
    if not getattr(layer, "merged", False):
        found += [lora_bias(layer, name) for name in active_adapters(layer)]
    return [bias for bias in found if bias is not None]


def dora_magnitudes(layer: LoraLayer, name: str) -> Tensor | None:
    """Return the length that DoRA gives each row of the weight, or None if the adapter is not DoRA."""
    if name not in layer.lora_magnitude_vector:
        return None
    return layer.lora_magnitude_vector[name].weight


def is_offloaded(layer: LinearLayer) -> bool:
    """Whether accelerate keeps the layer's weights elsewhere between calls."""
    return has_offloaded_weights(base_layer(layer))


def is_variant(layer: LoraLayer, name: str) -> bool:
    """Whether an adapter computes something other than `scale * B(A(x))`, as DoRA and AdaLoRA do."""
    return name in layer.lora_variant or not isinstance(layer.lora_B[name], nn.Linear)


def is_plain_lora(layer: LinearLayer) -> bool:
    """Whether each adapter that the layer may have is just two matrices, and is not merged."""
    if not isinstance(layer, LoraLayer):
        return True
    if layer.merged or hasattr(layer, "parameter_name"):
        return False
    return not any(is_variant(layer, name) or layer.lora_B[name].bias is not None for name in layer.lora_A)


def unsupported_feature(layer: LinearLayer, adapters: Sequence[str]) -> str | None:
    """Name what makes the layer more than `x @ (W + scale * B @ A).T + frozen bias`, or return None if nothing does."""
    base = base_layer(layer)
    if len(adapters) > 1:
        return "several active adapters"
    if getattr(layer, "merged", False):
        return "a merged adapter"
    if base.weight.requires_grad:
        return "a trained weight"
    if not is_quantized(base) and type(base.weight) is not nn.Parameter:
        return "a sharded weight, or one of another library"
    if base is not layer and (base._forward_hooks or base._forward_pre_hooks):  # DeepSpeed gathers weights in these
        return "hooks inside a LoRA layer"
    if base.bias is not None and base.bias.requires_grad:
        return "a trained bias"
    if is_offloaded(layer):
        return "offloaded weights"
    if not adapters or not isinstance(layer, LoraLayer):
        return None
    (name,) = adapters
    if is_variant(layer, name):
        return "DoRA or another variant of LoRA"
    if layer.lora_B[name].bias is not None:
        return "a trained bias"
    dropout = layer.lora_dropout[name]
    if dropout.training and getattr(dropout, "p", 0):
        return "LoRA dropout"
    return None
