"""A frozen RMS norm that keeps only its input for the backward, and not the fp32 copies that autograd would keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.kernels.lora import ops_for


def install_rms_norm(module: nn.Module) -> None:
    """Take a module over if experiment shows it to be `x / rms(x) * (offset + weight)`. Gemma's offset is 1."""
    if not type(module).__name__.endswith("RMSNorm"):
        return
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if epsilon is None or weight is None or weight.is_meta or weight.ndim != 1:
        return
    x = torch.linspace(-1, 3, len(weight), device=weight.device)[None]
    normalized = x * (x.square().mean() + epsilon).rsqrt()
    with torch.no_grad():
        try:
            found = module.forward(x).float()
        except (RuntimeError, TypeError):  # it takes a gate, or another shape
            return
        for offset in (0.0, 1.0):
            if torch.allclose(found, normalized * (offset + weight.float()), rtol=1e-4, atol=1e-6):
                module.forward = RMSNormForward(module, offset, epsilon)
                return


class RMSNormForward:
    """The `forward` of an RMS norm. It steps in only where the weight is frozen and the input needs a gradient."""

    def __init__(self, module: nn.Module, offset: float, epsilon: float) -> None:
        self.module = module
        self.fallback = module.forward
        self.offset = offset
        self.epsilon = epsilon

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or self.module.weight.requires_grad or not (torch.is_grad_enabled() and x.requires_grad):
            return self.fallback(x, *args, **kwargs)
        return _RMSNormFunction.apply(x, self.fallback, self.module.weight, self.offset, self.epsilon)


class _RMSNormFunction(torch.autograd.Function):
    """The forward is the module's own, so its result is the same to the bit. The backward is the kernel's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, own_forward: Callable[[Tensor], Tensor], weight: Tensor, offset: float, epsilon: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.offset = offset
        ctx.epsilon = epsilon
        return own_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        row_grads = grad.reshape(-1, x.shape[-1]).contiguous()
        grad_x = ops_for(x).rms_norm_backward(rows, weight, row_grads, ctx.offset, ctx.epsilon)
        return grad_x.view(x.shape), None, None, None, None
