"""One backward through a prompt, however many micro-batches its completions are spread over.

Every micro-batch but the last borrows the prefix: its backward stops there, and the gradient is accumulated. The last
one releases it: its backward adds the accumulated gradient to its own, and goes on through the prompt. That is still an
ordinary `loss.backward()`, so DDP's reduction and the fp16 gradient scaler see nothing unusual.

Prompts with a shared prefix all borrow it, so their backward and its own may fall in the same pass. Of the nodes
that are ready, autograd runs the newest first. The node that releases a prefix is therefore made before any that
borrows it, and runs after them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastmm.engine.types import Prefix
from fastmm.prompts.prompt import Prompt


@dataclass
class _Accumulated:
    gradients: dict[int, Tensor] = field(default_factory=dict)  # in fp32: many small fp16 terms would round away
    is_passed_on: bool = False


class DeferredBackward:
    """Tensors that several losses use, and whose own backward runs once, with the last of those."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._accumulated = _Accumulated()
        self._released = self._through_accumulator(is_last=True)

    def borrow(self) -> list[Tensor]:
        """Return the tensors for a loss whose backward stops at them."""
        return self._through_accumulator(is_last=False)

    def release(self) -> list[Tensor]:
        """Return the tensors for the last loss, whose backward goes on with the sum of all the gradients."""
        return self._released

    def _through_accumulator(self, is_last: bool) -> list[Tensor]:
        tensors = list(self._tensors)
        indices = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        inputs = [tensors[index] if is_last else tensors[index].detach().requires_grad_() for index in indices]
        if inputs:
            outputs = _AccumulateGradients.apply(self._accumulated, is_last, *inputs)
            for index, output in zip(indices, outputs, strict=True):
                tensors[index] = output
        return tensors


class OpenPrefix:
    """A prefix whose autograd graph is waiting for its backward.

    Unless that `is_deferred`, all its uses are in one backward pass, and autograd needs no help. The prompts in `pack`
    have the same graph, so that pass is theirs too.
    """

    def __init__(self, prefix: Prefix, is_deferred: bool = True, pack: Collection[Prompt] = ()) -> None:
        self.prefix = prefix
        self.pack = pack
        self._tensors = DeferredBackward(prefix.tensors()) if is_deferred else None

    def borrow(self) -> Prefix:
        """Return the prefix for a micro-batch or a longer prompt, whose backward stops at it."""
        return self.prefix.with_tensors(self._tensors.borrow()) if self._tensors else self.prefix

    def release(self) -> Prefix:
        """Return the prefix for the last micro-batch, whose backward goes on through the prompt."""
        return self.prefix.with_tensors(self._tensors.release()) if self._tensors else self.prefix


class _AccumulateGradients(torch.autograd.Function):
    """The identity. It is one node for all the tensors, so a backward through any of them passes on every gradient."""

    @staticmethod
    def forward(ctx: Any, accumulated: _Accumulated, is_last: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.accumulated = accumulated
        ctx.is_last = is_last
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        accumulated: _Accumulated = ctx.accumulated
        if accumulated.is_passed_on and not ctx.is_last:
            raise RuntimeError(
                "A gradient reached a shared prompt after that prompt's own backward, and would be lost. Call "
                "backward once for each micro-batch, in the order in which they were scored."
            )
        accumulated.is_passed_on = ctx.is_last
        sums = accumulated.gradients
        passed_on: list[Tensor | None] = [None] * len(grads)
        for index, grad in enumerate(grads):
            if grad is not None and index in sums:
                sums[index] += grad
            elif grad is not None:
                sums[index] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
            if ctx.is_last:
                passed_on[index] = sums.pop(index, None)
        return None, None, *passed_on
