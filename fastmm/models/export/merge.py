"""The weights of a model as it was trained, one tensor at a time: dequantised, with LoRA added.

An adapter that was trained over 4-bit weights has learned to correct those very weights. So it is merged into their
dequantised values: not into the original ones, and not back into 4 bits, which would round the training away.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
class Merged:
    name: str  # as in the model without PEFT
    value: Tensor
    before: Tensor | None = None  # its value without training, if an adapter bears on it


def merged_tensors(module: nn.Module, prefix: str = "", adapters: Sequence[Any] = ()) -> Iterator[Merged]:
    """`adapters` are the LoRA layers that wrap `module`."""
    if isinstance(module, ModulesToSaveWrapper):
        active = next((name for name in module.active_adapters if name in module.modules_to_save), None)
        trained = module.original_module if active is None else module.modules_to_save[active]
        for new, old in zip(
            merged_tensors(trained, prefix), merged_tensors(module.original_module, prefix), strict=True
        ):
            yield Merged(new.name, new.value, old.value)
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
        buffers = {
            name: value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set
        }
        for name, stored in {**module._parameters, **buffers}.items():
            if stored is not None:
                yield _with_adapters(prefix, name, _plain(module, name, stored), adapters)
        for name, child in module.named_children():
            yield from merged_tensors(child, f"{prefix}{name}.")


def _plain(module: nn.Module, name: str, stored: Tensor) -> Tensor:
    if stored.is_meta:
        raise ValueError("Some weights are offloaded. Load the model with device_map='cpu' or on one GPU to merge it.")
    if name == "weight" and isinstance(module, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)):
        return dequantized([quantized_weight(module)], torch.float32, layer_ops)
    return stored.detach()


@torch.no_grad()
def _with_adapters(prefix: str, name: str, before: Tensor, adapters: Sequence[Any]) -> Merged:
    value = before
    for layer in adapters:
        for adapter in (active for active in layer.active_adapters if active in layer.scaling):
            if name == "bias" and layer.lora_bias.get(adapter):
                value = value.float() + layer.lora_B[adapter].bias * layer.scaling[adapter]
            elif name != getattr(layer, "parameter_name", "weight"):
                continue
            elif adapter in layer.lora_variant:
                value = layer.lora_variant[adapter].merge_safe(layer, adapter, value.float())
                layer._caches.clear()
            else:
                value = value.float() + layer.get_delta_weight(adapter)
    return Merged(prefix + name, value, None if value is before else before)
