"""Phase two: run whole completions, which attend to the recorded keys and values of their prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from fastmm.engine.forward import Output, Runner
from fastmm.engine.prefix import Prefix, next_positions, states_per_row
from fastmm.engine.recurrent import StateCache
from fastmm.engine.routing import Mixing, Router

QUERY_BLOCK = 1024  # where a mask has to be built, this keeps it from growing with the square of the length


def continue_prefixes(
    runner: Runner, router: Router, groups: Sequence[tuple[Prefix, int]], tokens: Tensor, *, routers: bool = False
) -> Output:
    """Run `(rows, length)` tokens, padded on the right. `groups` gives each prefix and how many rows follow it."""
    if tokens.shape[1] == 1:  # a recurrent layer takes a single token for decoding, whose kernel has no backward
        tokens = pad(tokens, (0, 1))
    positions = next_positions(groups) + torch.arange(tokens.shape[1], device=runner.device)
    with router.routed(_Continuation(groups)):
        return runner.run({"input_ids": tokens.to(runner.device), "position_ids": positions}, keep=0, routers=routers)


class _Continuation:
    def __init__(self, groups: Sequence[tuple[Prefix, int]]) -> None:
        self._groups = groups

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mixing: Mixing) -> Tensor:
        sizes = [rows for _, rows in self._groups]
        outputs = []
        for (prefix, _), *own in zip(self._groups, *(x.split(sizes) for x in (query, key, value)), strict=True):
            record = prefix.layers[layer]
            keys, values = _join(record["keys"], own[1], mixing), _join(record["values"], own[2], mixing)
            outputs.append(causal_attention(own[0].to(keys.dtype), keys, values, mixing))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def states(self, layer: nn.Module) -> StateCache:
        return StateCache(states_per_row(self._groups, layer), {})


def _join(prompt: Tensor, own: Tensor, mixing: Mixing) -> Tensor:
    if mixing.window is not None:
        prompt = prompt[:, :, -mixing.window :]
    return torch.cat([prompt.expand(len(own), -1, -1, -1), own.to(prompt.dtype)], 2)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, mixing: Mixing) -> Tensor:
    """Attention of the last tokens of a sequence to all of it. Tensors are `(rows, heads, tokens, width)`."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    end = key.shape[2] - query.shape[2]
    outputs = []
    for block in query.split(QUERY_BLOCK, 2):
        start = 0 if mixing.window is None else max(0, end + 1 - mixing.window)
        end += block.shape[2]
        outputs.append(_attend_block(block, key[:, :, start:end], value[:, :, start:end], mixing))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)


def attention_weights(scores: Tensor, hidden: Tensor | None, mixing: Mixing) -> Tensor:
    """Softmax in fp32 over `(rows, heads, queries, keys)` scaled scores. Keys marked in `hidden` get no weight."""
    scores = scores.float()
    if mixing.softcap is not None:
        scores = torch.tanh(scores / mixing.softcap) * mixing.softcap
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    if mixing.sinks is None:
        return scores.softmax(-1)
    sinks = mixing.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mixing: Mixing) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    fusable = mixing.softcap is None and mixing.sinks is None
    visible: Tensor
    if fusable and query.is_cuda and (mixing.window is None or keys <= mixing.window):
        visible = causal_lower_right(queries, keys)
    else:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        if mixing.window is not None:
            visible = visible.triu(keys - queries + 1 - mixing.window)
    if fusable:
        return scaled_dot_product_attention(query, key, value, visible, mixing.dropout, scale=mixing.scale)
    weights = attention_weights((query * mixing.scale) @ key.mT, ~visible, mixing)
    return torch.dropout(weights, mixing.dropout, train=True).to(value.dtype) @ value
