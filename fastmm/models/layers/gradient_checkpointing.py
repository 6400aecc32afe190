"""Gradient checkpointing: the loader's `use_gradient_checkpointing` setting, and what runs a checkpointed layer.

transformers runs such a layer through its `_gradient_checkpointing_func`. This file alone replaces that function, and
only for the length of a forward, since trainers set it afresh whenever they switch checkpointing on.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastmm.models.layers.activations import ActivationBudget, offloading
from fastmm.models.structure import ModelStructure
from fastmm.utils.hf_compat import switch_checkpointing
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import override_attr

LayerCall = Callable[..., object]
ContextFactory = Callable[[], AbstractContextManager[None]]


def set_checkpointing(model: nn.Module, setting: bool | str) -> None:
    """Apply `use_gradient_checkpointing`. `activations.py` says what "unsloth" does."""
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

    def non_reentrant(self) -> AbstractContextManager[None]:
        """Force the non-reentrant form. The reentrant one gives cached keys and an encoder's LoRA no gradient."""
        return self._changed(non_reentrant=True)

    def running_in(self, context: ContextFactory) -> AbstractContextManager[None]:
        """Run each layer inside a fresh `context()`, which holds for its recomputation in the backward too."""
        return self._changed(context=context)

    def within_budget(self, budget: ActivationBudget) -> AbstractContextManager[None]:
        """Keep a layer's activations if they fit in `budget`, and otherwise recompute it from an offloadable input."""
        return self._changed(budget=budget)

    @contextmanager
    def _changed(self, **changes: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.layers:
                if layer.gradient_checkpointing:
                    current = cast(LayerCall, layer._gradient_checkpointing_func)
                    wrapped = current if isinstance(current, _CheckpointFunction) else _CheckpointFunction(current)
                    function = replace(wrapped, **changes)
                    stack.enter_context(override_attr(layer, "_gradient_checkpointing_func", function))
            yield


@dataclass(frozen=True)
class _CheckpointFunction:
    """The replacement for a layer's `_gradient_checkpointing_func`. Nested changes set fields, and do not rewrap."""

    original: LayerCall
    non_reentrant: bool = False
    context: ContextFactory | None = None
    budget: ActivationBudget | None = None

    def __call__(self, layer: LayerCall, *args: object, **kwargs: object) -> object:
        if not (kwargs or torch.is_grad_enabled()):  # a checkpoint would still save the random state
            return layer(*args)
        if self.budget is None:
            return self._checkpoint(layer, *args, **kwargs)
        if args and not kwargs and isinstance(args[0], Tensor) and self.budget.fits(args[0]):
            with self.budget.counting():
                return layer(*args)
        with offloading():  # all that a checkpointed layer saves is its input
            return self._checkpoint(layer, *args, **kwargs)

    def _checkpoint(self, layer: LayerCall, *args: object, **kwargs: object) -> object:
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
        if not torch.is_grad_enabled():
            return
        stack = ExitStack()
        self._open_forwards.append(stack)
        if self.enabled:
            stack.enter_context(layers.within_budget(self.budget))

    def _after_forward(self, module: nn.Module, args: object, output: object) -> None:
        if torch.is_grad_enabled() and self._open_forwards:
            self._open_forwards.pop().close()
