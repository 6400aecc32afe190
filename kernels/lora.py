"""LoRA over frozen weights: `x @ W.T + bias + scale * (x @ A.T) @ B.T`, forward and backward.

Projections that share an input are stacked, so that they cost one product for A. Quantised weights are dequantised side
by side into a scratch buffer for each product, and never kept. The products themselves go to cuBLAS.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastmm.kernels.layer_ops import gate, gate_backward, scale_rows, scaled_gate, scaled_gate_backward
from fastmm.kernels.product import FEW_ROWS, stacked_product
from fastmm.kernels.weights import Dense, Weight, dequantized
from fastmm.utils import gpu


@dataclass(frozen=True)
class Adapter:
    """The LoRA matrices of one linear layer."""

    down: Tensor  # A: (rank, inputs)
    up: Tensor  # B: (outputs, rank)
    scale: float


@dataclass(frozen=True)
class Projection:
    """One frozen linear layer, with its adapter if it has one."""

    weight: Weight
    bias: Tensor | None  # frozen
    adapter: Adapter | None


def project(x: Tensor, projections: Sequence[Projection], activation: str | None = None, wide: bool = False) -> Tensor:
    """Return all the projections of `x`, side by side. The products with W run in `x`'s dtype.

    With `activation`, `x` holds a gate and an up projection side by side, and what is projected is
    `activation(gate) * up`. That product is not saved either: the backward computes it again.

    With `wide`, all the products run in fp16 on rows that are scaled down, and the result is scaled back in fp32.
    """
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    matrices = []
    for projection in projections:
        if projection.adapter is not None:
            matrices += [projection.adapter.down, projection.adapter.up]
    adapter_dtype = x.dtype
    if wide:
        adapter_dtype = torch.float16
    elif matrices and not torch.is_autocast_enabled(x.device.type):  # as in PEFT
        adapter_dtype = matrices[0].dtype
    plan = _Plan(projections, activation, adapter_dtype, wide)
    output = _Project.apply(plan, rows, *matrices)
    return output.view(*x.shape[:-1], output.shape[1])


class _Plan:
    """The arguments of `_Project` that take no gradient, and where each projection lies in the stacked products."""

    def __init__(
        self, projections: Sequence[Projection], activation: str | None, adapter_dtype: torch.dtype, wide: bool
    ) -> None:
        self.wide = wide
        self.activation = activation
        self.has_gradients = torch.is_grad_enabled()
        self.adapter_dtype = adapter_dtype
        self.weights: list[Weight] = []
        self.columns: list[slice] = []  # of the output, for each weight
        self.biases: list[tuple[Tensor, slice]] = []  # each with its columns of the output
        self.adapters: list[tuple[float, slice, slice]] = []  # scale, columns of the output, columns of `x @ A.T`

        columns = ranks = slice(0, 0)
        for projection in projections:
            self.weights.append(projection.weight)
            columns = slice(columns.stop, columns.stop + projection.weight.shape[0])
            self.columns.append(columns)
            if projection.bias is not None:
                self.biases.append((projection.bias, columns))
            if projection.adapter is not None:
                ranks = slice(ranks.stop, ranks.stop + projection.adapter.down.shape[0])
                self.adapters.append((projection.adapter.scale, columns, ranks))
        scales = {scale for scale, _, _ in self.adapters}
        self.scale = scales.pop() if len(scales) == 1 else None  # of all the adapters, if they have one

    def stacked_adapters(self, matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor, float]:
        """Return the adapters as one: A's one below another, B's along a diagonal, and a scale."""
        downs, ups = matrices[::2], matrices[1::2]
        if len(self.weights) == 1:
            down, up = downs[0], ups[0]
        elif len(ups) == len(self.weights) and self.scale is not None:
            down, up = torch.cat(list(downs)), torch.block_diag(*ups)
        else:
            down = torch.cat(list(downs))
            up = down.new_zeros(self.columns[-1].stop, len(down))
            for (scale, columns, ranks), own in zip(self.adapters, ups, strict=True):
                up[columns, ranks] = own if self.scale is not None else own * scale
        return down.to(self.adapter_dtype), up.to(self.adapter_dtype), 1.0 if self.scale is None else self.scale

    def product_input(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return what the weights multiply, and in a wide product what each of its rows was divided by."""
        if self.wide:
            return scaled_gate(rows, self.activation) if self.activation else scale_rows(rows)
        return gate(rows, self.activation) if self.activation else rows, None

    def times_weights(self, x: Tensor) -> Tensor:
        """Return `x @ W.T`. A few rows without gradients, as in transformers' `generate`, need no scratch buffer."""
        is_decoding = len(x) <= FEW_ROWS and not self.has_gradients
        if is_decoding and gpu.is_gpu(x.device) and not isinstance(self.weights[0], Dense):
            return stacked_product(x, self.weights, None, None)
        matrices = self._matrices(x.dtype)
        if len(matrices) == 1:
            return linear(x, matrices[0][0])
        output = x.new_empty(len(x), self.columns[-1].stop)
        for matrix, columns in matrices:
            torch.mm(x, matrix.T, out=output[:, columns])
        return output

    def add_biases(self, output: Tensor) -> None:
        """Add each projection's bias in place."""
        for bias, columns in self.biases:
            output[:, columns] += bias

    def times_transposed_weights(self, grad: Tensor) -> Tensor:
        """Return `grad @ W`."""
        (matrix, columns), *others = self._matrices(grad.dtype)
        total = (grad[:, columns] if others else grad) @ matrix
        for matrix, columns in others:
            total.addmm_(grad[:, columns], matrix)
        return total

    def _matrices(self, dtype: torch.dtype) -> list[tuple[Tensor, slice]]:
        """List W's parts with their columns of the output. Dense weights are used where they are."""
        if all(isinstance(weight, Dense) for weight in self.weights):
            matrices = [dequantized([weight], dtype) for weight in self.weights]
            return list(zip(matrices, self.columns, strict=True))
        return [(dequantized(self.weights, dtype), slice(None))]


