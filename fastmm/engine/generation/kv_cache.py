"""Phase two, one token at a time: many rows decode together over one copy of each prompt's keys and values.

`step` never waits for the device, and changes tensors only in place, so a recording of it can be replayed. Shapes
change only between steps, in `make_room` and `keep`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention import attention_weights
from fastmm.engine.attention_backend import AttentionParams, Recur
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill import Prefix, Record, next_positions, states_per_row
from fastmm.engine.recurrent import StateCache

BLOCK = 64  # the completions' cache grows by this many positions, or by an eighth once that is more


@dataclass
class _Layer:
    prompt_keys: Tensor  # (prompts, heads, longest prompt, width), padded on the left
    prompt_values: Tensor
    keys: Tensor  # (rows, heads, allocated positions, width): a ring, once that covers the layer's window
    values: Tensor
    window: int | None = None


class KVCache:
    """The state of a batch of rows between tokens, and the `Phase` to route each step through.

    It empties the prefixes that it is given, to hold each only once.
    """

    def __init__(self, runner: ModelRunner, groups: Sequence[tuple[Prefix, int]]) -> None:
        self._model, device = runner.structure.model, runner.device
        self._options = runner.options()
        self._positions = next_positions(groups)
        self._fed = torch.zeros(1, dtype=torch.long, device=device)
        self._capacity = 0
        self._attention: dict[nn.Module, _Layer] = {}
        self._recurrent: dict[nn.Module, Record] = {}
        self._views: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}  # what layers of one kind share in a step
        lengths = [0] * len(groups)
        for layer, record in list(groups[0][0].layers.items()):
            if "keys" not in record:
                self._recurrent[layer] = states_per_row(groups, layer)
                continue
            records = [prefix.layers.pop(layer) for prefix, _ in groups]
            lengths = [record["keys"].shape[2] for record in records]
            keys, values = (_stack([record[name] for record in records]) for name in ("keys", "values"))
            rows = self._positions.shape[-2]
            own_keys, own_values = (x.new_empty(rows, x.shape[1], 0, x.shape[3]) for x in (keys, values))
            self._attention[layer] = _Layer(keys, values, own_keys, own_values)
        self._lengths = torch.tensor(lengths, device=device)
        self._seat_rows([prompt for prompt, (_, rows) in enumerate(groups) for _ in range(rows)])

    def step(self, tokens: Tensor) -> Tensor:
        """Feed each row one token, and return its `(rows, vocabulary)` logits."""
        self._views = {}  # a step that failed may have left some
        logits = self._model(
            input_ids=tokens[:, None],
            attention_mask=self._everything,
            position_ids=self._positions + self._fed,
            **self._options,
        ).logits
        self._fed += 1
        self._views = {}
        return logits[:, -1]

    def state(self) -> list[Tensor]:
        """What a step changes. Not the cache: a step that is run again writes the same place again."""
        return [self._fed, *(state for record in self._recurrent.values() for state in record.values())]

    def make_room(self, positions: int) -> bool:
        """Let the cache hold this many for each row. Says whether any shape changed."""
        if positions <= self._capacity:
            return False
        self._capacity = max(positions, self._capacity + max(BLOCK, self._capacity // 8))
        for cache in self._attention.values():
            if cache.window is None or cache.keys.shape[2] < cache.window:
                more = (0, 0, 0, self._capacity - cache.keys.shape[2])
                cache.keys, cache.values = pad(cache.keys, more), pad(cache.values, more)
        return True

    def keep(self, rows: Sequence[int]) -> None:
        """Drop every other row from the batch, and each prompt that then has none."""
        prompts = sorted({self._prompt_of[row] for row in rows})
        for cache in self._attention.values():
            cache.keys, cache.values = cache.keys[rows], cache.values[rows]
            if len(prompts) < len(self._lengths):
                cache.prompt_keys, cache.prompt_values = cache.prompt_keys[prompts], cache.prompt_values[prompts]
        for record in self._recurrent.values():
            record.update({name: state[rows] for name, state in record.items()})
        self._positions, self._lengths = self._positions[..., rows, :], self._lengths[prompts]
        self._seat_rows([prompts.index(self._prompt_of[row]) for row in rows])

    def recur(self, layer: nn.Module, run: Recur, hidden: Tensor) -> Tensor:
        record = self._recurrent[layer]
        after: Record = {}
        output = run(hidden, StateCache(record, after))
        for name, state in after.items():
            record[name].copy_(state)
        return output

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        cache = self._attention[layer]
        cache.window = params.window
        prompt_keys, prompt_values = cache.prompt_keys, cache.prompt_values
        if params.window is not None:
            prompt_keys, prompt_values = prompt_keys[:, :, -params.window :], prompt_values[:, :, -params.window :]
        split, dtype = prompt_keys.shape[2], cache.keys.dtype
        slot, hidden = self._view(split, cache.keys.shape[2], params.window, query.device)
        cache.keys.index_copy_(2, slot, key.to(dtype))
        cache.values.index_copy_(2, slot, value.to(dtype))

        rows, heads = query.shape[:2]
        query = (query * params.scale).to(dtype).reshape(rows, key.shape[1], -1, query.shape[3])
        scores = torch.cat([self._times_prompt(query, prompt_keys.mT), query @ cache.keys.mT], 3)
        weights = attention_weights(scores.view(rows, heads, 1, -1), hidden, params).to(dtype).reshape(scores.shape)
        output = weights[..., split:] @ cache.values + self._times_prompt(weights[..., :split], prompt_values)
        return output.reshape(rows, heads, 1, -1)

    def _view(self, prompt: int, own: int, window: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where the new token goes, and the `(rows, 1, 1, prompt + own)` keys that it must not see."""
        kind = (prompt, own, window, device)
        if kind not in self._views:
            fed, places = self._fed.to(device), torch.arange(-prompt, own, device=device)
            empty = (places > fed) | (places < -self._row_lengths.to(device)[:, None])
            if window is not None:
                empty = empty | (torch.where(places < 0, fed - places, (fed - places) % own) >= window)
            self._views[kind] = fed % own, empty[:, None, None]
        return self._views[kind]

    def _seat_rows(self, prompt_of: list[int]) -> None:
        """Each row has a seat in a grid of prompts x seats, so that one product serves all the rows of a prompt."""
        seats = [row - prompt_of.index(prompt) for row, prompt in enumerate(prompt_of)]
        self._prompt_of, self._seats = prompt_of, 1 + max(seats)
        self._prompt, self._seat = self._fed.new_tensor([prompt_of, seats])
        self._row_lengths = self._lengths[self._prompt]
        self._everything = torch.ones_like(self._prompt, dtype=torch.bool)[:, None]

    def _times_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """`(rows, heads, m, k)` times each row's own prompt in `(prompts, heads, k, n)`, without copying a prompt."""
        (rows, heads, m, k), prompts = left.shape, right.shape[0]
        if rows == prompts * self._seats:  # no seat is empty
            grid = left.view(prompts, self._seats, heads, m, k).transpose(1, 2).reshape(prompts, heads, -1, k)
            return (grid @ right).view(prompts, heads, self._seats, m, -1).transpose(1, 2).flatten(0, 1)
        prompt, seat = self._prompt.to(left.device), self._seat.to(left.device)
        grid = left.new_zeros(prompts, heads, self._seats, m, k)
        grid[prompt, :, seat] = left
        return (grid.flatten(2, 3) @ right).unflatten(2, grid.shape[2:4])[prompt, :, seat]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    longest = max(tensor.shape[2] for tensor in tensors)
    return torch.cat([pad(tensor, (0, 0, longest - tensor.shape[2], 0)) for tensor in tensors]).contiguous()
