"""Phase two: run whole completions, which attend to the recorded keys and values of their prompts.

The completions stand end to end in one row, so nothing is computed on padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.attention import causal_attention
from fastmm.engine.attention_backend import AttentionDispatcher, AttentionParams, Recur
from fastmm.engine.model_runner import ModelRunner, Output
from fastmm.engine.prefill import Prefix, next_positions, states_per_row
from fastmm.engine.recurrent import StateCache
from fastmm.scoped import in_eval_mode


def continue_prefixes(
    runner: ModelRunner,
    dispatcher: AttentionDispatcher,
    rows: Sequence[tuple[Prefix, Tensor]],
    *,
    routers: bool = False,
) -> Output:
    """Run each prefix's tokens, of which there is at least one. The output has one row, of them all."""
    starts = next_positions([(prefix, 1) for prefix, _ in rows]).split(1, -2)
    steps = (torch.arange(len(tokens), device=runner.device) for _, tokens in rows)
    positions = torch.cat([start + step for start, step in zip(starts, steps, strict=True)], -1)
    inputs = {"input_ids": torch.cat([tokens for _, tokens in rows])[None].to(runner.device), "position_ids": positions}
    alike = (list(run) for _, run in groupby(rows, lambda row: (id(row[0]), len(row[1]))))
    backend = _Continuation([_Block(run[0][0], len(run), len(run[0][1])) for run in alike])
    # In training mode, the model around Gemma's decoder may demand token types, for a mask that is not used here.
    with dispatcher.dispatching(backend), in_eval_mode(runner.structure.around_decoder):
        return runner.run(inputs, keep=0, routers=routers)


@dataclass(frozen=True)
class _Block:
    """Neighbouring rows of one prompt and one length, which can be mixed as a batch."""

    prefix: Prefix
    rows: int
    length: int


class _Continuation:
    def __init__(self, blocks: Sequence[_Block]) -> None:
        self._blocks = blocks
        self._sizes = [block.rows * block.length for block in blocks]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        outputs = []
        pieces = (self._batches(x.transpose(1, 2)) for x in (query, key, value))
        for block, *own in zip(self._blocks, *pieces, strict=True):
            queries, keys, values = (x.transpose(1, 2) for x in own)
            record = block.prefix.layers[layer]
            keys, values = _join(record["keys"], keys, params), _join(record["values"], values, params)
            outputs.append(causal_attention(queries.to(keys.dtype), keys, values, params).transpose(1, 2))
        return _end_to_end(outputs).transpose(1, 2)

    def recur(self, layer: nn.Module, run: Recur, hidden: Tensor) -> Tensor:
        outputs = []
        for block, batch in zip(self._blocks, self._batches(hidden), strict=True):
            # A single token would be taken for decoding, whose kernel has no backward.
            batch = pad(batch, (0, 0, 0, 1)) if block.length == 1 else batch
            states = StateCache(states_per_row([(block.prefix, block.rows)], layer), {})
            outputs.append(run(batch, states)[:, : block.length])
        return _end_to_end(outputs)

    def _batches(self, x: Tensor) -> list[Tensor]:
        """`(1, all tokens, ...)` to `(rows, length, ...)` for each block."""
        pieces = zip(x.squeeze(0).split(self._sizes), self._blocks, strict=True)
        return [piece.unflatten(0, (block.rows, block.length)) for piece, block in pieces]


def _end_to_end(batches: Sequence[Tensor]) -> Tensor:
    flat = [batch.flatten(0, 1) for batch in batches]
    return (flat[0] if len(flat) == 1 else torch.cat(flat))[None]


def _join(prompt: Tensor, own: Tensor, params: AttentionParams) -> Tensor:
    if params.window is not None:
        prompt = prompt[:, :, -params.window :]
    return torch.cat([prompt.expand(len(own), -1, -1, -1), own.to(prompt.dtype)], 2)
