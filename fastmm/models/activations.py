"""What `use_gradient_checkpointing="unsloth"` does with a layer's activations, by how much room there is.

With plenty, they are kept, and nothing is recomputed. With less, only the layer's input is kept. With little, that
input moves to host memory.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from fastmm.models import memory
from fastmm.scoped import override_attr

MIN_BYTES = 1 << 20  # a smaller input is not worth moving
RESERVE_SHARE = 0.25  # of the device stays free for the backward,
LAYER_INPUTS = 48  # or this many times a layer's input: about what running and differentiating a layer takes


class Activations:
    """Stands in front of each layer's checkpoint function. It does so per forward, since trainers replace those."""

    def __init__(self, model: nn.Module) -> None:
        self.enabled = True
        self.held = 0  # bytes, in layers that were kept
        self._uses: Counter[int] = Counter()  # by storage
        self._entered: list[ExitStack] = []
        claimed: set[nn.Module] = set()
        for owner in reversed([module for module in model.modules() if isinstance(module, PreTrainedModel)]):
            if layers := [m for m in owner.modules() if hasattr(m, "gradient_checkpointing") and m not in claimed]:
                claimed.update(layers)
                owner.register_forward_pre_hook(partial(self._enter, layers))
                owner.register_forward_hook(self._leave, always_call=True)

    def _enter(self, layers: list[Any], *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._entered.append(stack := ExitStack())
        for layer in layers if self.enabled else ():
            if layer.gradient_checkpointing:
                run = partial(self._run, layer._gradient_checkpointing_func)
                stack.enter_context(override_attr(layer, "_gradient_checkpointing_func", run))

    def _leave(self, *_: Any) -> None:
        if torch.is_grad_enabled() and self._entered:
            self._entered.pop().close()

    def _run(self, checkpoint: Callable[..., Any], layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        fits = first is not None and LAYER_INPUTS * first.nbytes <= memory.spare(first.device, "activations", self.held)
        if fits and not kwargs:
            with saved_tensors_hooks(partial(_Kept, self), _Kept.tensor):
                return layer(*args)
        with saved_tensors_hooks(_put_away, _bring_back):  # all that a checkpointed layer saves is its input
            return checkpoint(layer, *args, **kwargs)

    def count(self, tensor: Tensor, change: int) -> None:
        storage = tensor.untyped_storage()
        before = self._uses[storage.data_ptr()]
        self._uses[storage.data_ptr()] += change
        self.held += storage.nbytes() * (bool(before + change) - bool(before))
        if before + change == 0:
            del self._uses[storage.data_ptr()]


class _Kept:
    """A saved tensor, which counts as held for as long as its graph holds it. Weights are there anyway."""

    def __init__(self, owner: Activations, tensor: Tensor) -> None:
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        self._owner, self._tensor = None if is_weight else owner, tensor.detach()
        if self._owner:
            self._owner.count(self._tensor, 1)

    def tensor(self) -> Tensor:
        return self._tensor

    def __del__(self) -> None:
        if self._owner:
            self._owner.count(self._tensor, -1)


def _put_away(tensor: Tensor) -> tuple[Tensor, torch.device]:
    found = memory.memory(tensor.device) if tensor.nbytes >= MIN_BYTES else None
    if found is None or found[0] >= max(RESERVE_SHARE * found[1], LAYER_INPUTS * tensor.nbytes):
        return tensor.detach(), tensor.device
    # Both copies run on the stream that made the tensor, so they are ordered with its uses.
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _bring_back(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
