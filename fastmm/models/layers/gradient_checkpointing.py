"""Gradient checkpointing: the loader's `use_gradient_checkpointing` setting, and what runs a checkpointed layer.

With "unsloth", a CPU keeps a layer's activations up to a memory budget, and a GPU offloads what is saved: each layer's
input, and whatever the model saves between its layers.

transformers runs such a layer through its `_gradient_checkpointing_func`. This file alone replaces that function, and
only for the length of a forward, since trainers set it afresh whenever they switch checkpointing on.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from fastmm.models.devices import device_of
from fastmm.models.structure import ModelStructure
from fastmm.utils import gpu, memory
from fastmm.utils.hf_compat import switch_checkpointing
from fastmm.utils.logging import warn_once
from fastmm.utils.offload import Parked
from fastmm.utils.scoped import override_attr

LayerCall = Callable[..., object]
ContextFactory = Callable[[], AbstractContextManager[None]]
MIN_OFFLOAD_BYTES = 1 << 20  # a smaller tensor is not worth offloading
ACTIVATIONS_PER_INPUT = 48  # a layer's memory in the forward and backward, as a rough multiple of its input's


def set_checkpointing(model: nn.Module, setting: bool | str) -> None:
    """Apply `use_gradient_checkpointing`, which is True, False or "unsloth"."""
    if setting not in (True, False, "unsloth"):
        raise ValueError(f"use_gradient_checkpointing={setting!r} is not known. Use True, False or 'unsloth'.")
    base = ModelStructure(model).base
    if setting and not base.supports_gradient_checkpointing:
        warn_once(f"{type(base).__name__} does not support gradient checkpointing, so it trains without.")
        setting = False
    base.fastmm_checkpointing = setting
    if setting == "unsloth" and not hasattr(base, "fastmm_activations"):
        base.fastmm_activations = _BudgetHooks(base)
    if hasattr(base, "fastmm_activations"):
        base.fastmm_activations.enabled = setting == "unsloth"
    if base.supports_gradient_checkpointing:
        switch_checkpointing(base, bool(setting))


def checkpointing_setting(model: nn.Module) -> bool | str | None:
    """Return the model's `use_gradient_checkpointing`, or None for a model that was loaded some other way."""
    return getattr(ModelStructure(model).base, "fastmm_checkpointing", None)


