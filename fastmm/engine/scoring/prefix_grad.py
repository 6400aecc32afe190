"""One backward through a prompt, however many micro-batches its completions are spread over.

Every micro-batch but the last borrows the prefix: its backward stops there, and the gradient is accumulated. The last
one releases it: its backward adds the accumulated gradient to its own, and goes on through the prompt. That is still an
ordinary `loss.backward()`, so DDP's reduction and the fp16 gradient scaler see nothing unusual.

    loss -> _Accumulate -> (nothing)                     borrowed
    loss -> _Accumulate -> _PassOn -> prompt -> weights  released

Prompts with a shared prefix all borrow it, so their backward and its own may fall in the same pass. Autograd has a
thread for each device, and only an edge makes one node wait for another. But a borrower cannot have an edge into the
prefix's graph, since it is made before its pass is known, and a pass runs all that it can reach. So every use has an
edge to a `_Barrier`, which stands for that graph, and runs it in the pass that releases the prefix:

    loss -> _Accumulate -> _Barrier -> weights           and within the barrier: _PassOn -> shared prefix -> weights
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from fastmm.engine.prefill.prefix_tree import SharedPrefix
from fastmm.engine.types import Prefix
from fastmm.prompts.prompt import Prompt

LARGE_WEIGHT = 1 << 20  # elements, from which a barrier holds no copy of a weight's gradient


@dataclass
class _Sums:
    """The gradients so far, by their tensor's index. Each is on its tensor's device."""

    gradients: dict[int, Tensor] = field(default_factory=dict)  # in fp32: many small fp16 terms would round away
    is_passed_on: bool = False
    lock: Lock = field(default_factory=Lock)


class DeferredBackward:
    """Tensors that several losses use, and whose own backward runs once, with the last of those.

    Only if it `waits_for_borrowers` may that last backward also pass through a borrower.
    """

    def __init__(self, tensors: Sequence[Tensor], waits_for_borrowers: bool = False) -> None:
        self._tensors = tensors
        self._indices = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        self._sums = _Sums()
        self._waits = waits_for_borrowers
        if self._indices:
            # A link is an empty tensor, which is only there to give autograd an edge.
            self._link = _PassOn.apply(self._sums, *(tensors[index] for index in self._indices))
            if waits_for_borrowers:
                self._link = _Barrier.apply([self._link], *_graph_inputs(self._link))

    def borrow(self) -> list[Tensor]:
        """Return the tensors for a loss whose backward stops at them."""
        return self._accumulating(is_last=False)

    def release(self) -> list[Tensor]:
        """Return the tensors for the last loss, whose backward goes on with the sum of all the gradients."""
        return self._accumulating(is_last=True)

    def _accumulating(self, is_last: bool) -> list[Tensor]:
        tensors = list(self._tensors)
        if self._indices:
            link = self._link if is_last or self._waits else self._link.detach().requires_grad_()
            outputs = _Accumulate.apply(self._sums, is_last, [tensors[index] for index in self._indices], link)
            for index, output in zip(self._indices, outputs, strict=True):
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
        is_shared = isinstance(prefix, SharedPrefix)
        self._tensors = DeferredBackward(prefix.tensors(), waits_for_borrowers=is_shared) if is_deferred else None

    def borrow(self) -> Prefix:
        """Return the prefix for a micro-batch or a longer prompt, whose backward stops at it."""
        return self.prefix.with_tensors(self._tensors.borrow()) if self._tensors else self.prefix

    def release(self) -> Prefix:
        """Return the prefix for the last micro-batch, whose backward goes on through the prompt."""
        return self.prefix.with_tensors(self._tensors.release()) if self._tensors else self.prefix


class _Accumulate(torch.autograd.Function):
    """The identity, whose backward adds to the sums. Only the last use gives its link a gradient."""

    @staticmethod
    def forward(ctx: Any, sums: _Sums, is_last: bool, tensors: list[Tensor], link: Tensor) -> tuple[Tensor, ...]:
        ctx.sums, ctx.is_last, ctx.link = sums, is_last, link
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        sums: _Sums = ctx.sums
        with sums.lock:
            if sums.is_passed_on and not ctx.is_last:
                raise RuntimeError(
                    "A gradient reached a shared prompt after that prompt's own backward, and would be lost. Call "
                    "backward once for each micro-batch, in the order in which they were scored."
                )
            for index, grad in enumerate(grads):
                if grad is not None and index in sums.gradients:
                    sums.gradients[index] += grad
                elif grad is not None:
                    sums.gradients[index] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        return None, None, None, torch.empty_like(ctx.link) if ctx.is_last else None


class _PassOn(torch.autograd.Function):
    """A link whose backward gives the tensors their sums. It is one node, so a backward through any passes on all."""

    @staticmethod
    def forward(ctx: Any, sums: _Sums, *tensors: Tensor) -> Tensor:
        ctx.sums, ctx.count = sums, len(tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        sums: _Sums = ctx.sums
        with sums.lock:
            sums.is_passed_on = True
            return None, *(sums.gradients.pop(index, None) for index in range(ctx.count))


class _Barrier(torch.autograd.Function):
    """A link that stands for the graph from `inputs` to another link, and runs that graph if it gets a gradient.

    The weights' accumulators are behind it in the outer pass, so DDP's hooks fire once, on the whole gradient.
    """

    @staticmethod
    def forward(ctx: Any, inner: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.inner, ctx.inputs = inner[0], inputs  # it came in a list, so that autograd makes no edge to it
        ctx.set_materialize_grads(False)
        return torch.empty_like(ctx.inner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, *(None for _ in ctx.inputs)
        with ExitStack() as stack:
            for weight in ctx.inputs:
                # A user's hook fires in both passes, and must not see this gradient twice.
                if weight.is_leaf and (weight.numel() >= LARGE_WEIGHT or weight._backward_hooks):
                    stack.enter_context(weight.register_hook(partial(_add_at_once, weight)))
            grads = torch.autograd.grad(ctx.inner, ctx.inputs, grad, allow_unused=True)
        return None, *grads


def _add_at_once(weight: Tensor, grad: Tensor | None) -> Tensor | None:
    """Add a gradient to the weight's own, and return zeros that take no memory in its place."""
    if grad is None:
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    weight.grad += grad
    return grad.new_zeros(()).expand_as(grad)


def _graph_inputs(output: Tensor) -> list[Tensor]:
    """List what a tensor's graph begins with: its leaves, and the links of the prefixes that it borrows."""
    inputs: dict[Tensor, None] = {}
    pending: list[Any] = [output.grad_fn]
    seen = {None, output.grad_fn}
    while pending:
        node = pending.pop()
        if isinstance(getattr(node, "sums", None), _Sums) and getattr(node, "is_last", None) is False:
            inputs[node.link] = None
        elif hasattr(node, "variable"):
            inputs[node.variable] = None
        else:
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
    return list(inputs)