class _Project(torch.autograd.Function):
    """`matrices` are A and B of the first adapter, then A and B of the second, and so on."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, rows: Tensor, *matrices: Tensor) -> Tensor:
        low_rank = None
        with torch.autocast(rows.device.type, enabled=False):
            x, scales = plan.product_input(rows)
            output = plan.times_weights(x)
            if scales is None:
                plan.add_biases(output)
            if matrices:
                down, up, scale = plan.stacked_adapters(matrices)
                low_rank = linear(x.to(plan.adapter_dtype), down)
                _add_product(output, low_rank, up.T, scale)
            if scales is not None:
                output = output * scales
                plan.add_biases(output)

        ctx.plan = plan
        ctx.input_dtype = rows.dtype
        if matrices or plan.activation:
            ctx.save_for_backward(rows if plan.activation else x, scales, low_rank, *matrices)
        else:
            ctx.save_for_backward(None, scales, None)  # a frozen layer's backward does not read its input
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        x, scales, low_rank, *matrices = ctx.saved_tensors
        dtype = plan.adapter_dtype
        with torch.autocast(grad.device.type, enabled=False):
            if scales is not None:
                grad = torch.mul(grad, scales, out=torch.empty_like(grad, dtype=torch.float16))
            if matrices:
                down, up, scale = plan.stacked_adapters(matrices)
                adapter_grad = grad.to(dtype)
                grad_up = (adapter_grad.T @ low_rank).to(matrices[1].dtype).mul_(scale)
                grad_low_rank = (adapter_grad @ up).mul_(scale)

            grad_x = None
            if ctx.needs_input_grad[1]:
                grad_x = plan.times_transposed_weights(grad)
                if matrices:
                    _add_product(grad_x, grad_low_rank, down, 1.0)
            if grad_x is None:
                x = plan.product_input(x)[0] if plan.activation else x
            elif plan.activation and plan.wide:
                grad_x, x = scaled_gate_backward(x, grad_x, scales, plan.activation)
            elif plan.activation:
                grad_x, x = gate_backward(x, grad_x, plan.activation)
            elif plan.wide:
                grad_x = grad_x.to(ctx.input_dtype).div_(scales)
            if not matrices:
                return None, grad_x
            grad_down = (grad_low_rank.T @ x.to(dtype)).to(matrices[0].dtype)

        grad_matrices = []
        for own_scale, columns, ranks in plan.adapters:
            own_grad = grad_up[columns, ranks]
            grad_matrices += [grad_down[ranks], own_grad if plan.scale is not None else own_grad * own_scale]
        return None, grad_x, *grad_matrices


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    """Add `scale * left @ right` to `total` in place."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)
