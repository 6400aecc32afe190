"""The completion forward: whole completions, which attend to the recorded keys and values of their prompts.

The completions are packed end to end in one row, so nothing is computed on padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention.backend import AttentionParams, RecurrentForward
from fastmm.engine.attention.blockwise import causal_attention, masked_attention
from fastmm.engine.attention.recurrent import StateCache
from fastmm.engine.attention.tiles import is_long, recomputed
from fastmm.engine.model_runner import ModelRunner, RunnerOutput
from fastmm.engine.types import Prefix
from fastmm.utils import gpu
from fastmm.utils.scoped import in_eval_mode

MAX_MASK = 1 << 21  # tokens times keys, in one attention for all the rows. Most of that is masked, and so wasted.
MAX_COPIED_KEYS = 1 << 15  # tokens. Each row attends to a copy of its prompt's keys. Beyond this, to one at a time


def packed_forward(
    runner: ModelRunner, rows: Sequence[tuple[Prefix, Tensor]], *, routers: bool = False
) -> RunnerOutput:
    """Run each row's tokens, of which it has at least one, after its prefix. The output is one row, of them all."""
    input_ids = torch.cat([tokens for _, tokens in rows])[None].to(runner.device)
    starts = next_positions([prefix for prefix, _ in rows])
    offsets = [torch.arange(len(tokens), device=runner.device) for _, tokens in rows]
    positions = [start + offset for start, offset in zip(starts.split(1, -2), offsets, strict=True)]
    inputs = {"input_ids": input_ids, "position_ids": torch.cat(positions, -1)}

    # In training mode, the model around Gemma's decoder may demand token types, for a mask that is not used here.
    dispatching = runner.dispatcher.dispatching(_PackedBackend(_blocks(rows)), tiles=is_long(input_ids.shape[1]))
    with dispatching, in_eval_mode(runner.structure.around_decoder):
        return runner.forward(inputs, logits_to_keep=0, routers=routers)


def next_positions(prefixes: Sequence[Prefix]) -> Tensor:
    """Return the position that follows each prefix: `(rows, 1)`, or `(axes, rows, 1)` if any has M-RoPE axes."""
    last_positions = torch.broadcast_tensors(*(prefix.position for prefix in prefixes))
    return 1 + torch.cat(last_positions, -2)


@dataclass(frozen=True)
class _Block:
    """Neighbouring rows of one prompt and one length, which can run as a batch."""

    prefix: Prefix
    rows: int
    length: int


def _blocks(rows: Sequence[tuple[Prefix, Tensor]]) -> list[_Block]:
    blocks = []
    for _, group in groupby(rows, lambda row: (id(row[0]), len(row[1]))):
        members = list(group)
        prefix, tokens = members[0]
        blocks.append(_Block(prefix, len(members), len(tokens)))
    return blocks


