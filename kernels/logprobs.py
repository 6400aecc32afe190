"""Token log-probs and entropies from hidden states, one tile of logits at a time.

The forward adds each tile to an online softmax and drops it. The backward computes each tile again, turns it into
its gradient in place, and multiplies that out. No tensor of tokens x vocabulary exists in either.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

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
    """One implementation of the two functions of `logit_tiles`."""

    name: str
    accumulate: TileFunction
    differentiate: TileFunction


TORCH = Backend("torch", logit_tiles.accumulate, logit_tiles.differentiate)


def triton_backend() -> Backend:
    """Return the Triton implementation. Triton is imported only now, since not every machine has it."""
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
    """Return each target's log-prob, and the entropy, under `softmax(transform(hidden @ weight.T + bias))`.

    `hidden` is `(tokens, width)`, `weight` `(vocabulary, width)` and `targets` `(tokens,)`. The products run in
    `hidden`'s dtype, and the rest in fp32. Both results are `(tokens,)`, and both are differentiable.
    """
    if bool(((targets < 0) | (targets >= len(weight))).any()):
        raise ValueError(
            f"Token ids run from {int(targets.min())} to {int(targets.max())}, but the head has {len(weight)} rows. "
            "If tokens were added to the tokenizer, call model.resize_token_embeddings(len(tokenizer))."
        )
    if backend is None:
        backend = TORCH
        if hidden.is_cuda and hidden.dtype != torch.float64:
            backend = checked_backend(hidden.device, hidden.dtype, transform)
    return _TokenLogprobs.apply(hidden, weight, bias, targets, transform, backend)


def candidate_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, candidates: Tensor, transform: LogitTransform
) -> Tensor:
    """Return each target's log-prob among its `candidates` alone, which are `(tokens, k)` ids, padded with -1."""

    def chunk_logprobs(hidden: Tensor, ids: Tensor) -> Tensor:
        valid_ids = ids.clamp(min=0)
        raw = torch.einsum("nh,nkh->nk", hidden, weight[valid_ids].to(hidden.dtype))
        if bias is not None:
            raw = raw + bias[valid_ids]
        logits = transform(raw).masked_fill(ids < 0, FLOOR)
        return logits[:, 0] - logits[:, 1:].logsumexp(1)

    ids = torch.cat([targets[:, None], candidates], 1)
    chunk_size = max(1, _tile_elements(hidden) // (ids.shape[1] * hidden.shape[1]))
    chunks = []
    for hidden_chunk, ids_chunk in zip(hidden.split(chunk_size), ids.split(chunk_size), strict=True):
        chunks.append(checkpoint(chunk_logprobs, hidden_chunk, ids_chunk, use_reentrant=False))
    return torch.cat(chunks)


@functools.cache
def checked_backend(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> Backend:
    """Return the Triton backend if it passes its check on this device, and otherwise PyTorch's, with a warning."""
    problem = self_check(device, dtype, transform)
    if problem is None:
        return triton_backend()
    first_use.warn_of_fallback("log-prob", problem, device, dtype)
    return TORCH


def self_check(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> str | None:
    """Return the Triton kernel's problem on this device, forward or backward, or None."""

    def run(backend: Backend) -> list[Tensor]:
        tile = torch.randn(5, 3001, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        targets = torch.tensor([0, 7, 3000, -4, 3001], device=device)
        running = _empty_softmax(tile)
        backend.accumulate(tile, targets, running, transform)
        totals = torch.ones_like(running)
        totals[:, 0] = running[:, 0] + running[:, 1].log()
        backend.differentiate(tile, targets, totals, transform)
        return [*running.T, tile.float()]

    return first_use.find_problem(triton_backend, TORCH, run, first_use.rounding_tolerance(dtype))


class _Context(Protocol):
    """What `_TokenLogprobs` keeps on autograd's context."""

    transform: LogitTransform
    backend: Backend
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        running = _empty_softmax(hidden)
        row_spans, column_spans = _tile_spans(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in column_spans:
                weight_slice, bias_slice = _head_slice(weight, bias, columns, hidden.dtype)
                for rows in row_spans:
                    tile = linear(hidden[rows], weight_slice, bias_slice)
                    backend.accumulate(tile, targets[rows] - columns.start, running[rows], transform)

        peak, mass, moment, chosen = running.unbind(1)
        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, peak + log_mass, entropy)
        ctx.transform = transform
        ctx.backend = backend
        return chosen - peak - log_mass, entropy

    @staticmethod
    def backward(ctx: _Context, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        totals = torch.stack([normaliser, entropy, grad_logp, grad_entropy], 1)
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = grad_weight = grad_bias = None
        if needs_hidden:
            grad_hidden = torch.zeros_like(hidden, dtype=totals.dtype)
        if needs_weight:
            grad_weight = torch.empty_like(weight)
        if needs_bias:
            grad_bias = torch.zeros_like(bias, dtype=totals.dtype)

        row_spans, column_spans = _tile_spans(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in column_spans:
                weight_slice, bias_slice = _head_slice(weight, bias, columns, hidden.dtype)
                if grad_weight is not None:
                    grad_slice = torch.zeros_like(weight_slice, dtype=totals.dtype)  # summed in fp32, rounded once
                for rows in row_spans:
                    tile = linear(hidden[rows], weight_slice, bias_slice)
                    ctx.backend.differentiate(tile, targets[rows] - columns.start, totals[rows], ctx.transform)
                    if grad_hidden is not None:
                        grad_hidden[rows] += tile @ weight_slice
                    if grad_weight is not None:
                        grad_slice += tile.T @ hidden[rows]
                    if grad_bias is not None:
                        grad_bias[columns] += tile.sum(0, dtype=totals.dtype)
                if grad_weight is not None:
                    grad_weight[columns] = grad_slice
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _empty_softmax(rows: Tensor) -> Tensor:
    """Return the state of an online softmax for each of `rows`, before any tile is added."""
    running = rows.new_zeros(len(rows), 4, dtype=torch.promote_types(rows.dtype, torch.float32))
    running[:, 0] = FLOOR
    return running


def _head_slice(weight: Tensor, bias: Tensor | None, span: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if bias is None:
        return weight[span].to(dtype), None
    return weight[span].to(dtype), bias[span].to(dtype)


def _tile_elements(hidden: Tensor) -> int:
    if hidden.is_cpu:
        return TILE_ELEMENTS["cpu"]
    return TILE_ELEMENTS["accelerator"]


def _tile_spans(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    """Return the tiles' ranges of tokens, and their ranges of the vocabulary."""
    rows = max(1, min(len(hidden), TILE_ROWS))
    columns = min(_tile_elements(hidden) // rows, MAX_TILE_COLUMNS)
    return _slices(len(hidden), rows), _slices(len(weight), columns)


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]
