"""Prefill: run a prompt once, and record all that its completions need from it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fastmm.engine.attention import causal_attention
from fastmm.engine.attention_backend import AttentionDispatcher, AttentionParams, RecurrentForward
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.precision import compute_dtype
from fastmm.engine.recurrent import StateCache
from fastmm.prompts.prompt import Prompt

# An attention layer's "keys" and "values", each (1, heads, tokens, width), or a recurrent layer's states.
LayerRecord = dict[str, Tensor]


@dataclass(frozen=True)
class Prefix:
    """The result of a prefill, which every completion of the prompt continues from."""

    layers: dict[nn.Module, LayerRecord]
    hidden: Tensor  # (1, width): the last token's, which predicts each completion's first
    logits: Tensor  # (1, vocabulary): the same, after the head
    position: Tensor  # the last token's: (1, 1), or (axes, 1, 1) for M-RoPE
    routers: tuple[Tensor, ...]  # (1, tokens, experts) for each mixture-of-experts layer, if asked for

    def tensors(self) -> list[Tensor]:
        """List every tensor through which a gradient can reach the prompt."""
        tensors = [self.hidden, *self.routers]
        for record in self.layers.values():
            tensors.extend(record.values())
        return tensors

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Prefix":
        """Return a copy that holds these tensors, which come in the order that `tensors()` lists them."""
        remaining = iter(tensors)
        hidden = next(remaining)
        routers = tuple(next(remaining) for _ in self.routers)
        layers = {}
        for layer, record in self.layers.items():
            layers[layer] = {name: next(remaining) for name in record}
        return replace(self, layers=layers, hidden=hidden, routers=routers)


def prefill(runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt, *, routers: bool = False) -> Prefix:
    """Run the model on a prompt as it always does, with its own masks and positions, and record each layer's state."""
    backend = _PrefillBackend()
    with dispatcher.dispatching(backend, own_masks=True):
        output = runner.forward_row(prompt, routers=routers)
    position = torch.tensor([[len(prompt) - 1]])
    if output.positions is not None:
        position = output.positions[..., -1:]
    return Prefix(
        layers=backend.finish(),
        hidden=output.hidden[:, -1].clone(),  # a view would keep every token's state alive
        logits=output.logits[:, -1].detach(),
        position=position.to(runner.device),
        routers=output.routers,
    )


def forward_long_row(
    runner: ModelRunner, dispatcher: AttentionDispatcher, prompt: Prompt, completion: Tensor
) -> Tensor:
    """Return a whole row's hidden states, under the model's own masks, which are built a block at a time."""
    with dispatcher.dispatching(_PrefillBackend(), own_masks=True):
        return runner.forward_row(prompt, completion).hidden


def next_positions(groups: Sequence[tuple[Prefix, int]]) -> Tensor:
    """Return the position of each row's first completion token, given each prefix and its number of rows.

    The shape is `(rows, 1)`, or `(axes, rows, 1)` if any prompt has M-RoPE axes.
    """
    last_positions = torch.broadcast_tensors(*(prefix.position for prefix, _ in groups))
    per_row = []
    for position, (_, rows) in zip(last_positions, groups, strict=True):
        per_row.append(position.repeat_interleave(rows, -2))
    return 1 + torch.cat(per_row, -2)


def states_per_row(groups: Sequence[tuple[Prefix, int]], layer: nn.Module) -> LayerRecord:
    """Return a recurrent layer's states after each row's prompt, as one batch."""
    pieces = defaultdict(list)
    for prefix, rows in groups:
        for name, state in prefix.layers[layer].items():
            pieces[name].append(state.expand(rows, *state.shape[1:]))
    return {name: torch.cat(states) for name, states in pieces.items()}


class _PrefillBackend:
    """The `AttentionBackend` that records. It computes attention itself only for a long prompt."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, LayerRecord] = {}
        self._is_recording = True

    def finish(self) -> dict[nn.Module, LayerRecord]:
        """Hand the records over and stop recording, so that the recomputation of a checkpointed layer keeps nothing."""
        layers = self._layers
        self._layers = {}
        self._is_recording = False
        return layers

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor | None:
        dtype = compute_dtype(value)
        key = key.to(dtype)
        value = value.to(dtype)
        if self._is_recording:
            self._layers[layer] = {"keys": key, "values": value}
        if params.causal or params.visible:
            return causal_attention(query.to(dtype), key, value, params)
        return None

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        states: LayerRecord = {}
        if self._is_recording:
            self._layers[layer] = states
        return forward(hidden, StateCache({}, states))