class _PackedBackend:
    """The `AttentionBackend` that unpacks the row, and continues each block from its own prefix."""

    def __init__(self, blocks: Sequence[_Block]) -> None:
        self._blocks = blocks
        self._sizes = [block.rows * block.length for block in blocks]
        self._prefixes = list({id(block.prefix): block.prefix for block in blocks}.values())
        self._masks: dict[object, Tensor] = {}  # which the layers share

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        rows = sum(block.rows for block in self._blocks)
        keys = query.shape[2] + sum(prefix.length for prefix in self._prefixes)
        is_short = query.shape[2] * keys <= MAX_MASK
        if gpu.is_gpu(query.device) and params.fits_sdpa and rows > len(self._prefixes) and is_short:
            return self._attend_at_once(layer, query, key, value, params)
        return self._attend_by_block(layer, query, key, value, params)

    def _attend_at_once(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """One masked attention over one copy of each prompt, which saves a GPU the Python of a call for each row."""
        records = [prefix.keys_and_values(layer, key.device) for prefix in self._prefixes]
        dtype = records[0]["keys"].dtype
        keys = torch.cat([*(record["keys"] for record in records), key.to(dtype)], 2)
        values = torch.cat([*(record["values"] for record in records), value.to(dtype)], 2)
        lengths = tuple(record["keys"].shape[2] for record in records)
        group = query.shape[1] // key.shape[1]
        kind = (lengths, params.window, group, dtype, query.device)
        if kind not in self._masks:
            visible = self._visible(lengths, params.window, query.device).repeat(group, 1)
            # SDPA would copy a mask for each layer, unless it is additive and its rows are aligned.
            aligned = keys.new_full((len(visible), -(-keys.shape[2] // 16) * 16), -torch.inf)
            self._masks[kind] = aligned[:, : keys.shape[2]].masked_fill_(visible, 0)
        return masked_attention(query.to(dtype), keys, values, self._masks[kind], params)

    def _visible(self, prompt_lengths: Sequence[int], window: int | None, device: torch.device) -> Tensor:
        """Return the `(tokens, keys)` mask, for the keys of all the prompts and then of all the rows."""
        numbers = {id(prefix): number for number, prefix in enumerate(self._prefixes)}
        rows = [(numbers[id(block.prefix)], block.length) for block in self._blocks for _ in range(block.rows)]
        # Each key's prompt, its row, which is -1 within a prompt, and its place, which is negative there.
        labels = [(prompt, -1, place) for prompt, length in enumerate(prompt_lengths) for place in range(-length, 0)]
        labels += [(prompt, row, place) for row, (prompt, length) in enumerate(rows) for place in range(length)]
        prompt, row, place = torch.tensor(labels, device=device).unbind(1)
        own = slice(sum(prompt_lengths), None)
        distance = place[own, None] - place
        visible = (prompt[own, None] == prompt) & ((row[own, None] == row) | (row < 0)) & (distance >= 0)
        return visible if window is None else visible & (distance < window)

    def _attend_by_block(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        queries = self._unpack(query.transpose(1, 2))
        keys = self._unpack(key.transpose(1, 2))
        values = self._unpack(value.transpose(1, 2))
        records = {id(prefix): prefix.keys_and_values(layer, key.device) for prefix in self._prefixes}
        copied_keys = sum(block.rows * block.prefix.length for block in self._blocks)
        by_row = copied_keys > MAX_COPIED_KEYS and sum(block.rows for block in self._blocks) > 1
        outputs = []
        for block, *own in zip(self._blocks, queries, keys, values, strict=True):
            record = records[id(block.prefix)]
            prompt = record["keys"], record["values"]
            if by_row:
                rows = zip(*(tensor.split(1) for tensor in own), strict=True)
                outputs += [recomputed(_attend_after, params, *prompt, *row) for row in rows]
            else:
                outputs.append(_attend_after(params, *prompt, *own))
        return _pack(outputs).transpose(1, 2)

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        outputs = []
        for block, batch in zip(self._blocks, self._unpack(hidden), strict=True):
            if block.length == 1:  # a single token would be taken for decoding, whose kernel has no backward
                batch = pad(batch, (0, 0, 0, 1))
            states = StateCache(block.prefix.recurrent_states(layer, block.rows), {})
            outputs.append(forward(batch, states)[:, : block.length])
        return _pack(outputs)

    def _unpack(self, packed: Tensor) -> list[Tensor]:
        """Split `(1, all tokens, ...)` into `(rows, length, ...)` for each block."""
        pieces = zip(packed.squeeze(0).split(self._sizes), self._blocks, strict=True)
        return [piece.unflatten(0, (block.rows, block.length)) for piece, block in pieces]


def _pack(batches: Sequence[Tensor]) -> Tensor:
    """Join `(rows, length, ...)` batches into `(1, all tokens, ...)`."""
    flat = [batch.flatten(0, 1) for batch in batches]
    if len(flat) == 1:
        return flat[0][None]
    return torch.cat(flat)[None]


def _attend_after(
    params: AttentionParams, prompt_keys: Tensor, prompt_values: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Attend from rows of one prompt. The rows' own tensors and the result are `(rows, tokens, heads, width)`."""
    keys = _after_prompt(prompt_keys, key.transpose(1, 2), params.window)
    values = _after_prompt(prompt_values, value.transpose(1, 2), params.window)
    return causal_attention(query.transpose(1, 2).to(keys.dtype), keys, values, params).transpose(1, 2)


def _after_prompt(prompt: Tensor, own: Tensor, window: int | None) -> Tensor:
    """Put a prompt's `(1, heads, tokens, width)` keys or values in front of each row's own."""
    if window is not None:
        prompt = prompt[:, :, -window:]
    return torch.cat([prompt.expand(len(own), -1, -1, -1), own.to(prompt.dtype)], 2)
