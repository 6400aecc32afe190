"""A decoder's linear layers in the form that decodes fastest, stacked where they share an input.

Decoding is bound by the number of kernels and the bytes that they read. A LoRA layer is five kernels. A CPU makes a
merged copy of it, which is one. A GPU reads the weights as they are stored, and a whole stack is two kernels. The
model's own weights are not touched.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn.functional import linear

from fastmm.engine.model_runner import compute_dtype
from fastmm.kernels.layer_ops import scale_rows
from fastmm.kernels.product import LowRank, stacked_product
from fastmm.kernels.weights import Dense, dequantized
from fastmm.models.devices import device_of
from fastmm.models.layers.experts import adapts_a_parameter
from fastmm.models.layers.linear import (
    LinearLayer,
    active_adapters,
    base_layer,
    biases,
    dora_magnitudes,
    is_offloaded,
    is_quantized,
    is_variant,
    lora_adapter,
)
from fastmm.models.layers.projections import GATE_AND_UP, MIXER_INPUTS, StackedProjection, find_stack
from fastmm.models.layers.wide import IN_FP32, is_wide
from fastmm.models.loading.quantization import stored_weight
from fastmm.models.structure import ModelStructure
from fastmm.utils import gpu, memory
from fastmm.utils.scoped import Override

Product = Callable[[Tensor], Tensor]  # gives the outputs of some layers, side by side


class DecodeWeights:
    """The stacked products of a model. A layer that none of them covers keeps its own `forward`."""

    def __init__(self, structure: ModelStructure, dtype: torch.dtype) -> None:
        stacks = _stacks(structure.decoder_modules)
        if structure.frames:
            stacks += _stacks(structure.frames.predictor.modules())
        on_gpu = [stack for stack in (*stacks, *_head_stacks(structure)) if _is_on_gpu(stack)]
        on_cpu = [stack for stack in stacks if not _is_on_gpu(stack)]
        if _is_mergeable(structure.head) and _prepacks(structure.head.weight, dtype):
            on_cpu.append([structure.head])

        self.products: dict[tuple[LinearLayer, ...], DecodeProjection] = {}
        if _fit_in_memory([layer for stack in on_cpu for layer in stack], dtype):
            self.products = {tuple(stack): MergedProjection(stack, dtype) for stack in on_cpu}
        may_copy = _fit_in_memory([layer for stack in on_gpu for layer in stack if _needs_cast(layer, dtype)], dtype)
        self.products |= {tuple(stack): AdaptedProjection(stack, dtype, may_copy) for stack in on_gpu}
        self._structure = structure
        self._token_tables = _token_tables(structure)

    @property
    def nbytes(self) -> int:
        """The memory that the copies hold."""
        tensors = [tensor for product in self.products.values() for tensor in product.copies()]
        return sum(tensor.numel() * tensor.itemsize for tensor in {*tensors, *self._token_tables.values()})

    def refresh(self) -> None:
        """Copy the model's weights as they are now. On a GPU the tensors keep their addresses."""
        for product in self.products.values():
            product.refresh()
        for layer, table in _token_tables(self._structure).items():
            self._token_tables[layer].copy_(table)

    def product(self, layers: Sequence[LinearLayer], wide: bool = False) -> Product:
        """Return the fastest way to apply layers that share an input. `wide` makes an fp16 product's result fp32."""
        stacked = self.products.get(tuple(layers))
        if stacked is None:
            return one_by_one(layers)
        return stacked.multiply_wide if wide else stacked.multiply

    def overrides(self) -> list[Override]:
        """List the attributes that make the model's own modules compute with the products."""
        overrides: list[Override] = []
        for product in self.products.values():
            for index, layer in enumerate(product.layers):
                forward = product.multiply_wide if is_wide(layer) else partial(product.output, index)
                overrides.append((layer, "forward", forward))
        for tokens, table in self._token_tables.items():
            overrides.append((tokens, "get_merged_weights", lambda _, table=table: table))
        return overrides


