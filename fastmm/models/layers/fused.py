"""Installing the fused kernels in a model that is quantised, or has LoRA, or both.

No module is replaced and no weight moves. Some modules get a `forward` of their own, which checks at each call whether
the kernels support the layer's current state, and otherwise falls back to PEFT.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast

import bitsandbytes as bnb
import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.kernels.lora import Projection, project
from fastmm.models.layers.linear import (
    LinearLayer,
    active_adapters,
    base_layer,
    is_quantized,
    lora_adapter,
    unsupported_feature,
)
from fastmm.models.layers.norms import RMSNormForward, as_rms_norm
from fastmm.models.layers.projections import MIXER_INPUTS, MLP_LAYERS, StackedProjection, find_stack, gated_activation
from fastmm.models.layers.wide import in_float16, is_wide
from fastmm.models.loading.quantization import stored_weight
from fastmm.models.structure import ModelStructure
from fastmm.utils import gpu
from fastmm.utils.logging import warn_once

FEW_ROWS = 16  # up to this many, bitsandbytes' 4-bit product is faster, because it does not dequantise first


def install_kernels(model: nn.Module) -> None:
    """Route the linear layers, gated MLPs and RMS norms of the decoder and the encoders to the kernels.

    It is safe to call again.
    """
    structure = ModelStructure(model)
    for part in (structure.decoder, *structure.encoders):
        _install_in(list(part.modules()))


def _install_in(modules: Sequence[nn.Module]) -> None:
    wrapped = {module.base_layer for module in modules if isinstance(module, LoraLayer)}
    layers = [
        module for module in modules if module not in wrapped and (is_quantized(module) or _is_dense_lora(module))
    ]
    if not layers or any(isinstance(module.forward, (_LinearForward, RMSNormForward)) for module in modules):
        return
    for layer in layers:
        layer.forward = _LinearForward(layer)
    for module in modules:
        norm = as_rms_norm(module)
        if norm is not None:
            module.forward = RMSNormForward(module, norm)
        elif _mlp_layers(module) and (activation := gated_activation(module)):
            module.forward = _GatedMLPForward(module, activation)
        _install_stacks(module)
    for module in modules:
        _keep_installed(module)


class _LinearForward:
    """The `forward` of a linear layer that is quantised, or has LoRA, or both."""

    def __init__(self, layer: LinearLayer) -> None:
        self.layer = layer
        self.fallback = layer.forward
        self.stack: _KernelProjection | None = None
        self.index = 0  # within the stack

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or not _kernels_are_faster(self.layer, x):
            return self.fallback(x, *args, **kwargs)
        output = None
        # Only the first layer starts the stacked product. In cross-attention, the others get another input.
        if self.stack is not None and (self.index == 0 or self.stack.has_output(self.index, x)):
            output = self.stack.output(self.index, x)
        if output is None:
            output = _project([self.layer], x)
        if output is None:
            output = self.fallback(x)
        return output


class _KernelProjection(StackedProjection):
    """Quantised layers that take the same input, through one call of the LoRA kernel."""

    def multiply(self, x: Tensor) -> Tensor | None:
        return _project(self.layers, x)

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        # Copies, since a view that is saved for the backward would keep the whole product alive.
        return [view.clone(memory_format=torch.contiguous_format) for view in super().split(stacked)]

    def after_parent_forward(self, module: nn.Module, args: object, output: object) -> None:
        self.clear()


class _GatedMLPForward:
    """The `forward` of an MLP that is `down(activation(gate(x)) * up(x))`."""

    def __init__(self, module: nn.Module, activation: str) -> None:
        self.module = module
        self.fallback = module.forward
        self.activation = activation

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        layers = _mlp_layers(self.module)  # at each call: PEFT replaces them when an adapter is added or unloaded
        if args or kwargs or not layers or not _kernels_are_faster(layers[0], x):
            return self.fallback(x, *args, **kwargs)
        projections = _as_projections(layers)
        if projections is None:
            return self.fallback(x)
        gate_and_up = project(x.to(_compute_dtype(layers[0], x)), projections[:2])
        if is_wide(layers[2]) and in_float16(x):
            return project(gate_and_up, projections[2:], self.activation, wide=True)
        return _in_output_dtype(project(gate_and_up, projections[2:], self.activation), layers[2], x)


def _install_stacks(module: nn.Module) -> None:
    children = {name: child for name, child in module.named_children() if isinstance(child.forward, _LinearForward)}
    for names in MIXER_INPUTS:
        layers = find_stack(children, names)
        if not layers or not all(map(is_quantized, layers)):  # dense weights have no scratch buffer to share
            continue
        stack = _KernelProjection(layers)
        module.register_forward_hook(stack.after_parent_forward, always_call=True)
        for index, layer in enumerate(layers):
            forward = cast(_LinearForward, layer.forward)
            forward.stack = stack
            forward.index = index


def _keep_installed(parent: nn.Module) -> None:
    """Reinstall the children's forwards at each call. `train()` and `eval()` reset those that Hub kernels can serve."""
    children = [child.forward for child in parent.children()]
    forwards = [forward for forward in children if isinstance(forward, (RMSNormForward, _GatedMLPForward))]
    if forwards:
        parent.register_forward_pre_hook(partial(_reinstall, forwards))


