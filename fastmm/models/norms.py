"""A frozen RMS norm that keeps only its input for the backward, and not the fp32 copies that autograd would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastmm.kernels.lora import ops_for


def slim_norm(module: Any) -> None:
    """Take the module over if experiment shows it to be `x / rms(x) * (offset + weight)`. Gemma's offset is 1."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if (
        not type(module).__name__.endswith("RMSNorm")
        or epsilon is None
        or weight is None
        or weight.is_meta
        or weight.ndim != 1
    ):
        return
    x = torch.linspace(-1, 3, len(weight), device=weight.device)[None]
    unit = x * (x.square().mean() + epsilon).rsqrt()
    with torch.no_grad():
        try:
            found = module.forward(x).float()
        except (RuntimeError, TypeError):  # it takes a gate, or another shape
            return
        for offset in (0.0, 1.0):
            if torch.allclose(found, unit * (offset + weight.float()), 1e-4, 1e-6):
                module.forward = SlimNorm(module, offset, epsilon)
                return


class SlimNorm:
    def __init__(self, module: Any, offset: float, epsilon: float) -> None:
        self.module, self.fallback, self.offset, self.epsilon = module, module.forward, offset, epsilon

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.module.weight.requires_grad or not (torch.is_grad_enabled() and x.requires_grad):
            return self.fallback(x, *args, **kwargs)
        return _Recomputing.apply(x, self.fallback, self.module.weight, self.offset, self.epsilon)


class _Recomputing(torch.autograd.Function):
    """The forward is the module's own, so its result is the same to the bit."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own: Callable[[Tensor], Tensor], weight: Tensor, *constants: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.constants = constants
        return own(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, grads = (tensor.reshape(-1, x.shape[-1]).contiguous() for tensor in (x, grad))
        return ops_for(x).rms_norm_backward(rows, weight, grads, *ctx.constants).view(x.shape), None, None, None, None
