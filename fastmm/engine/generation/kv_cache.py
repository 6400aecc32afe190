"""The KV cache for decoding: many rows attend to one copy of each prompt's keys and values, and to their own.

`step` never waits for the device, and changes tensors only in place, so it can be captured as a CUDA graph. Shapes
change only between steps, in `reserve` and `keep`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention import attention_weights
from fastmm.engine.attention_backend import AttentionParams, RecurrentForward
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill import LayerRecord, Prefix, next_positions, states_per_row
from fastmm.engine.recurrent import StateCache

BLOCK = 64  # the completions' cache grows by this many positions, or by an eighth once that is more


@dataclass
class _LayerCache:
    """One attention layer's keys and values."""

    prompt_keys: Tensor  # (prompts, heads, longest prompt, width), padded on the left
    prompt_values: Tensor
    keys: Tensor  # (rows, heads, allocated positions, width): a ring buffer, once that covers the layer's window
    values: Tensor
    window: int | None = None

    @classmethod
    def from_prompts(cls, records: Sequence[LayerRecord], rows: int) -> "_LayerCache":
        prompt_keys = _stack_left_padded(records, "keys")
        prompt_values = _stack_left_padded(records, "values")
        heads = prompt_keys.shape[1]
        keys = prompt_keys.new_empty(rows, heads, 0, prompt_keys.shape[3])
        values = prompt_values.new_empty(rows, heads, 0, prompt_values.shape[3])
        return cls(prompt_keys, prompt_values, keys, values)


