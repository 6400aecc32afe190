"""Phase one: read a prompt once, and record all that its completions need from it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fastmm.engine.attention import causal_attention
from fastmm.engine.attention_backend import AttentionDispatcher, AttentionParams, Recur
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.recurrent import StateCache
from fastmm.engine.scoring.lm_head import compute_dtype
from fastmm.prompts.prompt import Prompt

Record = dict[str, Tensor]  # "keys" and "values", (1, heads, tokens, width), or a recurrent layer's states


@dataclass(frozen=True)
class Prefix:
    layers: dict[nn.Module, Record]
    hidden: Tensor  # (1, width): the last token's, which predicts each completion's first
    logits: Tensor  # (1, vocabulary): the same, after the head
    position: Tensor  # the last token's: (1, 1), or (axes, 1, 1) for M-RoPE
    routers: tuple[Tensor, ...]

    def tensors(self) -> list[Tensor]:
        """Every tensor through which a gradient can reach the prompt."""
        recorded = (tensor for record in self.layers.values() for tensor in record.values())
        return [self.hidden, *self.routers, *recorded]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Prefix":
        """The inverse of `tensors`."""
        rest = iter(tensors)
        hidden, routers = next(rest), tuple(next(rest) for _ in self.routers)
        layers = {layer: {name: next(rest) for name in record} for layer, record in self.layers.items()}
        return replace(self, layers=layers, hidden=hidden, routers=routers)


def prefill(runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt, *, routers: bool = False) -> Prefix:
    """The model runs as it always does, with its own masks and positions. This only watches."""
    recorder = _Recorder()
    with dispatcher.dispatching(recorder, own_masks=True):
        output = runner.read(prompt, routers=routers)
    layers, recorder.layers = recorder.layers, None
    assert layers is not None
    last = torch.tensor([[len(prompt) - 1]]) if output.positions is None else output.positions[..., -1:]
    hidden = output.hidden[:, -1].clone()  # a view would keep every token's state alive
    return Prefix(dict(layers), hidden, output.logits[:, -1].detach(), last.to(runner.device), output.routers)


def read_whole(runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt, completion: Tensor) -> Tensor:
    """A row's hidden states, with the model's own masks, but built in blocks."""
    with dispatcher.dispatching(_Recorder(), own_masks=True):
        return runner.read(prompt, completion).hidden


def next_positions(groups: Sequence[tuple[Prefix, int]]) -> Tensor:
    """The position of each row's first completion token: `(rows, 1)`, or `(axes, rows, 1)` if any prompt has axes."""
    positions = torch.broadcast_tensors(*(prefix.position for prefix, _ in groups))
    return 1 + torch.cat([at.repeat_interleave(rows, -2) for at, (_, rows) in zip(positions, groups, strict=True)], -2)


def states_per_row(groups: Sequence[tuple[Prefix, int]], layer: nn.Module) -> Record:
    """A recurrent layer's states after each row's prompt, as one batch."""
    records = [(prefix.layers[layer], rows) for prefix, rows in groups]
    return {
        name: torch.cat([record[name].expand(rows, *record[name].shape[1:]) for record, rows in records])
        for name in records[0][0]
    }


class _Recorder:
    def __init__(self) -> None:
        # None once the forward is over, so that the recomputation of a checkpointed layer keeps nothing.
        self.layers: defaultdict[nn.Module, Record] | None = defaultdict(dict)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor | None:
        dtype = compute_dtype(value)
        key, value = key.to(dtype), value.to(dtype)
        if self.layers is not None:
            self.layers[layer] = {"keys": key, "values": value}
        return causal_attention(query.to(dtype), key, value, params) if params.causal or params.visible else None

    def recur(self, layer: nn.Module, run: Recur, hidden: Tensor) -> Tensor:
        return run(hidden, StateCache({}, {} if self.layers is None else self.layers[layer]))
