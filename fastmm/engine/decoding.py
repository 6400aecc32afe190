"""Phase two, one token at a time: many rows decode together over one copy of each prompt's keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention import attention_weights
from fastmm.engine.forward import Output, Runner
from fastmm.engine.prefix import Prefix, Record, next_positions, states_per_row
from fastmm.engine.recurrent import StateCache
from fastmm.engine.routing import Mixing, Router

BLOCK = 64  # the completions' cache grows by this many positions


@dataclass
class _Layer:
    prompt_keys: Tensor  # (prompts, heads, longest prompt, width), padded on the left
    prompt_values: Tensor
    keys: Tensor  # (rows, heads, allocated positions, width)
    values: Tensor


class Decoding:
    """The state of a batch of rows between tokens. It empties the prefixes that it is given, to hold each only once."""

    def __init__(self, runner: Runner, router: Router, groups: Sequence[tuple[Prefix, int]]) -> None:
        self._runner, self._router = runner, router
        self._positions = next_positions(groups)
        self._step = 0
        self._attention: dict[nn.Module, _Layer] = {}
        self._recurrent: dict[nn.Module, Record] = {}
        lengths = [0] * len(groups)
        for layer, record in list(groups[0][0].layers.items()):
            if "keys" not in record:
                self._recurrent[layer] = states_per_row(groups, layer)
                continue
            records = [prefix.layers.pop(layer) for prefix, _ in groups]
            lengths = [record["keys"].shape[2] for record in records]
            keys, values = (_stack([record[name] for record in records]) for name in ("keys", "values"))
            rows = self._positions.shape[-2]
            own = (x.new_empty(rows, x.shape[1], 0, x.shape[3]) for x in (keys, values))
            self._attention[layer] = _Layer(keys, values, *own)

        # Each row has a seat in a grid of prompts x seats, so that one product serves all the rows of a prompt.
        self._seats = max(rows for _, rows in groups)
        places = [(prompt, seat) for prompt, (_, rows) in enumerate(groups) for seat in range(rows)]
        self._prompt, self._seat = torch.tensor(places, device=runner.device).T
        padding = torch.arange(max(lengths), 0, -1) > torch.tensor(lengths)[:, None]
        self._padding = padding.to(runner.device) if len(set(lengths)) > 1 else None

    def step(self, tokens: Tensor) -> Output:
        """Feed each row one token."""
        inputs = {"input_ids": tokens[:, None].to(self._runner.device), "position_ids": self._positions + self._step}
        with self._router.routed(self):
            output = self._runner.run(inputs)
        self._step += 1
        return output

    def keep(self, rows: Tensor) -> None:
        """Drop every other row from the batch."""
        for cache in self._attention.values():
            cache.keys, cache.values = (x[rows.to(x.device)] for x in (cache.keys, cache.values))
        for record in self._recurrent.values():
            record.update({name: state[rows.to(state.device)] for name, state in record.items()})
        rows = rows.to(self._runner.device)
        self._positions, self._prompt, self._seat = self._positions[..., rows, :], self._prompt[rows], self._seat[rows]

    def states(self, layer: nn.Module) -> StateCache:
        return StateCache(dict(self._recurrent[layer]), self._recurrent[layer])

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mixing: Mixing) -> Tensor:
        cache, step = self._attention[layer], self._step
        if step == cache.keys.shape[2]:
            cache.keys, cache.values = (pad(x, (0, 0, 0, BLOCK)) for x in (cache.keys, cache.values))
        cache.keys[:, :, step], cache.values[:, :, step] = key[:, :, 0], value[:, :, 0]

        longest = cache.prompt_keys.shape[2]
        first = 0 if mixing.window is None else max(0, longest + step + 1 - mixing.window)
        of_prompt, of_own = slice(min(first, longest), longest), slice(max(0, first - longest), step + 1)
        rows, heads = query.shape[:2]
        query = (query * mixing.scale).to(cache.keys.dtype).reshape(rows, key.shape[1], -1, query.shape[3])

        on_prompt = self._times_prompt(query, cache.prompt_keys[:, :, of_prompt].mT)
        scores = torch.cat([on_prompt, query @ cache.keys[:, :, of_own].mT], 3)
        hidden = None
        if self._padding is not None:
            hidden = self._padding[self._prompt, of_prompt].to(query.device)
            hidden = pad(hidden, (0, scores.shape[3] - hidden.shape[1]))[:, None, None]
        weights = (
            attention_weights(scores.view(rows, heads, 1, -1), hidden, mixing).to(query.dtype).reshape(scores.shape)
        )

        split = on_prompt.shape[3]
        output = self._times_prompt(weights[..., :split], cache.prompt_values[:, :, of_prompt])
        return (output + weights[..., split:] @ cache.values[:, :, of_own]).reshape(rows, heads, 1, -1)

    def _times_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """`(rows, heads, m, k)` times each row's own prompt in `(prompts, heads, k, n)`, without copying a prompt."""
        prompt, seat = self._prompt.to(left.device), self._seat.to(left.device)
        grid = left.new_zeros(len(right), left.shape[1], self._seats, *left.shape[2:])
        grid[prompt, :, seat] = left
        return (grid.flatten(2, 3) @ right).unflatten(2, grid.shape[2:4])[prompt, :, seat]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    longest = max(tensor.shape[2] for tensor in tensors)
    return torch.cat([pad(tensor, (0, 0, longest - tensor.shape[2], 0)) for tensor in tensors]).contiguous()