def threaded_products(structure: ModelStructure) -> list[Override]:
    """List the attributes that spread each plain fp32 layer of a decoder on a CPU over the threads, with no copy.

    A CPU's BLAS may multiply a few rows on one thread, and so read the weights at a fraction of the memory's speed.
    """
    if gpu.is_gpu(structure.placement.input) or torch.get_num_threads() == 1:
        return []
    overrides: list[Override] = []
    for layer in (*structure.decoder_modules, structure.head):
        if type(layer) is not nn.Linear or "forward" in vars(layer):
            continue
        if type(layer.weight) is nn.Parameter and _prepacks(layer.weight, compute_dtype(layer.weight)):
            blocks = layer.weight.unflatten(0, (math.gcd(layer.out_features, torch.get_num_threads()), -1))
            overrides.append((layer, "forward", partial(_linear_by_blocks, blocks=blocks, bias=layer.bias)))
    return overrides


def _linear_by_blocks(x: Tensor, blocks: Tensor, bias: Tensor | None) -> Tensor:
    columns = x.reshape(-1, x.shape[-1]).T
    y = torch.bmm(blocks, columns.expand(len(blocks), -1, -1)).flatten(0, 1).T.contiguous().unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


def one_by_one(layers: Sequence[LinearLayer], wide: bool = False) -> Product:
    """Return the product that just calls each layer. `wide` is unused, since a layer's own `forward` sees to it."""
    if len(layers) == 1:
        return layers[0]
    return lambda x: torch.cat([layer(x) for layer in layers], -1)


class DecodeProjection(StackedProjection):
    """A stacked product with its own copy of all that training changes."""

    def __init__(self, layers: Sequence[LinearLayer], dtype: torch.dtype) -> None:
        super().__init__(layers)
        self._dtype = dtype
        self._empty = partial(torch.empty, dtype=dtype, device=device_of(layers[0]))
        self._bias = self._empty(sum(self._sizes)) if any(map(biases, layers)) else None

    @abstractmethod
    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        """Return the outputs of all the layers, side by side. With `wide` they are fp32, and cannot overflow."""

    def multiply_wide(self, x: Tensor) -> Tensor:
        """Return the output of a wide layer: fp32 in an fp16 model, where the input too may exceed fp16's range."""
        if self._dtype != torch.float16:
            return self.multiply(x)
        if x.dtype == torch.float16:
            return self.multiply(x, wide=True)
        rows, scales = scale_rows(x)
        if self._bias is None:
            return self.multiply(rows) * scales
        return torch.lerp(self._bias.float(), self.multiply(rows, wide=True), scales)  # which scales all but the bias

    @abstractmethod
    def copies(self) -> list[Tensor]:
        """List the matrices that this product has allocated."""

    def refresh(self) -> None:
        """Copy the layers as they are now."""
        if self._bias is not None:
            for layer, part in zip(self.layers, self._bias.split(self._sizes), strict=True):
                total = sum(biases(layer), torch.zeros_like(part, dtype=torch.float32))
                part.copy_(stochastic_round(total, self._dtype))


class MergedProjection(DecodeProjection):
    """One or more layers as one dense matrix: dequantised, and with LoRA merged."""

    def __init__(self, layers: Sequence[LinearLayer], dtype: torch.dtype) -> None:
        super().__init__(layers, dtype)
        self._is_prepacked = _prepacks(base_layer(layers[0]).weight, dtype)
        self.refresh()

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        if self._is_prepacked:
            return torch.ops.mkldnn._linear_pointwise(x.to(self._dtype), self._weight, self._bias, "none", [], "")
        if wide:
            weights = [Dense((len(self._weight), x.shape[-1]), self._weight)]
            rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
            return stacked_product(rows, weights, self._bias, None, None, torch.float32).view(*x.shape[:-1], -1)
        return linear(x.to(self._dtype), self._weight, self._bias)

    def copies(self) -> list[Tensor]:
        return [self._weight]

    def refresh(self) -> None:
        super().refresh()
        self._weight = self._empty(sum(self._sizes), self.layers[0].in_features)  # a prepacked one cannot be written
        for layer, part in zip(self.layers, self._weight.split(self._sizes), strict=True):
            _merge_into(part, layer)
        if self._is_prepacked:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 8)


