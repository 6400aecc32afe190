"""Copies of a decoder's weights for one rollout: dequantised, with LoRA merged, and stacked where they share an input.

Decoding is bound by the number of kernels and the bytes that they read, and a LoRA layer is five kernels where a merged
one is one. The model's own weights are not touched.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from fastmm.kernels.lora import dequantized, ops_for
from fastmm.models import memory
from fastmm.models.linear_layers import (
    LinearLayer,
    active_adapters,
    base_layer,
    is_quantized,
    lora_adapter,
    unsupported_feature,
)
from fastmm.models.quantization import quantized_weight
from fastmm.models.stacked_projection import GATE_AND_UP, MIXER_INPUTS, StackedProjection, find_stack
from fastmm.models.structure import ModelStructure
from fastmm.scoped import override_attr


class MergedWeights:
    """The merged copies of a model's linear layers. It holds none if they would not fit in spare memory."""

    def __init__(self, structure: ModelStructure, dtype: torch.dtype) -> None:
        stacks = _mergeable_stacks(structure.decoder)
        if structure.frames:
            stacks += _mergeable_stacks(structure.frames.predictor)
        if _is_mergeable(structure.head) and _prepacks(structure.head.weight, dtype):
            stacks.append([structure.head])
        self.products: list[MergedProjection] = []
        if _fit_in_memory(stacks, dtype):
            self.products = [MergedProjection(stack, dtype) for stack in stacks]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the model compute with the copies inside the block."""
        with ExitStack() as stack:
            for product in self.products:
                for index, layer in enumerate(product.layers):
                    stack.enter_context(override_attr(layer, "forward", partial(product.output, index)))
            yield


class MergedProjection(StackedProjection):
    """One or more layers that take the same input, as one dense matrix."""

    def __init__(self, layers: Sequence[LinearLayer], dtype: torch.dtype) -> None:
        super().__init__(layers)
        self._dtype = dtype
        self._weight = torch.cat([_merged_weight(layer, dtype) for layer in layers])
        self._bias = _stacked_bias(layers, self._weight)
        self._is_prepacked = _prepacks(self._weight, dtype)
        if self._is_prepacked:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 8)

    def multiply(self, x: Tensor) -> Tensor:
        """Return the outputs of all the layers, side by side."""
        if self._is_prepacked:
            return torch.ops.mkldnn._linear_pointwise(x.to(self._dtype), self._weight, self._bias, "none", [], "")
        return linear(x.to(self._dtype), self._weight, self._bias)


def stochastic_round(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round up or down at random, so as to be right on average.

    An update is often under half a 16-bit step. Rounding to the nearest would erase it, and sample from the base model.
    """
    if dtype == torch.float32:
        return exact
    nearest = exact.to(dtype)
    error = exact - nearest
    direction = torch.full_like(nearest, torch.inf).copysign(error).to(dtype)
    other = torch.nextafter(nearest, direction)
    gap = (other.float() - nearest).abs()
    generator = torch.Generator(exact.device).manual_seed(0x5EED)
    uniform = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(uniform * gap < error.abs(), other, nearest)


def _mergeable_stacks(decoder: nn.Module) -> list[list[LinearLayer]]:
    """Find the layers that can be merged. Those that share an input are in one list, and each other is alone."""
    stacks = []
    for parent in decoder.modules():
        if isinstance(parent, (LoraLayer, nn.ModuleDict)):  # these hold an adapter's own matrices
            continue
        layers = {name: child for name, child in parent.named_children() if _is_mergeable(child)}
        for names in (*MIXER_INPUTS, GATE_AND_UP):
            stack = find_stack(layers, names)
            if stack:
                stacks.append(stack)
                for name in names:
                    del layers[name]
        for layer in layers.values():
            stacks.append([layer])
    return stacks


def _is_mergeable(module: nn.Module) -> bool:
    base = base_layer(module)
    if type(base) is not nn.Linear and not is_quantized(base):
        return False
    if isinstance(base, bnb.nn.Linear4bit) and base.weight.is_cuda:  # its own product reads a quarter of the bytes
        return False
    adapts_a_parameter = hasattr(module, "parameter_name")  # PEFT's wrapper for `target_parameters`
    return not adapts_a_parameter and unsupported_feature(module, active_adapters(module)) is None


def _fit_in_memory(stacks: Sequence[Sequence[LinearLayer]], dtype: torch.dtype) -> bool:
    needed: Counter[torch.device] = Counter()
    for stack in stacks:
        for layer in stack:
            needed[base_layer(layer).weight.device] += layer.in_features * layer.out_features * dtype.itemsize
    return all(size <= memory.spare_bytes(device, "weights") for device, size in needed.items())


def _prepacks(weight: Tensor, dtype: torch.dtype) -> bool:
    """Say whether oneDNN can lay this weight out once.

    A CPU's BLAS lays it out afresh for each product, which at a few rows is most of the product's time.
    """
    onednn = torch.backends.mkldnn
    return weight.is_cpu and dtype == torch.float32 and onednn.is_available() and bool(onednn.enabled)


def _merged_weight(layer: LinearLayer, dtype: torch.dtype) -> Tensor:
    base = base_layer(layer)
    if is_quantized(base):
        like_result = torch.empty(0, dtype=dtype, device=base.weight.device)
        weight = dequantized([quantized_weight(base)], dtype, ops_for(like_result))
    else:
        weight = base.weight.detach().to(dtype)
    with torch.autocast(weight.device.type, enabled=False):
        for name in active_adapters(layer):
            adapter = lora_adapter(layer, name)
            exact = torch.addmm(weight.float(), adapter.up.float(), adapter.down.float(), alpha=adapter.scale)
            weight = stochastic_round(exact, dtype)
    return weight


def _stacked_bias(layers: Sequence[LinearLayer], weight: Tensor) -> Tensor | None:
    """Put the layers' biases side by side, with zeros for a layer that has none. Return None if none has one."""
    if all(base_layer(layer).bias is None for layer in layers):
        return None
    biases = []
    for layer in layers:
        bias = base_layer(layer).bias
        if bias is None:
            bias = weight.new_zeros(layer.out_features)
        biases.append(bias)
    return torch.cat(biases).to(weight.dtype)
