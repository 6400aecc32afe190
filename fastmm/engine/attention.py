"""Attention in blocks of queries, in memory that grows with the length and not with its square."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fastmm.engine import attention_backend
from fastmm.engine.attention_backend import AttentionParams


def causal_attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attention of the last tokens of a sequence to all of it. Tensors are `(rows, heads, tokens, width)`."""
    plain = params.softcap is None and params.sinks is None and params.window is None and params.visible is None
    square = plain and query.shape[2] == key.shape[2]
    if square or query.is_cuda or params.softcap is not None or params.sinks is not None:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if square:
        return scaled_dot_product_attention(query, key, value, None, params.dropout, True, scale=params.scale)
    blocks, end = query.split(attention_backend.QUERY_BLOCK, 2), key.shape[2] - query.shape[2]
    # A block's mask or weights would be kept for the backward, and all the blocks' together are square again.
    recompute = len(blocks) > 1 and torch.is_grad_enabled() and not (plain and query.is_cuda)
    attend = partial(checkpoint, _attend_block, use_reentrant=False) if recompute else _attend_block
    outputs = []
    for block in blocks:
        end += block.shape[2]
        outputs.append(attend(block, key, value, params, end))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)


def attention_weights(scores: Tensor, hidden: Tensor | None, params: AttentionParams) -> Tensor:
    """Softmax in fp32 over `(rows, heads, queries, keys)` scaled scores. Keys marked in `hidden` get no weight."""
    scores = scores.float()
    if params.softcap is not None:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    if params.sinks is None:
        return scores.softmax(-1)
    sinks = params.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _attend_block(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, end: int) -> Tensor:
    """The queries stand just before position `end`."""
    queries, fusable = query.shape[2], params.softcap is None and params.sinks is None
    visible: Tensor
    if params.visible is not None:
        visible = params.visible(end - queries, end)
        first, last = visible.any(0).nonzero()[[0, -1], 0].tolist()
        seen = slice(first, last + 1)
        visible = visible[:, seen]
    else:
        seen = slice(0 if params.window is None else max(0, end - queries + 1 - params.window), end)
        keys = end - seen.start
        if fusable and query.is_cuda and (params.window is None or keys <= params.window):
            visible = causal_lower_right(queries, keys)
        else:
            visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
            visible = visible if params.window is None else visible.triu(keys - queries + 1 - params.window)
    key, value = key[:, :, seen], value[:, :, seen]
    if fusable and (group := query.shape[1] // key.shape[1]) > 1:  # heads that share keys count as more queries
        stacked, visible = query.reshape(*key.shape[:2], -1, query.shape[3]), visible.repeat(group, 1)
        output = scaled_dot_product_attention(stacked, key, value, visible, params.dropout, scale=params.scale)
        return output.reshape(*query.shape[:3], -1)
    if fusable:
        return scaled_dot_product_attention(query, key, value, visible, params.dropout, scale=params.scale)
    weights = attention_weights((query * params.scale) @ key.mT, ~visible, params)
    return torch.dropout(weights, params.dropout, train=True).to(value.dtype) @ value
