"""Copies of a decoder's weights for one rollout: dequantised, with LoRA added, and stacked where they share an input.

Decoding is bound by the number of kernels and the bytes that they read, and a LoRA layer is five kernels where this is
one. The model's own weights are not touched.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from fastmm.kernels.lora import dequantized, ops_for
from fastmm.models import memory
from fastmm.models.fused import SHARING, active_adapters, base_layer, is_quantized, uncovered
from fastmm.models.quantization import quantized_weight
from fastmm.models.structure import ModelStructure
from fastmm.scoped import override_attr


class MergedWeights:
    """Empty if the copies would not fit in spare memory."""

    def __init__(self, structure: ModelStructure, dtype: torch.dtype) -> None:
        stacks = [*_stacks(structure.decoder), *(_stacks(structure.frames.predictor) if structure.frames else ())]
        if _is_foldable(structure.head) and _packs(structure.head.weight, dtype):
            stacks.append([structure.head])
        needed: dict[torch.device, int] = {}
        for layer in (layer for stack in stacks for layer in stack):
            device = base_layer(layer).weight.device
            needed[device] = needed.get(device, 0) + layer.in_features * layer.out_features * dtype.itemsize
        fits = all(size <= memory.spare(device, "weights") for device, size in needed.items())
        self.products = [_Product(stack, dtype) for stack in stacks] if fits else []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            for product in self.products:
                for index, layer in enumerate(product.layers):
                    stack.enter_context(override_attr(layer, "forward", partial(product.output, index)))
            yield


class _Product:
    """One matrix product for several layers. The first to be called computes it, and the others take their share."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.layers, self._dtype = layers, dtype
        self._sizes = [layer.out_features for layer in layers]
        weight = torch.cat([_weight(layer, dtype) for layer in layers])
        biases = [base_layer(layer).bias for layer in layers]
        filled = (weight.new_zeros(n) if bias is None else bias for bias, n in zip(biases, self._sizes, strict=True))
        self._bias = torch.cat(list(filled)).to(dtype) if any(bias is not None for bias in biases) else None
        self._packed = _packs(weight, dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 8) if self._packed else weight
        self._ready: dict[int, tuple[Tensor, Tensor]] = {}  # the input, and the share that is still to be taken

    def output(self, index: int, x: Tensor) -> Tensor:
        if len(self._sizes) == 1:
            return self._multiply(x)
        if index not in self._ready or self._ready[index][0] is not x:
            self._ready = {at: (x, share) for at, share in enumerate(self._multiply(x).split(self._sizes, -1))}
        return self._ready.pop(index)[1]

    def _multiply(self, x: Tensor) -> Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x.to(self._dtype), self._weight, self._bias, "none", [], "")
        return linear(x.to(self._dtype), self._weight, self._bias)


def _packs(weight: Tensor, dtype: torch.dtype) -> bool:
    """A CPU's BLAS lays the weights out afresh for each product, which at a few rows is most of its time."""
    onednn = torch.backends.mkldnn
    return weight.is_cpu and dtype == torch.float32 and onednn.is_available() and bool(onednn.enabled)


def _stacks(decoder: nn.Module) -> Iterator[list[Any]]:
    for parent in (module for module in decoder.modules() if not isinstance(module, LoraLayer)):
        if isinstance(parent, nn.ModuleDict):  # an adapter's own matrices
            continue
        layers = {name: child for name, child in parent.named_children() if _is_foldable(child)}
        for names in (*SHARING, ("gate_proj", "up_proj")):
            if set(names) <= layers.keys() and len({layers[name].in_features for name in names}) == 1:
                yield [layers.pop(name) for name in names]
        yield from ([layer] for layer in layers.values())


def _is_foldable(layer: Any) -> bool:
    base = base_layer(layer)
    if type(base) is not nn.Linear and not is_quantized(base):
        return False
    if isinstance(base, bnb.nn.Linear4bit) and base.weight.is_cuda:  # its own product reads a quarter of the bytes
        return False
    return not hasattr(layer, "parameter_name") and uncovered(layer, active_adapters(layer)) is None


def _weight(layer: Any, dtype: torch.dtype) -> Tensor:
    base, adapters = base_layer(layer), active_adapters(layer)
    if is_quantized(base):
        weight = dequantized([quantized_weight(base)], dtype, ops_for(base.weight))
    else:
        weight = base.weight.detach().to(dtype)
    with torch.autocast(weight.device.type, enabled=False):
        for name in adapters:
            up, down = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
            weight = stochastic_round(torch.addmm(weight.float(), up, down, alpha=layer.scaling[name]), dtype)
    return weight


def stochastic_round(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Up or down by chance, so as to be right on average.

    An update is often under half a 16-bit step. Rounding to the nearest would erase it, and sample from the base.
    """
    if dtype == torch.float32:
        return exact
    nearest = exact.to(dtype)
    error = exact - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = torch.rand(exact.shape, generator=torch.Generator(exact.device).manual_seed(0x5EED), device=exact.device)
    return torch.where(chance * (other.float() - nearest).abs() < error.abs(), other, nearest)
