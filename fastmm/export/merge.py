"""The weights of a model as it was trained, one tensor at a time: dequantised, with LoRA added.

An adapter that was trained over 4-bit weights has learned to correct those very weights. So it is merged into their
dequantised values: not into the original ones, and not back into 4 bits, which would round the training away.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import bitsandbytes as bnb
import torch
from peft.tuners.adalora import AdaLoraLayer
from peft.tuners.lora.layer import LoraLayer, MultiheadAttention
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from fastmm.kernels.weights import dequantized
from fastmm.models.layers.linear import is_quantized
from fastmm.models.loading.quantization import stored_weight

_KEEP_APART = "Save the adapter with save_lora, and load it on its base."


@dataclass(frozen=True)
class MergedTensor:
    """One parameter or buffer of the trained model."""

    name: str  # as in the model without PEFT
    value: Tensor
    untrained: Tensor | None = None  # its value without the adapter, if an adapter changes it


def merged_tensors(module: nn.Module, prefix: str = "", adapters: Sequence[LoraLayer] = ()) -> Iterator[MergedTensor]:
    """Yield every tensor that `module` would store. `adapters` are the LoRA layers that wrap it."""
    if isinstance(module, ModulesToSaveWrapper):
        copies = (module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save)
        yield from _with_originals(next(copies, module.original_module), module.original_module, prefix)
    elif getattr(module, "merged_adapters", None):
        raise ValueError(f"{prefix[:-1]} already has its adapter merged in place. Call model.unmerge_adapter() first.")
    elif isinstance(module, TrainableTokensWrapper):
        yield from merged_tensors(module.token_adapter, prefix)
    elif isinstance(module, LoraLayer) and not isinstance(module, (AdaLoraLayer, MultiheadAttention)):
        _require_mergeable(module, prefix[:-1])
        yield from merged_tensors(module.base_layer, prefix, [*adapters, module])
    elif isinstance(module, BaseTunerLayer):
        yield from _with_originals(_merged_by_peft(module, prefix[:-1]), module.get_base_layer(), prefix)
    else:
        for name, stored in {**module._parameters, **module._buffers}.items():
            if stored is not None and name not in module._non_persistent_buffers_set:
                yield _add_adapters(prefix, name, _dense_value(module, name, stored), adapters)
        for name, child in module.named_children():
            yield from merged_tensors(child, f"{prefix}{name}.")


def _with_originals(trained: nn.Module, original: nn.Module, prefix: str) -> Iterator[MergedTensor]:
    """Yield the tensors of `trained`, each with its counterpart in `original` as the untrained value."""
    originals = {tensor.name: tensor.value for tensor in merged_tensors(original, prefix)}
    for tensor in merged_tensors(trained, prefix):
        if tensor.name not in originals:
            raise ValueError(f"The adapter adds {tensor.name}, which the model has no place for. {_KEEP_APART}")
        yield MergedTensor(tensor.name, tensor.value, originals[tensor.name])


def _require_mergeable(layer: LoraLayer, name: str) -> None:
    base = layer.get_base_layer()
    has_lora_bias = any(layer.lora_bias.get(adapter) for adapter in layer.active_adapters)
    if has_lora_bias and getattr(base, "bias", None) is None:
        raise ValueError(f"With lora_bias=True, {name} has learned a bias, but the model has none there. {_KEEP_APART}")
    if getattr(base, "groups", 1) > 1:
        raise ValueError(f"{name} is a grouped convolution, and its LoRA mixes the groups. {_KEEP_APART}")


@torch.no_grad()
def _merged_by_peft(layer: BaseTunerLayer, name: str) -> nn.Module:
    """Have PEFT merge an fp32 copy of one layer. This serves trainable tokens, and every method other than LoRA."""
    if is_quantized(layer.get_base_layer()):
        raise NotImplementedError(
            f"{name} is quantised, and its adapter ({type(layer).__module__}) is not LoRA. PEFT would merge that into "
            f"the quantised weights, which rounds the training away. {_KEEP_APART}"
        )
    own = copy.deepcopy(layer).float()
    if hasattr(own, "unload_and_optionally_merge_module"):
        return own.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    own.merge()
    return own.get_base_layer()


def _dense_value(module: nn.Module, name: str, stored: Tensor) -> Tensor:
    if stored.is_meta:
        raise ValueError("Some weights are offloaded. Load the model with device_map='cpu' or on one GPU to merge it.")
    if name == "weight" and isinstance(module, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)):
        return dequantized([stored_weight(module)], torch.float32)
    return stored.detach()


@torch.no_grad()
def _add_adapters(prefix: str, name: str, untrained: Tensor, layers: Sequence[LoraLayer]) -> MergedTensor:
    value = untrained
    for layer in layers:
        for adapter in layer.active_adapters:
            if adapter in layer.scaling:
                value = _add_adapter(name, value, layer, adapter)
    return MergedTensor(prefix + name, value, None if value is untrained else untrained)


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
