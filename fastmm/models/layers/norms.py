"""A frozen RMS norm that keeps only its input for the backward, and not the fp32 copies that autograd would keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.kernels.layer_ops import Norm, rms_norm, rms_norm_backward
from fastmm.models.layers.wide import in_float16, norm_dtype
from fastmm.utils import gpu


def as_rms_norm(module: nn.Module) -> Norm | None:
    """Return the kernel's parameters for a module if a probe shows it to be an RMS norm, and otherwise None."""
    if not type(module).__name__.endswith("RMSNorm"):
        return None
    epsilon = norm_epsilon(module)
    weight = getattr(module, "weight", None)
    if epsilon is None or weight is None or weight.is_meta or weight.ndim != 1:
        return None
    x = torch.linspace(-1, 3, len(weight), device=weight.device)[None]
    normalized = x * (x.square().mean() + epsilon).rsqrt()
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        try:
            found = module.forward(x).float()
        except (RuntimeError, TypeError):  # it takes a gate, or another shape
            return None
        for offset in (0.0, 1.0):
            if torch.allclose(found, normalized * (offset + weight.float()), rtol=1e-4, atol=1e-6):
                return Norm(weight, offset, epsilon)
    return None


def norm_epsilon(module: nn.Module) -> float | None:
    """Return a norm's epsilon, under either of its names."""
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


class RMSNormForward:
    """The `forward` of a frozen RMS norm. It uses the kernel on a GPU, and for an fp16 model's fp32 residual stream."""

    def __init__(self, module: nn.Module, norm: Norm) -> None:
        self.module: Any = module
        self.fallback = module.forward
        self.offset = norm.offset
        self.epsilon = norm.epsilon

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        weight = self.module.weight
        is_stream = x.dtype == torch.float32 and in_float16(x) and weight.device == x.device
        by_kernel = is_stream or (gpu.is_gpu(x.device) and (x.dtype, x.device) == (weight.dtype, weight.device))
        needs_grad = torch.is_grad_enabled() and x.requires_grad
        if args or kwargs or weight.requires_grad or not (by_kernel or needs_grad):
            return self.fallback(x, *args, **kwargs)
        if not by_kernel:
            return _RMSNormFunction.apply(x, self.fallback, Norm(weight, self.offset, self.epsilon))
        norm = Norm(weight, self.offset, self.epsilon, norm_dtype(self.module, x))

        def forward(x: Tensor) -> Tensor:
            return rms_norm(x.reshape(-1, x.shape[-1]).contiguous(), norm).view(x.shape)

        return _RMSNormFunction.apply(x, forward, norm) if needs_grad else forward(x)


class _RMSNormFunction(torch.autograd.Function):
    """An RMS norm with the given forward, whose result is therefore unchanged, and with the kernel's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own_forward: Callable[[Tensor], Tensor], norm: Norm) -> Tensor:
        ctx.save_for_backward(x)
        ctx.norm = norm
        return own_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        row_grads = grad.reshape(-1, x.shape[-1]).contiguous()
        return rms_norm_backward(rows, row_grads, ctx.norm).view(x.shape), None, None
