"""LoRA over quantised weights: `x @ dequantize(W).T + bias + scale * (x @ A.T) @ B.T`, forward and backward.

Projections that share an input are stacked, so that they cost one product for W and one for A. The weights are
dequantised into a scratch buffer for each product and never kept. The products themselves go to cuBLAS.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastmm.kernels import first_use, layer_ops
from fastmm.kernels.layer_ops import CodedScales, EightBit, FourBit, Weight


@dataclass(frozen=True)
class Adapter:
    down: Tensor  # A: (rank, inputs)
    up: Tensor  # B: (outputs, rank)
    scale: float


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Tensor | None  # frozen
    adapter: Adapter | None


def project(
    x: Tensor, projections: Sequence[Projection], activation: str | None = None, ops: ModuleType | None = None
) -> Tensor:
    """All the projections of `x`, side by side. The products with W run in `x`'s dtype.

    With `activation`, `x` holds a gate and an up projection side by side, and what is projected is
    `activation(gate) * up`. That product is not kept either: the backward makes it again.
    """
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    adapters = [projection.adapter for projection in projections if projection.adapter]
    matrices = [matrix for adapter in adapters for matrix in (adapter.down, adapter.up)]
    in_adapters_dtype = adapters and not torch.is_autocast_enabled(x.device.type)  # as in PEFT
    plan = _Plan(projections, activation, ops or ops_for(x), matrices[0].dtype if in_adapters_dtype else x.dtype)
    output = _Project.apply(plan, rows, *matrices)
    return output.view(*x.shape[:-1], output.shape[1])


def dequantized(weights: Sequence[Weight], dtype: torch.dtype, ops: ModuleType) -> Tensor:
    """The weights, one under another."""
    sizes = [weight.shape[0] for weight in weights]
    stack = weights[0].scales.new_empty(sum(sizes), weights[0].shape[1], dtype=dtype)
    for weight, part in zip(weights, stack.split(sizes), strict=True):
        ops.dequantize(weight, part)
    return stack


def ops_for(x: Tensor) -> ModuleType:
    return checked_ops(x.device, x.dtype) if x.is_cuda else layer_ops


def triton_ops() -> ModuleType:
    from fastmm.kernels import layer_ops_triton

    return layer_ops_triton


@functools.cache
def checked_ops(device: torch.device, dtype: torch.dtype) -> ModuleType:
    problems = {kernel: problem for kernel, problem in self_check(device, dtype).items() if problem}
    for kernel, problem in problems.items():
        first_use.announce(kernel, problem, device, dtype)
    return layer_ops if problems else triton_ops()


def self_check(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Each Triton kernel's problem on this device, or None. Dequantisation must match to the bit."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def octets(*shape: int) -> Tensor:
        return torch.randint(256, shape, generator=generator).to(device, torch.uint8)

    coded = CodedScales(normal(256), normal(1), 256, normal())
    weights = (
        FourBit((5, 320), octets(800), normal(16), normal(25), 64, None),
        FourBit((5, 320), octets(800), normal(16), octets(25), 64, coded),
        EightBit((5, 320), octets(5, 320).view(torch.int8), normal(5)),
    )
    both, grad, gain = (tensor.to(dtype) for tensor in (normal(3, 640), normal(3, 320), normal(320)))

    def gating(ops: ModuleType) -> list[Tensor]:
        return [
            x for name in layer_ops.ACTIVATIONS for x in (ops.gate(both, name), *ops.gate_backward(both, grad, name))
        ]

    def norm(ops: ModuleType) -> list[Tensor]:
        return [ops.rms_norm_backward(grad, gain, grad.flip(0), 1.0, 1e-6)]

    check, near = functools.partial(first_use.problem_with, triton_ops, layer_ops), first_use.rounding_tolerance(dtype)
    return {
        "dequantisation": check(lambda ops: [dequantized(weights, dtype, ops)], 0.0),
        "gated activation": check(gating, near),
        "RMS norm": check(norm, near),
    }


@dataclass(frozen=True)
class _Plan:
    projections: Sequence[Projection]
    activation: str | None
    ops: ModuleType
    adapter_dtype: torch.dtype

    def stack(self, dtype: torch.dtype) -> Tensor:
        return dequantized([projection.weight for projection in self.projections], dtype, self.ops)

    def columns(self) -> list[slice]:
        return _spans([projection.weight.shape[0] for projection in self.projections])

    def adapters(self) -> list[tuple[float, slice, slice]]:
        """Each adapter's scale, its columns of the output, and its columns of `x @ A.T`."""
        found = [(p.adapter, columns) for p, columns in zip(self.projections, self.columns(), strict=True) if p.adapter]
        ranks = _spans([len(adapter.down) for adapter, _ in found])
        return [(adapter.scale, columns, rank) for (adapter, columns), rank in zip(found, ranks, strict=True)]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, given: Tensor, *matrices: Tensor) -> Tensor:
        dtype, low = plan.adapter_dtype, None
        with torch.autocast(given.device.type, enabled=False):
            x = plan.ops.gate(given, plan.activation) if plan.activation else given
            output = linear(x, plan.stack(x.dtype))
            for projection, columns in zip(plan.projections, plan.columns(), strict=True):
                if projection.bias is not None:
                    output[:, columns] += projection.bias
            if matrices:
                low = linear(x.to(dtype), torch.cat(matrices[::2]).to(dtype))
                for (scale, columns, rank), up in zip(plan.adapters(), matrices[1::2], strict=True):
                    _add_product(output[:, columns], low[:, rank], up.to(dtype).T, scale)
        ctx.plan = plan
        ctx.save_for_backward(given if matrices or plan.activation else None, low, *matrices)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (x, low, *matrices) = ctx.plan, ctx.saved_tensors
        dtype, adapters = plan.adapter_dtype, plan.adapters()
        with torch.autocast(grad.device.type, enabled=False):
            narrowed = grad.to(dtype)
            grad_ups = [(narrowed[:, columns].T @ low[:, rank]) * scale for scale, columns, rank in adapters]
            pulled = [
                (narrowed[:, at] @ up.to(dtype)) * scale
                for (scale, at, _), up in zip(adapters, matrices[1::2], strict=True)
            ]
            grad_low = torch.cat(pulled, 1) if pulled else None

            grad_x = None
            if ctx.needs_input_grad[1]:
                grad_x = grad @ plan.stack(grad.dtype)
                if grad_low is not None:
                    _add_product(grad_x, grad_low, torch.cat(matrices[::2]).to(dtype), 1.0)
            if plan.activation and grad_x is not None:
                grad_x, x = plan.ops.gate_backward(x, grad_x, plan.activation)
            elif plan.activation:
                x = plan.ops.gate(x, plan.activation)
            if grad_low is None:
                return None, grad_x
            grad_downs = grad_low.T @ x.to(dtype)
        pairs = zip((grad_downs[rank] for _, _, rank in adapters), grad_ups, strict=True)
        return None, grad_x, *(matrix for pair in pairs for matrix in pair)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *accumulate(sizes)])]
