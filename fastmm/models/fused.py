"""Putting the fused kernels under a quantised PEFT model.

No module is replaced and no weight moves. Some modules get a `forward` of their own, which asks at each call whether
the kernels cover what PEFT would do, and otherwise lets PEFT do it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.kernels.layer_ops import ACTIVATIONS
from fastmm.kernels.lora import Projection, project
from fastmm.models.linear_layers import (
    LinearLayer,
    active_adapters,
    base_layer,
    is_quantized,
    lora_adapter,
    unsupported_feature,
)
from fastmm.models.norms import RMSNormForward, install_rms_norm
from fastmm.models.quantization import quantized_weight
from fastmm.models.stacked_projection import GATE_AND_UP, MIXER_INPUTS, StackedProjection, find_stack
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.scoped import override_attr

FEW_ROWS = 16  # up to here, bitsandbytes multiplies by 4-bit weights without writing them out, which is faster
_MLP_LAYERS = (*GATE_AND_UP, "down_proj")


def install_kernels(model: nn.Module) -> None:
    """Route a quantised decoder's linear layers, gated MLPs and RMS norms to the kernels. It is safe to call again."""
    modules = list(ModelStructure(model).decoder.modules())
    is_installed = any(isinstance(module.forward, _LinearForward) for module in modules)
    if is_installed or not any(map(is_quantized, modules)):
        return
    wrapped = {module.base_layer for module in modules if isinstance(module, LoraLayer)}
    for module in modules:
        if is_quantized(module) and module not in wrapped:
            module.forward = _LinearForward(module)
        install_rms_norm(module)
    for module in modules:
        _install_stacks(module)
        _install_gated_mlp(module)
    for module in modules:
        _keep_installed(module)


class _LinearForward:
    """The `forward` of a quantised linear layer, with or without LoRA."""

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
        return project(gate_and_up, projections[2:], self.activation).to(x.dtype)


def _install_stacks(module: nn.Module) -> None:
    children = {name: child for name, child in module.named_children() if isinstance(child.forward, _LinearForward)}
    for names in MIXER_INPUTS:
        layers = find_stack(children, names)
        if not layers:
            continue
        stack = _KernelProjection(layers)
        module.register_forward_hook(stack.after_parent_forward, always_call=True)
        for index, layer in enumerate(layers):
            forward = cast(_LinearForward, layer.forward)
            forward.stack = stack
            forward.index = index


def _install_gated_mlp(module: nn.Module) -> None:
    if not _mlp_layers(module):
        return
    activation = _gating(module)
    if activation is not None:
        module.forward = _GatedMLPForward(module, activation)


def _keep_installed(parent: nn.Module) -> None:
    """At each switch between training and evaluation, transformers resets the modules that Hub kernels could serve."""
    forwards = []
    for child in parent.children():
        if isinstance(child.forward, (RMSNormForward, _GatedMLPForward)):
            forwards.append(child.forward)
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
    return project(x.to(_compute_dtype(layers[0], x)), projections).to(x.dtype)


def _as_projections(layers: Sequence[LinearLayer]) -> list[Projection] | None:
    """Describe the layers to the kernel. Return None, with a notice, if it does not cover one of them."""
    projections = []
    for layer in layers:
        names = active_adapters(layer)
        feature = unsupported_feature(layer, names)
        if feature is not None:
            warn_once(f"The 4-bit and 8-bit kernels do not cover {feature}, so those layers run through PEFT.")
            return None
        adapter = None
        if names:
            adapter = lora_adapter(layer, names[0])
        base = base_layer(layer)
        projections.append(Projection(quantized_weight(base), base.bias, adapter))
    return projections


def _kernels_are_faster(layer: LinearLayer, x: Tensor) -> bool:
    """A decode step of a 4-bit model is left to bitsandbytes. Under gradients, the kernels always run."""
    is_decoding = x.numel() <= FEW_ROWS * x.shape[-1] and not torch.is_grad_enabled()
    return x.numel() > 0 and not (is_decoding and isinstance(base_layer(layer), bnb.nn.Linear4bit))


def _compute_dtype(layer: LinearLayer, x: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return getattr(base_layer(layer), "compute_dtype", None) or x.dtype


def _mlp_layers(module: nn.Module) -> list[LinearLayer]:
    """Return a module's gate, up and down layers if the kernels serve all three, and otherwise an empty list."""
    layers = []
    for name in _MLP_LAYERS:
        layer = module._modules.get(name)
        if layer is None or not isinstance(layer.forward, _LinearForward):
            return []
        layers.append(layer)
    return layers


def _gating(mlp: nn.Module) -> str | None:
    """Name the activation, if experiment shows that `mlp` is `down(activation(gate(x)) * up(x))` and nothing more."""
    gate, up, down = _mlp_layers(mlp)
    device = down.weight.device
    gates = torch.linspace(-30, 30, down.in_features, device=device)[None, None] ** 3 / 900
    ups = 30 * gates.cos()
    stand_ins: dict[nn.Module, Callable[[Tensor], Tensor]] = {
        gate: lambda x: gates * x.mean(),
        up: lambda x: ups * x.mean(),
        down: lambda x: x,
    }
    gpus = [device] if device.type == "cuda" else []
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(gpus):
        for layer, stand_in in stand_ins.items():
            stack.enter_context(override_attr(layer, "forward", stand_in))
        for module in mlp.modules():
            stack.enter_context(override_attr(module, "training", True))  # so that dropout shows
        try:
            found = mlp.forward(torch.ones(1, 1, gate.in_features, device=device))
        except (RuntimeError, TypeError):  # it takes more arguments, or does more with its projections
            return None
    if not isinstance(found, Tensor) or found.shape != ups.shape:
        return None
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(found, activation(gates) * ups, rtol=1e-5, atol=1e-4):
            return name
    return None