class CheckpointedLayers:
    """The checkpointable layers among some modules. Each method changes how they run inside a `with` block."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.layers = [module for module in modules if hasattr(module, "gradient_checkpointing")]

    @property
    def are_recomputed(self) -> bool:
        """Whether any of them is checkpointed now."""
        return any(layer.gradient_checkpointing and layer.training for layer in self.layers)

    def non_reentrant(self) -> AbstractContextManager[None]:
        """Force the non-reentrant form. The reentrant one gives cached keys and an encoder's LoRA no gradient."""
        return self._changed(non_reentrant=True)

    def running_in(self, context: ContextFactory) -> AbstractContextManager[None]:
        """Run each layer inside a fresh `context()`, which holds for its recomputation in the backward too."""
        return self._changed(context=context)

    def within_budget(self, budget: "ActivationBudget") -> AbstractContextManager[None]:
        """Keep a layer's activations if they fit in `budget`, and otherwise recompute it from its input."""
        return self._changed(budget=budget)

    @contextmanager
    def _changed(self, **changes: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.layers:
                if layer.gradient_checkpointing:
                    current = cast(LayerCall, layer._gradient_checkpointing_func)
                    wrapped = current if isinstance(current, _CheckpointFunction) else _CheckpointFunction(current)
                    function = replace(wrapped, module=layer, **changes)
                    stack.enter_context(override_attr(layer, "_gradient_checkpointing_func", function))
            yield


@dataclass(frozen=True)
class _CheckpointFunction:
    """The replacement for a layer's `_gradient_checkpointing_func`. Nested changes set fields, and do not rewrap."""

    original: LayerCall
    module: nn.Module | None = None  # the layer
    non_reentrant: bool = False
    context: ContextFactory | None = None
    budget: "ActivationBudget | None" = None

    def __call__(self, layer: LayerCall, *args: object, **kwargs: object) -> object:
        if not (kwargs or torch.is_grad_enabled()):  # a checkpoint would still save the random state
            return layer(*args)
        if (
            self.budget is not None
            and args
            and not kwargs
            and isinstance(args[0], Tensor)
            and self.budget.fits(args[0])
        ):
            with self.budget.counting():
                return layer(*args)
        return self._checkpoint(layer, *args, **kwargs)

    def _checkpoint(self, layer: LayerCall, *args: object, **kwargs: object) -> object:
        if self.module is not None and args and isinstance(args[0], Tensor):
            args = (args[0].to(device_of(self.module)), *args[1:])  # it saves the random state of its inputs' GPUs
        if self.context is not None:
            layer = partial(_call_in_context, self.context, layer)
        if self.non_reentrant:
            kwargs.setdefault("use_reentrant", False)
        return self.original(layer, *args, **kwargs)


def _call_in_context(context: ContextFactory, layer: LayerCall, *args: object, **kwargs: object) -> object:
    with context():
        return layer(*args, **kwargs)


class _BudgetHooks:
    """Puts every forward of a model under one `ActivationBudget`, whether the engine or anyone else calls it."""

    def __init__(self, model: nn.Module) -> None:
        self.enabled = True
        self.budget = ActivationBudget()
        self._open_forwards: list[ExitStack] = []
        self._offloading: dict[nn.Module, ExitStack] = {}
        # An encoder or the decoder may be called alone, so each layer is served by the innermost model that holds it.
        submodels = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        claimed: set[nn.Module] = set()
        for submodel in reversed(submodels):
            own = CheckpointedLayers(module for module in submodel.modules() if module not in claimed)
            if own.layers:
                claimed.update(own.layers)
                submodel.register_forward_pre_hook(partial(self._before_forward, own))
                submodel.register_forward_hook(self._after_forward, always_call=True)

    def _before_forward(self, layers: CheckpointedLayers, module: nn.Module, args: object) -> None:
        if module in self._offloading:  # PyTorch calls no hook after a forward that Ctrl-C has ended
            self._offloading.pop(module).close()
        if not torch.is_grad_enabled():
            return
        stack = ExitStack()
        self._open_forwards.append(stack)
        if self.enabled:
            stack.enter_context(layers.within_budget(self.budget))
        if self.enabled and gpu.is_available() and layers.are_recomputed:
            offloading = self._offloading[module] = stack.enter_context(ExitStack())
            offloading.enter_context(saved_tensors_hooks(_offload, _reload))

    def _after_forward(self, module: nn.Module, args: object, output: object) -> None:
        self._offloading.pop(module, None)
        if torch.is_grad_enabled() and self._open_forwards:
            self._open_forwards.pop().close()


class ActivationBudget:
    """Counts the bytes of the activations that one model keeps, and says whether another layer's would fit."""

    def __init__(self) -> None:
        self.held = 0  # bytes
        self._references: Counter[int] = Counter()  # by the address of a storage, which several tensors may share

    def fits(self, layer_input: Tensor) -> bool:
        """Whether the activations of a layer with this input can be kept."""
        if gpu.is_gpu(layer_input.device):
            return False
        return self.held + ACTIVATIONS_PER_INPUT * layer_input.nbytes <= memory.CPU_ALLOWANCE["activations"]

    def counting(self) -> AbstractContextManager[None]:
        """Count what autograd saves inside the block, for as long as it holds it."""
        return saved_tensors_hooks(self._add, lambda saved: saved)

    def _add(self, tensor: Tensor) -> Tensor:
        """Return the tensor for the graph to hold. It counts until the graph drops it, unless it is a weight."""
        saved = tensor.detach()
        if _is_weight(tensor):
            return saved
        storage = saved.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        if address not in self._references:
            self.held += size
        self._references[address] += 1
        weakref.finalize(saved, self._remove, address, size)
        return saved

    def _remove(self, address: int, size: int) -> None:
        self._references[address] -= 1
        if not self._references[address]:
            del self._references[address]
            self.held -= size


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _offload(tensor: Tensor) -> Tensor | Parked:
    if tensor.nbytes < MIN_OFFLOAD_BYTES or _is_weight(tensor) or not gpu.is_gpu(tensor.device):
        return tensor.detach()
    return Parked.of(tensor) or tensor.detach()


def _reload(saved: Tensor | Parked) -> Tensor:
    return saved.fetch() if isinstance(saved, Parked) else saved
