"""LoRA over quantised weights: `x @ dequantize(W).T + bias + scale * (x @ A.T) @ B.T`, forward and backward.

Projections that share an input are stacked, so that they cost one product for W and one for A. The weights are
dequantised into a scratch buffer for each product and never kept. The products themselves go to cuBLAS.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastmm.kernels import first_use, layer_ops
from fastmm.kernels.layer_ops import EightBit, FourBit, LayerOps, NestedScales, Weight


@dataclass(frozen=True)
class Adapter:
    """The LoRA matrices of one linear layer."""

    down: Tensor  # A: (rank, inputs)
    up: Tensor  # B: (outputs, rank)
    scale: float


@dataclass(frozen=True)
class Projection:
    """One quantised linear layer, with its adapter if it has one."""

    weight: Weight
    bias: Tensor | None  # frozen
    adapter: Adapter | None


def project(
    x: Tensor, projections: Sequence[Projection], activation: str | None = None, ops: LayerOps | None = None
) -> Tensor:
    """Return all the projections of `x`, side by side. The products with W run in `x`'s dtype.

    With `activation`, `x` holds a gate and an up projection side by side, and what is projected is
    `activation(gate) * up`. That product is not saved either: the backward computes it again.
    """
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    matrices = []
    for projection in projections:
        if projection.adapter is not None:
            matrices += [projection.adapter.down, projection.adapter.up]
    adapter_dtype = x.dtype
    if matrices and not torch.is_autocast_enabled(x.device.type):  # as in PEFT
        adapter_dtype = matrices[0].dtype
    plan = _Plan(projections, activation, ops or ops_for(x), adapter_dtype)
    output = _Project.apply(plan, rows, *matrices)
    return output.view(*x.shape[:-1], output.shape[1])


def dequantized(weights: Sequence[Weight], dtype: torch.dtype, ops: LayerOps) -> Tensor:
    """Return the weights' values in one new `(all outputs, inputs)` matrix."""
    sizes = [weight.shape[0] for weight in weights]
    stacked = weights[0].scales.new_empty(sum(sizes), weights[0].shape[1], dtype=dtype)
    for weight, part in zip(weights, stacked.split(sizes), strict=True):
        ops.dequantize(weight, part)
    return stacked


def ops_for(x: Tensor) -> LayerOps:
    """Return the implementation that suits `x`'s device and dtype."""
    if x.is_cuda:
        return checked_ops(x.device, x.dtype)
    return layer_ops


def triton_ops() -> LayerOps:
    """Return the Triton implementation. Triton is imported only now, since not every machine has it."""
    from fastmm.kernels import layer_ops_triton

    return layer_ops_triton


@functools.cache
def checked_ops(device: torch.device, dtype: torch.dtype) -> LayerOps:
    """Return the Triton kernels if all pass their check on this device, and otherwise PyTorch's, with a warning."""
    problems = self_check(device, dtype)
    if not any(problems.values()):
        return triton_ops()
    for kernel, problem in problems.items():
        if problem is not None:
            first_use.warn_of_fallback(kernel, problem, device, dtype)
    return layer_ops


