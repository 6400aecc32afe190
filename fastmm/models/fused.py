"""Putting the kernels under a quantised PEFT model.

No module is replaced and no weight moves: some modules get a `forward` of their own, which asks at each call whether
the kernels cover what PEFT would do, and otherwise lets PEFT do it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.kernels.layer_ops import ACTIVATIONS
from fastmm.kernels.lora import Adapter, Projection, project
from fastmm.models.norms import SlimNorm, slim_norm
from fastmm.models.quantization import quantized_weight
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.scoped import override_attr

FEW_ROWS = 16  # up to here, bitsandbytes multiplies by 4-bit weights without writing them out, which is faster
_GATED = ("gate_proj", "up_proj", "down_proj")
SHARING = (("q_proj", "k_proj", "v_proj"), ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"))


def install_kernels(model: Any) -> None:
    """Safe to call again."""
    modules = list(ModelStructure(model).decoder.modules())
    if not any(map(is_quantized, modules)) or any(isinstance(module.forward, _Linear) for module in modules):
        return
    inner = {module.base_layer for module in modules if isinstance(module, LoraLayer)}
    for module in modules:
        if is_quantized(module) and module not in inner:
            module.forward = _Linear(module)
        slim_norm(module)
    for module in modules:
        for names in SHARING:
            layers = _children(module, names)
            if layers and len({layer.in_features for layer in layers}) == 1:
                siblings = _Siblings(layers)
                module.register_forward_hook(siblings.forget, always_call=True)
                for layer in layers:
                    layer.forward.siblings = siblings
        if _children(module, _GATED) and (activation := _gating(module)):
            module.forward = _GatedMLP(module, activation)
    for module in modules:
        if ours := [child.forward for child in module.children() if isinstance(child.forward, (SlimNorm, _GatedMLP))]:
            module.register_forward_pre_hook(partial(_restore, ours))


def _restore(forwards: Sequence[Any], *_: Any) -> None:
    """At each switch between training and evaluation, transformers resets the modules that Hub kernels could serve."""
    for forward in forwards:
        if "forward" not in vars(forward.module):
            forward.fallback, forward.module.forward = forward.module.forward, forward


class _Linear:
    def __init__(self, layer: Any) -> None:
        self.layer, self.fallback = layer, layer.forward
        self.siblings: _Siblings | None = None

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not _pays([self.layer], x):
            return self.fallback(x, *args, **kwargs)
        output = self.siblings.output(self.layer, x) if self.siblings else None
        if output is None:
            output = _project([self.layer], x)
        return self.fallback(x) if output is None else output


class _Siblings:
    """Projections of one input. Calling the first computes them all, and the others then take their share."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._ready: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def output(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        if layer is self._layers[0] and (stacked := _project(self._layers, x)) is not None:
            shares = stacked.split([layer.out_features for layer in self._layers], -1)
            copies = (share.clone(memory_format=torch.contiguous_format) for share in shares)
            self._ready = {layer: (x, copy) for layer, copy in zip(self._layers, copies, strict=True)}
        source, output = self._ready.pop(layer, (None, None))
        return output if source is x else None

    def forget(self, *_: Any) -> None:
        self._ready = {}


class _GatedMLP:
    def __init__(self, module: nn.Module, activation: str) -> None:
        self.module, self.fallback, self.activation = module, module.forward, activation

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layers = _children(self.module, _GATED)  # PEFT replaces them when an adapter is added or unloaded
        usable = layers and not args and not kwargs and _pays(layers, x)
        if not usable or (projections := _projections(layers)) is None:
            return self.fallback(x, *args, **kwargs)
        both = project(x.to(_compute_dtype(layers[0], x)), projections[:2])
        return project(both, projections[2:], self.activation).to(x.dtype)


def _project(layers: Sequence[Any], x: Tensor) -> Tensor | None:
    projections = _projections(layers)
    return None if projections is None else project(x.to(_compute_dtype(layers[0], x)), projections).to(x.dtype)


