"""One backward through a prompt, however many micro-batches its completions are spread over.

Every micro-batch but the last borrows the prefix: its backward stops there, and leaves a gradient behind. The last
one settles: its backward adds those gradients to its own, and goes on through the prompt. That is still an ordinary
`loss.backward()`, so DDP's reduction and the fp16 gradient scaler see nothing unusual.
"""

from typing import Any

import torch
from torch import Tensor

from fastmm.engine.prefill import Prefix


class OpenPrefix:
    """A prefix whose graph is waiting for its backward."""

    def __init__(self, prefix: Prefix) -> None:
        self._prefix = prefix
        self._owed: dict[int, Tensor] = {}  # in fp32: many small fp16 terms would round away

    def borrow(self) -> Prefix:
        return self._through_junction(settle=False)

    def settle(self) -> Prefix:
        return self._through_junction(settle=True)

    def _through_junction(self, settle: bool) -> Prefix:
        tensors = self._prefix.tensors()
        live = [tensor if settle else tensor.detach().requires_grad_() for tensor in tensors if tensor.requires_grad]
        joined = iter(_Junction.apply(self._owed, settle, *live) if live else ())
        return self._prefix.with_tensors(next(joined) if tensor.requires_grad else tensor for tensor in tensors)


class _Junction(torch.autograd.Function):
    """The identity. It is one node for all the tensors, so using any of them settles them all."""

    @staticmethod
    def forward(ctx: Any, owed: dict[int, Tensor], settle: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.owed, ctx.settle = owed, settle
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        owed: dict[int, Tensor] = ctx.owed
        for index, grad in enumerate(grads):
            if grad is not None and index in owed:
                owed[index] += grad
            elif grad is not None:
                owed[index] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        return None, None, *(owed.pop(index, None) if ctx.settle else None for index in range(len(grads)))