def _reinstall(forwards: Sequence[RMSNormForward | _GatedMLPForward], parent: nn.Module, args: object) -> None:
    for forward in forwards:
        if "forward" not in vars(forward.module):
            forward.fallback = forward.module.forward
            forward.module.forward = forward


def _project(layers: Sequence[LinearLayer], x: Tensor) -> Tensor | None:
    """Return the layers' outputs side by side, or None if the kernels do not cover one of them."""
    projections = _as_projections(layers)
    if projections is None:
        return None
    if is_wide(layers[0]) and in_float16(x):
        return project(x, projections, wide=True)
    return _in_output_dtype(project(x.to(_compute_dtype(layers[0], x)), projections), layers[0], x)


def _in_output_dtype(output: Tensor, layer: LinearLayer, x: Tensor) -> Tensor:
    """Cast as the layer would: bitsandbytes returns the input's dtype, and a plain layer its compute dtype."""
    return output.to(x.dtype) if is_quantized(layer) else output


def _as_projections(layers: Sequence[LinearLayer]) -> list[Projection] | None:
    """Describe the layers to the kernel. Return None if it does not cover one of them."""
    projections = []
    for layer in layers:
        names = active_adapters(layer)
        feature = unsupported_feature(layer, names)
        if feature is not None:
            if is_quantized(layer):
                warn_once(f"The 4-bit and 8-bit kernels do not cover {feature}, so those layers run through PEFT.")
            return None
        adapter = lora_adapter(layer, names[0]) if names else None
        base = base_layer(layer)
        projections.append(Projection(stored_weight(base), base.bias, adapter))
    return projections


def _kernels_are_faster(layer: LinearLayer, x: Tensor) -> bool:
    """Whether to use the kernels. For a decode step, PEFT is faster on dense weights, and bitsandbytes on a CPU."""
    is_decoding = x.numel() <= FEW_ROWS * x.shape[-1] and not torch.is_grad_enabled()
    if not is_quantized(layer):
        return x.numel() > 0 and not is_decoding and not torch.compiler.is_compiling()
    by_bitsandbytes = isinstance(base_layer(layer), bnb.nn.Linear4bit) and not gpu.is_gpu(x.device)
    return x.numel() > 0 and not (is_decoding and by_bitsandbytes)


def _is_dense_lora(module: nn.Module) -> bool:
    return type(module) is peft.tuners.lora.Linear and type(module.base_layer) is nn.Linear


def _compute_dtype(layer: LinearLayer, x: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return getattr(base_layer(layer), "compute_dtype", None) or x.dtype


def _mlp_layers(module: nn.Module) -> list[LinearLayer]:
    """Return a module's gate, up and down layers if the kernels serve all three, and otherwise an empty list."""
    layers: list[LinearLayer] = [module._modules.get(name) for name in MLP_LAYERS]
    are_served = all(layer is not None and isinstance(layer.forward, _LinearForward) for layer in layers)
    return layers if are_served else []