def _projections(layers: Sequence[Any]) -> list[Projection] | None:
    """None, with a notice, if the kernels do not cover one of them."""
    found = []
    for layer in layers:
        base = base_layer(layer)
        names = active_adapters(layer)
        if reason := uncovered(layer, names):
            warn_once(f"The 4-bit and 8-bit kernels do not cover {reason}, so those layers run through PEFT.")
            return None
        adapters = [
            Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in names
        ]
        found.append(Projection(quantized_weight(base), base.bias, adapters[0] if adapters else None))
    return found


def active_adapters(layer: Any) -> list[str]:
    adapted = isinstance(layer, LoraLayer) and not layer.disable_adapters
    return [name for name in layer.active_adapters if name in layer.lora_A] if adapted else []


def uncovered(layer: Any, adapters: Sequence[str]) -> str | None:
    base = base_layer(layer)
    if len(adapters) > 1:
        return "several active adapters"
    if getattr(layer, "merged", False):
        return "a merged adapter"
    if base.bias is not None and base.bias.requires_grad:
        return "a trained bias"
    if base.weight.is_meta or getattr(getattr(base, "_hf_hook", None), "offload", False):
        return "offloaded weights"
    for name in adapters:
        dropout = layer.lora_dropout[name]
        if name in layer.lora_variant:
            return "DoRA or another variant of LoRA"
        if layer.lora_B[name].bias is not None:
            return "a trained bias"
        if dropout.training and getattr(dropout, "p", 0):
            return "LoRA dropout"
    return None


def _pays(layers: Sequence[Any], x: Tensor) -> bool:
    """A decoding step of a 4-bit model is left to bitsandbytes. Under gradients, the kernels always run."""
    few = x.numel() <= FEW_ROWS * x.shape[-1] and not torch.is_grad_enabled()
    return x.numel() > 0 and not (few and isinstance(base_layer(layers[0]), bnb.nn.Linear4bit))


def _compute_dtype(layer: Any, x: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return getattr(base_layer(layer), "compute_dtype", None) or x.dtype


def _gating(module: Any) -> str | None:
    """The activation, if experiment shows that the module is `down(activation(gate(x)) * up(x))` and nothing more."""
    device, width = module.down_proj.weight.device, module.down_proj.in_features
    x = torch.ones(1, 1, module.gate_proj.in_features, device=device)
    gates = torch.linspace(-30, 30, width, device=device)[None, None] ** 3 / 900
    ups = 30 * gates.cos()
    stand_ins: list[Callable[[Tensor], Tensor]] = [lambda x: gates * x.mean(), lambda x: ups * x.mean(), lambda x: x]
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for layer, stand_in in zip(_children(module, _GATED), stand_ins, strict=True):
            stack.enter_context(override_attr(layer, "forward", stand_in))
        for inner in module.modules():
            stack.enter_context(override_attr(inner, "training", True))  # so that dropout shows
        try:
            found = module.forward(x)
        except (RuntimeError, TypeError):  # it takes more arguments, or does more with its projections
            return None
    for name, activation in ACTIVATIONS.items():
        if (
            isinstance(found, Tensor)
            and found.shape == ups.shape
            and torch.allclose(found, activation(gates) * ups, 1e-5, 1e-4)
        ):
            return name
    return None


def _children(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """All of them if all are quantised, and otherwise none."""
    layers = [module._modules.get(name) for name in names]
    return layers if all(layer is not None and isinstance(layer.forward, _Linear) for layer in layers) else []


def base_layer(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, LoraLayer) else layer


def is_quantized(layer: nn.Module) -> bool:
    base = base_layer(layer)
    return isinstance(base, bnb.nn.Linear4bit) or (
        isinstance(base, bnb.nn.Linear8bitLt) and not base.state.has_fp16_weights
    )
