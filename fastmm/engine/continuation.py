"""Phase two: run whole completions, which attend to the recorded keys and values of their prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention import causal_attention
from fastmm.engine.forward import Output, Runner
from fastmm.engine.prefix import Prefix, next_positions, states_per_row
from fastmm.engine.recurrent import StateCache
from fastmm.engine.routing import Mixing, Router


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
