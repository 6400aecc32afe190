"""Attention in blocks of queries, so that its memory grows with the length and not with the length's square."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from fastmm.engine.attention import backend
from fastmm.engine.attention.backend import AttentionParams
from fastmm.engine.attention.tiles import recomputed
from fastmm.utils import gpu


def causal_attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attend from the last tokens of a sequence to all of it. Tensors are `(rows, heads, tokens, width)`."""
    only_causal = params.fits_sdpa and params.window is None and params.visible is None
    is_square = only_causal and query.shape[2] == key.shape[2]
    if is_square or gpu.is_gpu(query.device) or not params.fits_sdpa:
        repeats = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(repeats, 1)
        value = value.repeat_interleave(repeats, 1)
    if is_square:
        return scaled_dot_product_attention(query, key, value, None, params.dropout, is_causal=True, scale=params.scale)

    needs_no_mask = only_causal and gpu.is_gpu(query.device)
    if needs_no_mask or query.shape[2] <= backend.QUERY_BLOCK:
        return _attend_block(query, key, value, params, key.shape[2])

    # A block's mask or weights would be kept for the backward, and all the blocks' together are square again.
    end = key.shape[2] - query.shape[2]
    outputs = []
    for block in query.split(backend.QUERY_BLOCK, 2):
        end += block.shape[2]
        outputs.append(recomputed(_attend_block, block, key, value, params, end))
    return torch.cat(outputs, 2)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """Grouped-query attention under a mask, whose rows are repeated for each query head that shares a key head.

    Those heads are stacked as further queries, so that the keys need no copy.
    """
    stacked = query.reshape(*key.shape[:2], -1, query.shape[3])
    output = scaled_dot_product_attention(stacked, key, value, mask, params.dropout, scale=params.scale)
    return output.reshape(*query.shape[:3], -1)


def attention_weights(scores: Tensor, masked: Tensor | None, params: AttentionParams) -> Tensor:
    """Softmax in fp32 over `(rows, heads, queries, keys)` scaled scores. The keys marked in `masked` get no weight."""
    scores = scores.float()
    if params.softcap is not None:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    if masked is not None:
        scores = scores.masked_fill(masked, -torch.inf)
    if params.sinks is None:
        return scores.softmax(-1)
    sinks = params.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def causal_bias(queries: int, keys: int) -> Tensor:
    """Return what tells a GPU's kernel that the queries are the last of the keys. It stands in for a mask."""
    bias = causal_lower_right(0, 0)  # whose constructor allocates 8 bytes of the host for each query and key
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _attend_block(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, end: int) -> Tensor:
    """Attend from one block of queries, which stand just before position `end`."""
    span, visible = _visible_keys(query, params, end)
    key = key[:, :, span]
    value = value[:, :, span]
    if not params.fits_sdpa:
        weights = attention_weights((query * params.scale) @ key.mT, ~visible, params)
        return torch.dropout(weights, params.dropout, train=True).to(value.dtype) @ value

    group = query.shape[1] // key.shape[1]
    return masked_attention(query, key, value, visible if group == 1 else visible.repeat(group, 1), params)


def _visible_keys(query: Tensor, params: AttentionParams, end: int) -> tuple[slice, Tensor]:
    """Return the span of keys that any of the block's queries sees, and the `(queries, keys in that span)` mask."""
    queries = query.shape[2]
    if params.visible is not None:
        visible = params.visible(end - queries, end)
        first, last = visible.any(0).nonzero()[[0, -1], 0].tolist()
        span = slice(first, last + 1)
        return span, visible[:, span]

    start = 0
    if params.window is not None:
        start = max(0, end - queries + 1 - params.window)
    keys = end - start
    if params.fits_sdpa and gpu.is_gpu(query.device) and (params.window is None or keys <= params.window):
        return slice(start, end), causal_bias(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    if params.window is not None:
        visible = visible.triu(keys - queries + 1 - params.window)
    return slice(start, end), visible
