"""Prefill: run a prompt once, and record all that its completions need from it.

A segment is prefilled in the same way, on top of the records of what came before it. It is a tool's reply, or the rest
of a prompt after a prefix that it shares with others.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fastmm.engine.attention.backend import AttentionParams, BlockMask, RecurrentForward
from fastmm.engine.attention.blockwise import causal_attention
from fastmm.engine.attention.recurrent import StateCache
from fastmm.engine.attention.tiles import is_long
from fastmm.engine.memory.budgets import offloads_keys
from fastmm.engine.model_runner import ModelRunner, RunnerOutput, compute_dtype
from fastmm.engine.types import KVState, LayerRecord, Prefix
from fastmm.prompts.prompt import Prompt
from fastmm.utils.offload import with_host_copy
from fastmm.utils.scoped import in_eval_mode


def prefill(runner: ModelRunner, prompt: Prompt, after: Sequence[KVState] = (), *, routers: bool = False) -> Prefix:
    """Run a prompt, or a segment `after` earlier ones, and record what each layer made of its own tokens."""
    tokens = len(prompt) + sum(state.length for state in after)
    offloads = any(state.is_offloaded for state in after) or offloads_keys(runner, tokens)
    backend = PrefillBackend(after, is_recording=True, offloads=offloads)
    output = _forward(runner, prompt, after, backend, routers, last_token_only=not prompt.is_scored)
    position = torch.tensor([[len(prompt) - 1]])
    if output.positions is not None:
        position = output.positions[..., -1:]
    return Prefix(
        layers=backend.finish(),
        position=position.to(runner.device),
        length=len(prompt),
        states=output.hidden[0] if prompt.is_scored else output.hidden[:, -1].clone(),  # a view would keep them all
        logits=output.logits[:, -1].detach(),
        routers=output.routers,
        is_offloaded=offloads,
    )


def forward_segment(
    runner: ModelRunner, segment: Prompt, after: Sequence[KVState] = (), *, routers: bool = False
) -> RunnerOutput:
    """Compute the state of each token, with long masks built a block at a time, and record nothing."""
    return _forward(runner, segment, after, PrefillBackend(after, is_recording=False), routers, last_token_only=False)


def _forward(
    runner: ModelRunner,
    segment: Prompt,
    after: Sequence[KVState],
    backend: "PrefillBackend",
    routers: bool,
    last_token_only: bool,
) -> RunnerOutput:
    """Run a segment. The model itself places any media and builds their masks and positions, which are then shifted."""
    dispatching = partial(
        runner.dispatcher.dispatching, backend, last_token_only=last_token_only, tiles=is_long(len(segment))
    )
    if not after:
        with dispatching(masks="prompt"):
            output = runner.forward_row(segment, routers=routers)
    elif segment.media:
        with dispatching(masks="segment"):
            output = runner.forward_row(segment, routers=routers, start=after[-1].position + 1)
    else:  # text is read as a completion is
        positions = after[-1].position + 1 + torch.arange(len(segment), device=runner.device)
        inputs = {"input_ids": segment.ids[None].to(runner.device), "position_ids": positions}
        with dispatching(), in_eval_mode(runner.structure.around_decoder):
            output = runner.forward(inputs, routers=routers)
    return output


class PrefillBackend:
    """The `AttentionBackend` that records. It leaves a short prompt to the model's own attention.

    If it `offloads`, each layer's keys and values are recorded on the host, so the device never holds them all.
    """

    def __init__(self, earlier: Sequence[KVState], is_recording: bool, offloads: bool = False) -> None:
        self._offloads = offloads
        self._earlier = earlier
        self._layers: dict[nn.Module, LayerRecord] = {}
        self._is_recording = is_recording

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
        if self._is_recording and self._offloads:
            (key, host_key), (value, host_value) = with_host_copy(key), with_host_copy(value)
            self._layers[layer] = {"keys": host_key, "values": host_value}
        elif self._is_recording:
            self._layers[layer] = {"keys": key, "values": value}
        if not self._earlier:
            return None if params.has_own_mask else causal_attention(query.to(dtype), key, value, params)

        records = [state.keys_and_values(layer, key.device) for state in self._earlier]
        key = torch.cat([*(record["keys"] for record in records), key], 2)
        value = torch.cat([*(record["values"] for record in records), value], 2)
        if params.visible is not None:
            earlier_keys = key.shape[2] - query.shape[2]
            params = replace(params, visible=partial(_with_earlier_keys, params.visible, earlier_keys, params.window))
        return causal_attention(query.to(dtype), key, value, params)

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        states: LayerRecord = {}
        if self._is_recording:
            self._layers[layer] = states
        before = self._earlier[-1].recurrent_states(layer) if self._earlier else {}
        return forward(hidden, StateCache(before, states))


def _with_earlier_keys(own_mask: BlockMask, earlier: int, window: int | None, start: int, end: int) -> Tensor:
    """Extend a segment's mask to the keys before it, which each query sees as far as its window reaches."""
    own = own_mask(start - earlier, end - earlier)
    before = own.new_ones(end - start, earlier)
    if window is not None:
        before = before.triu(start + 1 - window)
    return torch.cat([before, own], 1)