class KVCache:
    """The state of a batch of rows between tokens, and the `AttentionBackend` for each decode step.

    `groups` gives each prefix and its number of rows. The prefixes are emptied, so that their keys are held only once.
    """

    def __init__(self, runner: ModelRunner, groups: Sequence[tuple[Prefix, int]]) -> None:
        self._model = runner.structure.model
        self._options = runner.forward_options()
        self._positions = next_positions(groups)  # of each row's first token
        self._length = torch.zeros(1, dtype=torch.long, device=runner.device)  # tokens that each row has been fed
        self._capacity = 0
        self._attention: dict[nn.Module, _LayerCache] = {}
        self._recurrent: dict[nn.Module, LayerRecord] = {}
        self._masks: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}  # what layers of one kind share in a step

        prompt_of_row = []
        for prompt, (_, rows) in enumerate(groups):
            prompt_of_row += [prompt] * rows
        prompt_lengths = [0] * len(groups)
        first_prefix = groups[0][0]
        for layer in list(first_prefix.layers):
            if "keys" in first_prefix.layers[layer]:
                records = [prefix.layers.pop(layer) for prefix, _ in groups]
                prompt_lengths = [record["keys"].shape[2] for record in records]
                self._attention[layer] = _LayerCache.from_prompts(records, len(prompt_of_row))
            else:
                self._recurrent[layer] = states_per_row(groups, layer)
        self._prompt_lengths = torch.tensor(prompt_lengths, device=runner.device)
        self._arrange_rows(prompt_of_row)

    def step(self, tokens: Tensor) -> Tensor:
        """Feed each row one token, and return its `(rows, vocabulary)` logits."""
        self._masks = {}  # a step that failed may have left some
        logits = self._model(
            input_ids=tokens[:, None],
            attention_mask=self._no_padding,
            position_ids=self._positions + self._length,
            **self._options,
        ).logits
        self._length += 1
        self._masks = {}
        return logits[:, -1]

    def state(self) -> list[Tensor]:
        """List what a step changes, but for the keys and values: a step that is run again writes the same slot."""
        tensors = [self._length]
        for record in self._recurrent.values():
            tensors.extend(record.values())
        return tensors

    def reserve(self, positions: int) -> bool:
        """Let the cache hold this many positions for each row. Return whether any shape changed."""
        if positions <= self._capacity:
            return False
        self._capacity = max(positions, self._capacity + max(BLOCK, self._capacity // 8))
        for cache in self._attention.values():
            allocated = cache.keys.shape[2]
            if cache.window is None or allocated < cache.window:
                padding = (0, 0, 0, self._capacity - allocated)
                cache.keys = pad(cache.keys, padding)
                cache.values = pad(cache.values, padding)
        return True

    def keep(self, rows: Sequence[int]) -> None:
        """Drop every other row from the batch, and each prompt that then has no row."""
        prompt_of_row = [self._prompt_of_row[row] for row in rows]
        prompts = sorted(set(prompt_of_row))
        for cache in self._attention.values():
            cache.keys = cache.keys[rows]
            cache.values = cache.values[rows]
            if len(prompts) < len(self._prompt_lengths):
                cache.prompt_keys = cache.prompt_keys[prompts]
                cache.prompt_values = cache.prompt_values[prompts]
        for record in self._recurrent.values():
            for name, state in record.items():
                record[name] = state[rows]
        self._positions = self._positions[..., rows, :]
        self._prompt_lengths = self._prompt_lengths[prompts]
        self._arrange_rows(list(map(prompts.index, prompt_of_row)))

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Store each row's new key and value, and attend to its prompt and to its own tokens in one softmax."""
        cache = self._attention[layer]
        cache.window = params.window
        prompt_keys = cache.prompt_keys
        prompt_values = cache.prompt_values
        if params.window is not None:
            prompt_keys = prompt_keys[:, :, -params.window :]
            prompt_values = prompt_values[:, :, -params.window :]
        prompt_length = prompt_keys.shape[2]
        dtype = cache.keys.dtype
        slot, masked = self._slot_and_mask(prompt_length, cache.keys.shape[2], params.window, query.device)
        cache.keys.index_copy_(2, slot, key.to(dtype))
        cache.values.index_copy_(2, slot, value.to(dtype))

        # The heads that share keys count as more queries: (rows, key heads, heads for each, width).
        rows, heads = query.shape[:2]
        query = (query * params.scale).to(dtype).reshape(rows, key.shape[1], -1, query.shape[3])
        scores = torch.cat([self._matmul_with_prompt(query, prompt_keys.mT), query @ cache.keys.mT], 3)
        weights = attention_weights(scores.view(rows, heads, 1, -1), masked, params).to(dtype).reshape(scores.shape)
        from_own = weights[..., prompt_length:] @ cache.values
        from_prompt = self._matmul_with_prompt(weights[..., :prompt_length], prompt_values)
        return (from_own + from_prompt).reshape(rows, heads, 1, -1)

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        """Run a recurrent layer from each row's states, and then overwrite those in place."""
        record = self._recurrent[layer]
        updated: LayerRecord = {}
        output = forward(hidden, StateCache(record, updated))
        for name, state in updated.items():
            record[name].copy_(state)
        return output

    def _slot_and_mask(
        self, prompt_length: int, slots: int, window: int | None, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return the new token's slot, and the `(rows, 1, 1, prompt_length + slots)` keys that it must not see."""
        kind = (prompt_length, slots, window, device)
        if kind not in self._masks:
            length = self._length.to(device)
            offsets = torch.arange(-prompt_length, slots, device=device)  # negative within the prompt
            masked = (offsets > length) | (offsets < -self._row_prompt_lengths.to(device)[:, None])
            if window is not None:
                distances = torch.where(offsets < 0, length - offsets, (length - offsets) % slots)
                masked = masked | (distances >= window)
            self._masks[kind] = length % slots, masked[:, None, None]
        return self._masks[kind]

    def _arrange_rows(self, prompt_of_row: list[int]) -> None:
        """Give each row a cell in a grid of prompts by group size, so that one product serves a whole group."""
        rank_in_group = [row - prompt_of_row.index(prompt) for row, prompt in enumerate(prompt_of_row)]
        self._prompt_of_row = prompt_of_row
        self._group_size = 1 + max(rank_in_group)
        self._row_prompts, self._row_ranks = self._length.new_tensor([prompt_of_row, rank_in_group])
        self._row_prompt_lengths = self._prompt_lengths[self._row_prompts]
        self._no_padding = torch.ones_like(self._row_prompts, dtype=torch.bool)[:, None]

    def _matmul_with_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiply `(rows, heads, m, k)` by each row's own prompt in `(prompts, heads, k, n)`, and copy no prompt."""
        rows, heads, m, k = left.shape
        prompts = right.shape[0]
        size = self._group_size
        if rows == prompts * size:  # no cell of the grid is empty
            grid = left.view(prompts, size, heads, m, k).transpose(1, 2).reshape(prompts, heads, -1, k)
            return (grid @ right).view(prompts, heads, size, m, -1).transpose(1, 2).flatten(0, 1)
        prompt = self._row_prompts.to(left.device)
        rank = self._row_ranks.to(left.device)
        grid = left.new_zeros(prompts, heads, size, m, k)
        grid[prompt, :, rank] = left
        return (grid.flatten(2, 3) @ right).unflatten(2, (size, m))[prompt, :, rank]


def _stack_left_padded(records: Sequence[LayerRecord], name: str) -> Tensor:
    """Stack the prompts' "keys" or "values" into `(prompts, heads, longest prompt, width)`."""
    longest = max(record[name].shape[2] for record in records)
    padded = []
    for record in records:
        missing = longest - record[name].shape[2]
        padded.append(pad(record[name], (0, 0, missing, 0)))
    return torch.cat(padded).contiguous()