def self_check(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Return each Triton kernel's problem on this device, or None. Dequantisation must match to the bit."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def octets(*shape: int) -> Tensor:
        return torch.randint(256, shape, generator=generator).to(device, torch.uint8)

    nested = NestedScales(normal(256), normal(1), 256, normal())
    weights = (
        FourBit((5, 320), octets(800), normal(16), normal(25), 64, None),
        FourBit((5, 320), octets(800), normal(16), octets(25), 64, nested),
        EightBit((5, 320), octets(5, 320).view(torch.int8), normal(5)),
    )
    gate_up = normal(3, 640).to(dtype)
    grad = normal(3, 320).to(dtype)
    norm_weight = normal(320).to(dtype)

    def dequantisation(ops: LayerOps) -> list[Tensor]:
        return [dequantized(weights, dtype, ops)]

    def gating(ops: LayerOps) -> list[Tensor]:
        results = []
        for activation in layer_ops.ACTIVATIONS:
            results.append(ops.gate(gate_up, activation))
            results.extend(ops.gate_backward(gate_up, grad, activation))
        return results

    def norm(ops: LayerOps) -> list[Tensor]:
        return [ops.rms_norm_backward(grad, norm_weight, grad.flip(0), 1.0, 1e-6)]

    reference: LayerOps = layer_ops
    tolerance = first_use.rounding_tolerance(dtype)
    return {
        "dequantisation": first_use.find_problem(triton_ops, reference, dequantisation, 0.0),
        "gated activation": first_use.find_problem(triton_ops, reference, gating, tolerance),
        "RMS norm": first_use.find_problem(triton_ops, reference, norm, tolerance),
    }


class _Plan:
    """The arguments of `_Project` that take no gradient, and where each projection lies in the stacked products."""

    def __init__(
        self, projections: Sequence[Projection], activation: str | None, ops: LayerOps, adapter_dtype: torch.dtype
    ) -> None:
        self.activation = activation
        self.ops = ops
        self.adapter_dtype = adapter_dtype
        self.weights: list[Weight] = []
        self.biases: list[tuple[Tensor, slice]] = []  # each with its columns of the output
        self.adapters: list[tuple[float, slice, slice]] = []  # scale, columns of the output, columns of `x @ A.T`

        columns = ranks = slice(0, 0)
        for projection in projections:
            self.weights.append(projection.weight)
            columns = slice(columns.stop, columns.stop + projection.weight.shape[0])
            if projection.bias is not None:
                self.biases.append((projection.bias, columns))
            if projection.adapter is not None:
                ranks = slice(ranks.stop, ranks.stop + len(projection.adapter.down))
                self.adapters.append((projection.adapter.scale, columns, ranks))

    def stacked_weight(self, dtype: torch.dtype) -> Tensor:
        return dequantized(self.weights, dtype, self.ops)


class _Context(Protocol):
    """What `_Project` keeps on autograd's context."""

    plan: _Plan
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class _Project(torch.autograd.Function):
    """`matrices` are A and B of the first adapter, then A and B of the second, and so on."""

    @staticmethod
    def forward(ctx: _Context, plan: _Plan, rows: Tensor, *matrices: Tensor) -> Tensor:
        downs, ups = matrices[::2], matrices[1::2]
        dtype = plan.adapter_dtype
        low_rank = None
        with torch.autocast(rows.device.type, enabled=False):
            x = rows
            if plan.activation:
                x = plan.ops.gate(rows, plan.activation)
            output = linear(x, plan.stacked_weight(x.dtype))
            for bias, columns in plan.biases:
                output[:, columns] += bias
            if matrices:
                low_rank = linear(x.to(dtype), torch.cat(downs).to(dtype))
                for (scale, columns, ranks), up in zip(plan.adapters, ups, strict=True):
                    _add_product(output[:, columns], low_rank[:, ranks], up.to(dtype).T, scale)

        ctx.plan = plan
        if matrices or plan.activation:
            ctx.save_for_backward(rows, low_rank, *matrices)
        else:
            ctx.save_for_backward(None, None)  # a frozen layer's backward does not read its input
        return output

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        x, low_rank, *matrices = ctx.saved_tensors
        downs, ups = matrices[::2], matrices[1::2]
        dtype = plan.adapter_dtype
        with torch.autocast(grad.device.type, enabled=False):
            adapter_grad = grad.to(dtype)
            grad_ups = []
            grad_low_rank_parts = []
            for (scale, columns, ranks), up in zip(plan.adapters, ups, strict=True):
                grad_ups.append((adapter_grad[:, columns].T @ low_rank[:, ranks]) * scale)
                grad_low_rank_parts.append((adapter_grad[:, columns] @ up.to(dtype)) * scale)
            if matrices:
                grad_low_rank = torch.cat(grad_low_rank_parts, 1)

            grad_x = None
            if ctx.needs_input_grad[1]:
                grad_x = grad @ plan.stacked_weight(grad.dtype)
                if matrices:
                    _add_product(grad_x, grad_low_rank, torch.cat(downs).to(dtype), 1.0)
            if plan.activation and grad_x is not None:
                grad_x, x = plan.ops.gate_backward(x, grad_x, plan.activation)
            elif plan.activation:
                x = plan.ops.gate(x, plan.activation)
            if not matrices:
                return None, grad_x
            grad_downs = grad_low_rank.T @ x.to(dtype)

        grad_matrices = []
        for (_, _, ranks), grad_up in zip(plan.adapters, grad_ups, strict=True):
            grad_matrices += [grad_downs[ranks], grad_up]
        return None, grad_x, *grad_matrices


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    """Add `scale * left @ right` to `total` in place."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)
