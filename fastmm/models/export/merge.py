"""The weights of a model as it was trained, one tensor at a time: dequantised, with LoRA added.

An adapter that was trained over 4-bit weights has learned to correct those very weights. So it is merged into their
dequantised values: not into the original ones, and not back into 4 bits, which would round the training away.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from fastmm.kernels import layer_ops
from fastmm.kernels.lora import dequantized
from fastmm.models.quantization import quantized_weight


@dataclass(frozen=True)
class MergedTensor:
    """One parameter or buffer of the trained model."""

    name: str  # as in the model without PEFT
    value: Tensor
    untrained: Tensor | None = None  # its value without the adapter, if an adapter changes it


def merged_tensors(module: nn.Module, prefix: str = "", adapters: Sequence[LoraLayer] = ()) -> Iterator[MergedTensor]:
    """Yield every tensor that `module` would store. `adapters` are the LoRA layers that wrap it."""
    if isinstance(module, ModulesToSaveWrapper):
        trained_tensors = merged_tensors(_trained_copy(module), prefix)
        original_tensors = merged_tensors(module.original_module, prefix)
        for trained, original in zip(trained_tensors, original_tensors, strict=True):
            yield MergedTensor(trained.name, trained.value, original.value)
    elif isinstance(module, LoraLayer):
        if module.merged:
            raise ValueError(
                f"{prefix[:-1]} already has its adapter merged in place. Call model.unmerge_adapter() first."
            )
        yield from merged_tensors(module.base_layer, prefix, [*adapters, module])
    elif isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
        raise NotImplementedError(
            f"{prefix[:-1]} is a {type(module).__name__}, and not LoRA. Use model.merge_and_unload()."
        )
    else:
        for name, stored in {**module._parameters, **module._buffers}.items():
            if stored is not None and name not in module._non_persistent_buffers_set:
                yield _add_adapters(prefix, name, _dense_value(module, name, stored), adapters)
        for name, child in module.named_children():
            yield from merged_tensors(child, f"{prefix}{name}.")


def _trained_copy(wrapper: ModulesToSaveWrapper) -> nn.Module:
    for adapter in wrapper.active_adapters:
        if adapter in wrapper.modules_to_save:
            return wrapper.modules_to_save[adapter]
    return wrapper.original_module


def _dense_value(module: nn.Module, name: str, stored: Tensor) -> Tensor:
    if stored.is_meta:
        raise ValueError("Some weights are offloaded. Load the model with device_map='cpu' or on one GPU to merge it.")
    if name == "weight" and isinstance(module, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)):
        return dequantized([quantized_weight(module)], torch.float32, layer_ops)
    return stored.detach()


@torch.no_grad()
def _add_adapters(prefix: str, name: str, untrained: Tensor, layers: Sequence[LoraLayer]) -> MergedTensor:
    value = untrained
    for layer in layers:
        for adapter in layer.active_adapters:
            if adapter in layer.scaling:
                value = _add_adapter(name, value, layer, adapter)
    if value is untrained:
        return MergedTensor(prefix + name, value)
    return MergedTensor(prefix + name, value, untrained)


def _add_adapter(name: str, value: Tensor, layer: LoraLayer, adapter: str) -> Tensor:
    """Return the base layer's tensor `name` with the adapter added in fp32, or `value` itself if it is not adapted."""
    if name == "bias" and layer.lora_bias.get(adapter):
        return value.float() + layer.lora_B[adapter].bias * layer.scaling[adapter]
    if name != getattr(layer, "parameter_name", "weight"):
        return value
    if adapter in layer.lora_variant:  # such as DoRA
        value = layer.lora_variant[adapter].merge_safe(layer, adapter, value.float())
        layer._caches.clear()  # what PEFT keeps in order to unmerge
        return value
    return value.float() + layer.get_delta_weight(adapter)