class AdaptedProjection(DecodeProjection):
    """One or more layers with their weights as they are stored, and their adapters stacked: two kernels in all.

    Weights that train in fp32 under mixed precision are cast once for each rollout if `may_copy`, and otherwise for
    each token.
    """

    def __init__(self, layers: Sequence[LinearLayer], dtype: torch.dtype, may_copy: bool) -> None:
        super().__init__(layers, dtype)
        self._weights = [stored_weight(base_layer(layer)) for layer in layers]
        self._casts: list[tuple[Tensor, Tensor]] = []  # each copy, and the weight that it follows
        for index, layer in enumerate(layers):
            if may_copy and _needs_cast(layer, dtype):
                shape = self._weights[index].shape
                self._casts.append((self._empty(shape), base_layer(layer).weight))
                self._weights[index] = Dense(shape, self._casts[-1][0])
        rank = max(sum(len(lora_adapter(layer, name).down) for name in active_adapters(layer)) for layer in layers)
        shape = (len(layers) * rank, layers[0].in_features)
        self._down = Dense(shape, self._empty(shape).zero_())
        self._up = self._empty(sum(self._sizes), rank).zero_()
        self._gains = self._empty(sum(self._sizes), dtype=torch.float32) if any(map(_has_variant, layers)) else None
        self.refresh()

    def multiply(self, x: Tensor, wide: bool = False) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._up).contiguous()  # a head may be on another GPU than its input
        dtype = torch.float32 if wide else None
        low_rank = None
        if self._up.shape[1]:
            low_rank = LowRank(stacked_product(rows, [self._down], None, None, None, dtype), self._up)
        return stacked_product(rows, self._weights, self._bias, low_rank, self._gains, dtype).view(*x.shape[:-1], -1)

    def copies(self) -> list[Tensor]:
        return [self._down.values, self._up, *(copy for copy, _ in self._casts)]

    def refresh(self) -> None:
        super().refresh()
        for copy, weight in self._casts:
            copy.copy_(weight)
        downs = self._down.values.chunk(len(self.layers))
        for layer, down, up in zip(self.layers, downs, self._up.split(self._sizes), strict=True):
            ranks = slice(0, 0)
            for name in active_adapters(layer):
                adapter = lora_adapter(layer, name)
                ranks = slice(ranks.stop, ranks.stop + len(adapter.down))
                down[ranks] = adapter.down
                torch.mul(adapter.up, adapter.scale, out=up[:, ranks])
        if self._gains is not None:
            torch.cat([_dora_gains(layer) for layer in self.layers], out=self._gains)


