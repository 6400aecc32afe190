"""Token log-probs and entropies from hidden states, one tile of logits at a time.

The forward folds each tile into an online softmax and drops it. The backward computes each tile again, turns it into
its gradient in place, and multiplies that out. No tensor of tokens x vocabulary exists in either.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from fastmm.kernels import first_use, logit_tiles
from fastmm.kernels.logit_tiles import FLOOR, LogitTransform

TILE_ROWS = 2048
TILE_ELEMENTS = {"cpu": 1 << 21, "accelerator": 1 << 25}  # a CPU wants its tile in cache; a GPU wants few launches
MAX_TILE_COLUMNS = 1 << 14  # bounds the slice of the head that is cast, and that of its fp32 gradient

TileFunction = Callable[[Tensor, Tensor, Tensor, LogitTransform], None]


@dataclass(frozen=True)
class Backend:
    name: str
    accumulate: TileFunction
    differentiate: TileFunction


TORCH = Backend("torch", logit_tiles.accumulate, logit_tiles.differentiate)


def triton_backend() -> Backend:
    from fastmm.kernels import logit_tiles_triton

    return Backend("triton", logit_tiles_triton.accumulate, logit_tiles_triton.differentiate)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and the entropy, under `softmax(shaping(hidden @ weight.T + bias))`.

    `hidden` is `(tokens, width)`, `weight` `(vocabulary, width)` and `targets` `(tokens,)`. The products run in
    `hidden`'s dtype, and the rest in fp32. Both results are `(tokens,)`, and both are differentiable.
    """
    if bool(((targets < 0) | (targets >= len(weight))).any()):
        raise ValueError(
            f"Token ids run from {int(targets.min())} to {int(targets.max())}, but the head has {len(weight)} rows. "
            "If tokens were added to the tokenizer, call model.resize_token_embeddings(len(tokenizer))."
        )
    if backend is None:
        on_gpu = hidden.is_cuda and hidden.dtype != torch.float64
        backend = checked_backend(hidden.device, hidden.dtype, transform) if on_gpu else TORCH
    return _TokenLogprobs.apply(hidden, weight, bias, targets, transform, backend)


def candidate_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, candidates: Tensor, transform: LogitTransform
) -> Tensor:
    """Each target's log-prob among its `candidates` alone: `(tokens, k)` ids, padded with -1."""

    def among(hidden: Tensor, ids: Tensor) -> Tensor:
        known = ids.clamp(min=0)
        raw = torch.einsum("nh,nkh->nk", hidden, weight[known].to(hidden.dtype))
        logits = transform(raw if bias is None else raw + bias[known]).masked_fill(ids < 0, FLOOR)
        return logits[:, 0] - logits[:, 1:].logsumexp(1)

    ids = torch.cat([targets[:, None], candidates], 1)
    step = max(1, _tile_elements(hidden) // (ids.shape[1] * hidden.shape[1]))
    chunks = zip(hidden.split(step), ids.split(step), strict=True)
    return torch.cat([checkpoint(among, *chunk, use_reentrant=False) for chunk in chunks])


@functools.cache
def checked_backend(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> Backend:
    if problem := self_check(device, dtype, transform):
        first_use.announce("log-prob", problem, device, dtype)
    return TORCH if problem else triton_backend()


def self_check(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> str | None:
    """The Triton kernel's problem on this device, forward or backward, or None."""

    def run(backend: Backend) -> list[Tensor]:
        tile = torch.randn(5, 3001, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        targets = torch.tensor([0, 7, 3000, -4, 3001], device=device)
        running = _empty_softmax(len(tile), tile)
        backend.accumulate(tile, targets, running, transform)
        totals = torch.stack([running[:, 0] + running[:, 1].log(), *torch.ones_like(running.T[1:])], 1)
        backend.differentiate(tile, targets, totals, transform)
        return [*running.T, tile.float()]

    return first_use.problem_with(triton_backend, TORCH, run, first_use.rounding_tolerance(dtype))


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        running = _empty_softmax(len(hidden), hidden)
        row_spans, column_spans = _spans(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in column_spans:
                head = _head_slice(weight, bias, columns, hidden.dtype)
                for rows in row_spans:
                    tile = linear(hidden[rows], *head)
                    backend.accumulate(tile, targets[rows] - columns.start, running[rows], transform)

        peak, mass, moment, chosen = running.unbind(1)
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, peak + mass.log(), entropy)
        ctx.transform, ctx.backend = transform, backend
        return chosen - peak - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        totals = torch.stack([normaliser, entropy, grad_logp, grad_entropy], 1)
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.zeros_like(hidden, dtype=totals.dtype) if wants_hidden else None
        grad_weight = torch.empty_like(weight) if wants_weight else None
        grad_bias = torch.zeros_like(bias, dtype=totals.dtype) if wants_bias else None

        row_spans, column_spans = _spans(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in column_spans:
                head = _head_slice(weight, bias, columns, hidden.dtype)
                grad_slice = torch.zeros_like(head[0], dtype=totals.dtype) if wants_weight else None
                for rows in row_spans:
                    tile = linear(hidden[rows], *head)
                    ctx.backend.differentiate(tile, targets[rows] - columns.start, totals[rows], ctx.transform)
                    if grad_hidden is not None:
                        grad_hidden[rows] += tile @ head[0]
                    if grad_slice is not None:
                        grad_slice += tile.T @ hidden[rows]
                    if grad_bias is not None:
                        grad_bias[columns] += tile.sum(0, dtype=totals.dtype)
                if grad_weight is not None and grad_slice is not None:
                    grad_weight[columns] = grad_slice
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _empty_softmax(rows: int, like: Tensor) -> Tensor:
    running = like.new_zeros(rows, 4, dtype=torch.promote_types(like.dtype, torch.float32))
    running[:, 0] = FLOOR
    return running


def _head_slice(weight: Tensor, bias: Tensor | None, span: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return weight[span].to(dtype), None if bias is None else bias[span].to(dtype)


def _tile_elements(hidden: Tensor) -> int:
    return TILE_ELEMENTS["cpu" if hidden.is_cpu else "accelerator"]


def _spans(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    """The tiles' ranges of tokens, and of the vocabulary."""
    rows = max(1, min(len(hidden), TILE_ROWS))
    columns = min(_tile_elements(hidden) // rows, MAX_TILE_COLUMNS)
    return (
        [slice(start, start + rows) for start in range(0, len(hidden), rows)],
        [slice(start, start + columns) for start in range(0, len(weight), columns)],
    )
