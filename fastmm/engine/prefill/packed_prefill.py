"""Prefilling several prompts in one pass of the decoder, end to end, so that nothing is computed on padding.

A short pass is bound by Python on a GPU, and by reading the weights on a CPU. Every family places its media in its own
way, so the model still prepares each prompt alone. It is stopped at its decoder, and those inputs are joined.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.engine.attention.backend import AttentionParams, RecurrentForward
from fastmm.engine.model_runner import ModelRunner, positions_from
from fastmm.engine.prefill.prefill import PrefillBackend
from fastmm.engine.types import NotShareable, Prefix
from fastmm.prompts.prompt import Prompt
from fastmm.utils.scoped import in_eval_mode

MAX_TOKENS = 2048  # in one pass. A longer one is no faster for each token, and needs more memory

_PER_TOKEN = ("input_ids", "inputs_embeds", "per_layer_inputs")  # each is (1, tokens, ...)


@dataclass(frozen=True)
class Segment:
    """Tokens to prefill, and the prefix that they follow."""

    prompt: Prompt
    earlier: Prefix | None = None


def packed_prefill(runner: ModelRunner, segments: Sequence[Segment], *, routers: bool = False) -> list[Prefix]:
    """Return the prefix that ends with each segment. They have one autograd graph, and so need one backward pass."""
    sizes = [len(segment.prompt) for segment in segments]
    inputs = _joined([_decoder_inputs(runner, segment, routers) for segment in segments])
    backends = [PrefillBackend([segment.earlier] if segment.earlier else [], is_recording=True) for segment in segments]
    stand_in = {"input_ids": torch.zeros(1, sum(sizes), dtype=torch.long, device=runner.device)}
    last_tokens = torch.tensor(sizes).cumsum(0) - 1
    with runner.dispatcher.dispatching(_SideBySide(backends, sizes)), in_eval_mode(runner.structure.around_decoder):
        output = runner.forward(stand_in, logits_to_keep=last_tokens, routers=routers, decoder_inputs=inputs)

    prefixes = []
    pieces = zip(*(tensor.split(sizes) for tensor in (output.hidden[0], *output.routers)), strict=True)
    for number, (segment, (states, *router_logits)) in enumerate(zip(segments, pieces, strict=True)):
        prefix = Prefix(
            layers=backends[number].finish(),
            position=inputs["position_ids"][..., int(last_tokens[number]), None],
            length=sizes[number],
            states=states if segment.prompt.is_scored else states[-1:].clone(),
            logits=output.logits[:, number].detach(),
            routers=tuple(router_logits),
        )
        prefixes.append(prefix.after(segment.earlier) if segment.earlier else prefix)
    return prefixes


def _decoder_inputs(runner: ModelRunner, segment: Segment, routers: bool) -> dict[str, Any]:
    """Return what the model gives its decoder for a segment. Raise `NotShareable` unless its mask is only causal."""
    prompt = segment.prompt
    is_text = not prompt.media_span(runner.structure.never_sampled)
    unused = PrefillBackend([], is_recording=False)
    with runner.dispatcher.dispatching(unused, masks="backend" if is_text else "segment"):
        inputs = runner.decoder_inputs(prompt, routers)
    mask = inputs.pop("attention_mask", None)
    for own in mask.values() if isinstance(mask, Mapping) else [mask]:
        if own is not None and own.ndim == 4 and (len(own) or own.shape[2]):
            raise NotShareable("its media have an attention mask of their own")

    start = segment.earlier.position + 1 if segment.earlier else torch.zeros(1, 1, dtype=torch.long)
    positions = inputs.get("position_ids")
    if positions is None or segment.earlier:
        positions = positions_from(start.to(runner.device), positions, len(prompt))
    return {**inputs, "position_ids": positions.to(runner.device)}


def _joined(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Put the decoder's inputs end to end. Raise `NotShareable` for one whose layout is not known."""
    positions = [row["position_ids"] for row in rows]
    axes = {own.shape[:-1] for own in positions if own.ndim > 2}
    if len(axes) > 1:
        raise NotShareable("its prompts differ in the axes of their positions")
    shape = next(iter(axes), (1,))
    joined: dict[str, Any] = {"position_ids": torch.cat([own.expand(*shape, -1) for own in positions], -1)}
    sizes = [own.shape[-1] for own in positions]
    joined["attention_mask"] = torch.ones(1, sum(sizes), dtype=torch.long, device=positions[0].device)

    for name in {name for row in rows for name, value in row.items() if value is not None} - joined.keys():
        values = [row.get(name) for row in rows]
        given = [value for value in values if value is not None]
        if name in _PER_TOKEN and len(given) == len(rows):
            joined[name] = torch.cat(given, 1)
        elif name == "cache_position":
            joined[name] = torch.arange(sum(sizes), device=given[0].device)
        elif name == "visual_pos_masks":  # with the next one, Qwen3-VL's features for deeper layers
            blanks = (given[0].new_zeros(1, size, *given[0].shape[2:]) for size in sizes)
            joined[name] = torch.cat([b if own is None else own for own, b in zip(values, blanks, strict=True)], 1)
        elif name == "deepstack_visual_embeds":
            joined[name] = [torch.cat(layer) for layer in zip(*given, strict=True)]
        elif all(isinstance(value, (bool, int, float, str)) and value == given[0] for value in given):
            joined[name] = given[0]
        else:
            raise NotShareable(f"its decoder takes `{name}`")
    return joined


class _SideBySide:
    """The `AttentionBackend` that cuts the row into its segments, and gives each to a backend of its own."""

    def __init__(self, backends: Sequence[PrefillBackend], sizes: list[int]) -> None:
        self._backends, self._sizes = backends, sizes

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if params.has_own_mask:
            raise NotShareable("its decoder builds an attention mask by itself")
        pieces = zip(self._backends, *(tensor.split(self._sizes, 2) for tensor in (query, key, value)), strict=True)
        return torch.cat([backend.attend(layer, *own, params) for backend, *own in pieces], 2)

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        pieces = zip(self._backends, hidden.split(self._sizes, 1), strict=True)
        return torch.cat([backend.recur(layer, forward, own) for backend, own in pieces], 1)
