"""Token log-probs and entropies from hidden states, one tile of logits at a time.

The forward adds each tile to an online softmax and drops it. No tensor of tokens x vocabulary ever exists.

With a frozen head, a log-prob's gradient is the target's row of the head, less the mean of all rows under the softmax.
The forward sums that mean while it has each tile, so the whole takes two matrix products, as full logits do. If the
head trains, or the entropy has a gradient, the backward computes each tile again instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from fastmm.kernels.logit_tiles import FLOOR, LogitTransform, accumulate, differentiate, empty_softmax, locate
from fastmm.utils import gpu

TILE_ROWS = 2048
TILE_ELEMENTS = {"cpu": 1 << 21, "gpu": 1 << 25}  # a CPU wants its tile in cache; a GPU wants few launches
MAX_TILE_COLUMNS = 1 << 14  # bounds the slice of the head that is cast, and that of its fp32 gradient
_PROBABILITY_SCALE = 256.0  # multiplies the probabilities in a tile, which fp16 would otherwise round to 0


class TokenScores(NamedTuple):
    """What one pass over the logits finds. Each field is `(tokens,)`, and the first two are differentiable."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor  # whether no token is likelier than the target
    mean_logits: Tensor  # over the vocabulary. It is 0 unless it was asked for


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Return the log-probs and the entropies of `token_scores`."""
    return token_scores(hidden, weight, bias, targets, transform)[:2]


def token_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    with_mean: bool = False,
) -> TokenScores:
    """Score each target under `softmax(transform(hidden @ weight.T + bias))`.

    `hidden` is `(tokens, width)`, `weight` `(vocabulary, width)` and `targets` `(tokens,)`. The products run in
    `hidden`'s dtype, and the rest in fp32.
    """
    if bool(((targets < 0) | (targets >= len(weight))).any()):
        raise ValueError(
            f"Token ids run from {int(targets.min())} to {int(targets.max())}, but the head has {len(weight)} rows. "
            "If tokens were added to the tokenizer, call model.resize_token_embeddings(len(tokenizer))."
        )
    trains_head = weight.requires_grad or (bias is not None and bias.requires_grad)
    sums_rows = torch.is_grad_enabled() and hidden.requires_grad and not trains_head
    return TokenScores(*_TokenLogprobs.apply(hidden, weight, bias, targets, transform, sums_rows, with_mean))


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
    chunk_size = max(1, _tile_elements(hidden.device) // (ids.shape[1] * hidden.shape[1]))
    chunks = []
    for hidden_chunk, ids_chunk in zip(hidden.split(chunk_size), ids.split(chunk_size), strict=True):
        chunks.append(checkpoint(chunk_logprobs, hidden_chunk, ids_chunk, use_reentrant=False))
    return torch.cat(chunks)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        sums_rows: bool,
        with_mean: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        running = empty_softmax(hidden)
        logit_sums = running.new_zeros(len(hidden))
        other_rows = torch.zeros_like(hidden, dtype=running.dtype) if sums_rows else None
        row_spans, column_spans = _tile_spans(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in column_spans:
                weight_slice, bias_slice = _head_slice(weight, bias, columns, hidden.dtype)
                for rows in row_spans:
                    tile = linear(hidden[rows], weight_slice, bias_slice)
                    in_tile = targets[rows] - columns.start
                    if with_mean:
                        logit_sums[rows] += transform.row_sums(tile)
                    if other_rows is None:
                        accumulate(tile, in_tile, running[rows], transform)
                    else:
                        _accumulate_with_rows(tile, in_tile, running[rows], transform, weight_slice, other_rows[rows])

        peak, mass, moment, chosen = running.unbind(1)
        log_mass = mass.log()
        entropy = log_mass - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, peak + log_mass, entropy)
        ctx.transform = transform
        ctx.set_materialize_grads(False)
        logprobs = chosen - peak - log_mass
        ctx.hidden_grads = None  # (tokens, width): each log-prob's gradient for its hidden state
        if other_rows is not None:
            # The target's two terms nearly cancel when it is likely, so they are taken together, in fp32.
            share = -logprobs.expm1() * transform.slope(chosen)
            ctx.hidden_grads = other_rows.div_(-_PROBABILITY_SCALE)
            for rows in row_spans:
                ctx.hidden_grads[rows].addcmul_(share[rows, None], weight[targets[rows]].to(hidden.dtype))
        is_top1, mean_logits = chosen >= peak, logit_sums / len(weight)
        ctx.mark_non_differentiable(is_top1, mean_logits)
        return logprobs, entropy, is_top1, mean_logits

    @staticmethod
    def backward(
        ctx: Any, grad_logp: Tensor | None, grad_entropy: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        hidden_grads, ctx.hidden_grads = ctx.hidden_grads, None  # changed in place, so a second backward recomputes
        if hidden_grads is not None and grad_logp is not None and grad_entropy is None:
            return hidden_grads.mul_(grad_logp[:, None]), None, None, None, None, None, None

        incoming = [torch.zeros_like(entropy) if grad is None else grad for grad in (grad_logp, grad_entropy)]
        totals = torch.stack([normaliser, entropy, *incoming], 1)
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.zeros_like(hidden, dtype=totals.dtype) if needs_hidden else None
        grad_weight = torch.empty_like(weight) if needs_weight else None
        grad_bias = torch.zeros_like(bias, dtype=totals.dtype) if needs_bias else None

        row_spans, column_spans = _tile_spans(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns in column_spans:
                weight_slice, bias_slice = _head_slice(weight, bias, columns, hidden.dtype)
                if grad_weight is not None:
                    grad_slice = torch.zeros_like(weight_slice, dtype=totals.dtype)  # summed in fp32, rounded once
                for rows in row_spans:
                    tile = linear(hidden[rows], weight_slice, bias_slice)
                    differentiate(tile, targets[rows] - columns.start, totals[rows], ctx.transform)
                    if grad_hidden is not None:
                        grad_hidden[rows] += tile @ weight_slice
                    if grad_weight is not None:
                        grad_slice += tile.T @ hidden[rows]
                    if grad_bias is not None:
                        grad_bias[columns] += tile.sum(0, dtype=totals.dtype)
                if grad_weight is not None:
                    grad_weight[columns] = grad_slice
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _accumulate_with_rows(
    tile: Tensor, targets: Tensor, running: Tensor, transform: LogitTransform, head_rows: Tensor, total: Tensor
) -> None:
    """Add a tile to `running`, and keep `total` the mean, under the softmax so far, of all rows but the target's."""
    earlier = running[:, 0] + running[:, 1].log()
    accumulate(tile, targets, running, transform)
    totals = torch.zeros_like(running)
    totals[:, 0] = running[:, 0] + running[:, 1].log()
    totals[:, 2] = -_PROBABILITY_SCALE
    differentiate(tile, targets, totals, transform)  # which leaves each logit's probability, times its slope
    is_here, column = locate(targets, tile)
    tile.scatter_(1, column, tile.gather(1, column).masked_fill_(is_here[:, None], 0))

    total *= (earlier - totals[:, 0]).exp()[:, None]
    if total.dtype == tile.dtype:
        total.addmm_(tile, head_rows)
    else:
        total += tile @ head_rows


def _head_slice(weight: Tensor, bias: Tensor | None, span: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if bias is None:
        return weight[span].to(dtype), None
    return weight[span].to(dtype), bias[span].to(dtype)


def tile_shape(device: torch.device, tokens: int = TILE_ROWS) -> tuple[int, int]:
    """Return how many tokens, and how many entries of the vocabulary, one tile of logits has."""
    rows = max(1, min(tokens, TILE_ROWS))
    return rows, min(_tile_elements(device) // rows, MAX_TILE_COLUMNS)


def _tile_elements(device: torch.device) -> int:
    return TILE_ELEMENTS["gpu" if gpu.is_gpu(device) else "cpu"]


def _tile_spans(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    """Return the tiles' ranges of tokens, and their ranges of the vocabulary."""
    rows, columns = tile_shape(hidden.device, len(hidden))
    return _slices(len(hidden), rows), _slices(len(weight), columns)


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]