def stochastic_round(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to `dtype`, up or down at random, so that the result is unbiased.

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


def _token_tables(structure: ModelStructure) -> dict[TrainableTokensLayer, Tensor]:
    """Put trainable tokens into a copy of the embeddings once. PEFT would copy them for each decoded token."""
    tables: dict[TrainableTokensLayer, Tensor] = {}
    for module in (structure.base.get_input_embeddings(), structure.head):
        if isinstance(module, TrainableTokensWrapper):
            layer = module.token_adapter
            tied = tables.get(layer.tied_adapter)
            tables[layer] = module.weight if tied is None else tied
    return tables


def _stacks(modules: Iterable[nn.Module]) -> list[list[LinearLayer]]:
    """Find the layers that can be merged. Those that share an input are in one list, and each other is alone."""
    stacks = []
    for parent in modules:
        if isinstance(parent, (LoraLayer, nn.ModuleDict)):  # these hold an adapter's own matrices
            continue
        if hasattr(parent, IN_FP32):  # a product in fp16 would narrow it
            continue
        layers = {name: child for name, child in parent.named_children() if _is_mergeable(child)}
        for names in (*MIXER_INPUTS, GATE_AND_UP):
            stack = find_stack(layers, names)
            if len(set(map(device_of, stack))) == 1:
                stacks.append(stack)
                for name in names:
                    del layers[name]
        stacks += [[layer] for layer in layers.values()]
    return stacks


def _head_stacks(structure: ModelStructure) -> list[list[LinearLayer]]:
    """Find the layer that computes the logits, if it trains. PEFT keeps such a head inside a wrapper."""
    weight = structure.head.weight
    layers = [layer for layer in structure.head.modules() if _is_mergeable(layer) and layer.weight is weight]
    return [[layer] for layer in layers[:1] if weight.requires_grad or active_adapters(layer)]


def _is_mergeable(module: nn.Module) -> bool:
    base = base_layer(module)
    if type(base) is not nn.Linear and not is_quantized(base):
        return False
    if adapts_a_parameter(module) or getattr(module, "merged", False) or is_offloaded(module):
        return False
    adapters = active_adapters(module)
    if len(adapters) == 1 and dora_magnitudes(module, adapters[0]) is not None:
        return True
    return not _has_variant(module)


def _has_variant(layer: LinearLayer) -> bool:
    return any(is_variant(layer, name) for name in active_adapters(layer))


def _is_on_gpu(stack: Sequence[LinearLayer]) -> bool:
    return gpu.is_gpu(device_of(stack[0]))


def _needs_cast(layer: LinearLayer, dtype: torch.dtype) -> bool:
    return not is_quantized(layer) and base_layer(layer).weight.dtype != dtype


def _fit_in_memory(layers: Sequence[LinearLayer], dtype: torch.dtype) -> bool:
    needed: Counter[torch.device] = Counter()
    for layer in layers:
        needed[device_of(layer)] += layer.in_features * layer.out_features * dtype.itemsize
    return all(size <= memory.spare_bytes(device) for device, size in needed.items())


def _prepacks(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether oneDNN can prepack this weight.

    A CPU's BLAS packs it again for each product, which at a few rows is most of the product's time.
    """
    onednn = torch.backends.mkldnn
    is_cpu = weight.is_cpu and not gpu.is_gpu(weight.device)
    return is_cpu and dtype == torch.float32 and onednn.is_available() and bool(onednn.enabled)


def _merge_into(out: Tensor, layer: LinearLayer) -> None:
    out.copy_(dequantized([stored_weight(base_layer(layer))], out.dtype))
    if not active_adapters(layer):
        return
    exact = out.float()  # which is `out` itself in fp32
    gains = _add_adapters(exact, layer)
    if gains is not None:
        exact *= gains[:, None]
    if exact is not out:
        out.copy_(stochastic_round(exact, out.dtype))


def _add_adapters(weight: Tensor, layer: LinearLayer) -> Tensor | None:
    """Add the layer's adapters to its fp32 weight. Return what DoRA then multiplies each output by, if it has DoRA."""
    magnitudes = None
    for name in active_adapters(layer):
        adapter = lora_adapter(layer, name)
        weight.addmm_(adapter.up.float(), adapter.down.float(), alpha=adapter.scale)
        magnitudes = dora_magnitudes(layer, name)  # which is then the only adapter
    return None if magnitudes is None else magnitudes / weight.norm(dim=1)


def _dora_gains(layer: LinearLayer) -> Tensor:
    weight = dequantized([stored_weight(base_layer(layer))], torch.float32).clone()
    gains = _add_adapters(weight, layer)
    return weight.new_ones(len(weight)) if gains is None else gains
