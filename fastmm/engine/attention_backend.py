"""Handing the layers that mix tokens over to a `Phase`, for one forward and for its recomputation.

A decoder's tokens meet in two kinds of layer: attention, and the recurrent layers of a hybrid model. Everything else
treats each token alone. So whoever controls those two can run a prompt and its completions separately.

transformers' own cache object cannot do that: gradient checkpointing drops it, or appends to it twice.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from fastmm.engine.errors import NotShareable
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.recurrent import RecurrentLayer, StateCache, recurrent_layers
from fastmm.scoped import override_attr
from fastmm.stack import query_count, query_range, rope_settings

NAME = "fastmm"
QUERY_BLOCK = 1024  # masks are built for this many queries at a time, so none grows with the square of the length
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "moe", "mlp", "hybrid"}
_HARMLESS = ("position_ids", "cache_position")
_lock = threading.RLock()  # a model split over GPUs is recomputed by one thread for each


@dataclass(frozen=True)
class AttentionParams:
    """How one attention layer weighs its keys."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # (heads,) logits that take weight and give no value
    dropout: float = 0.0
    # In a long prompt whose mask is more than causal: the `(queries, all keys)` mask for a range of queries.
    visible: Callable[[int, int], Tensor] | None = None
    causal: bool = False  # in a long prompt whose mask is just causal


Recur = Callable[[Tensor, StateCache], Tensor]  # a recurrent layer, on a batch and from given states


class AttentionBackend(Protocol):
    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor | None:
        """`(rows, heads, tokens, width)` in and out. None asks for the model's own attention."""

    def recur(self, layer: nn.Module, run: Recur, hidden: Tensor) -> Tensor:
        """`(rows, tokens, width)` in and out of a recurrent layer."""


class AttentionDispatcher:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._modules = set(runner.structure.decoder.modules())
        configs = [runner.structure.text_config, *(vars(module).get("config") for module in self._modules)]
        self._configs = list({id(config): config for config in configs if config is not None}.values())
        self._recurrent = recurrent_layers(runner.structure.decoder)

    def require_shareable(self) -> None:
        """Refuse what shows only at lengths that a short comparison does not reach."""
        config = self._runner.structure.text_config
        if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise NotShareable(f"it has layers of type {', '.join(sorted(unknown))}")
        rope = rope_settings(config)
        for settings in (rope, *rope.values()):
            if isinstance(settings, Mapping) and settings.get("rope_type") in ("dynamic", "longrope"):
                raise NotShareable(f"its {settings['rope_type']} position encoding changes with the row's length")

    @contextmanager
    def dispatching(self, phase: AttentionBackend, *, own_masks: bool = False) -> Iterator[None]:
        """Route the forwards inside the block. `own_masks` lets the model build its masks, for its own attention."""

        def again(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._route(phase, masks):
                return layer(*args, **kwargs)

        def checkpoint(original: Callable[..., Any], layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(partial(again, layer), *args, **kwargs)

        masks: list[Any] | None = [] if own_masks else None
        with ExitStack() as stack:
            stack.enter_context(self._route(phase, masks))
            for module in self._modules.intersection(self._runner.checkpointed()):
                dispatching = partial(checkpoint, module._gradient_checkpointing_func)
                stack.enter_context(override_attr(module, "_gradient_checkpointing_func", dispatching))
            yield

    @contextmanager
    def _route(self, phase: AttentionBackend, masks: list[Any] | None) -> Iterator[None]:
        with _lock, ExitStack() as stack:
            if not any(config._attn_implementation == NAME for config in self._configs):
                for config in self._configs:
                    route = _Route(phase, config._attn_implementation, masks)
                    stack.enter_context(override_attr(config, "_fastmm_route", route))
                    stack.enter_context(override_attr(config, "_attn_implementation_internal", NAME))
                for layer in self._recurrent:
                    forward = partial(_recur, layer.module.forward, layer, phase)
                    stack.enter_context(override_attr(layer.module, "forward", forward))
            yield


@dataclass(frozen=True)
class _Route:
    phase: AttentionBackend
    implementation: str  # the model's own
    masks: list[Any] | None  # the long masks that the model has asked for, unbuilt; None if the phase does its own


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    route = layer.config._fastmm_route
    if key.shape[2] != query.shape[2]:
        raise NotShareable("it attends to media through cross-attention")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in ("s_aux", *_HARMLESS):
            raise NotShareable(f"its attention takes `{name}`")
    params = AttentionParams(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        **(_from_token(attention_mask, route, query.device) if _is_token(attention_mask) else {}),
        softcap=None if route.implementation in ("sdpa", "xformers") else options.get("softcap"),
        sinks=options.get("s_aux"),
        dropout=options.get("dropout", 0.0),
    )
    output = route.phase.attend(layer, query, key, value, params)
    if output is not None:
        return output.transpose(1, 2).contiguous(), None
    eager = getattr(inspect.getmodule(type(layer)), "eager_attention_forward", None)
    own = AttentionInterface().get(route.implementation, eager)
    with override_attr(layer.config, "_attn_implementation_internal", route.implementation):
        return own(layer, query, key, value, attention_mask, **options)


def _mask(config: Any, **options: Any) -> Any:
    """A real mask only for a short prompt. Otherwise an empty token, whose shape is `(0, 1, number, window)`.

    The model hands each layer the mask that is meant for it, so the token tells attention which one that is.
    """
    route = config._fastmm_route
    if route.masks is None:
        return torch.empty(0, 1, 0, options.get("local_size") or 0, dtype=torch.bool)
    if query_count(options) > QUERY_BLOCK and route.implementation in ("sdpa", "eager", "xformers"):
        route.masks.append(options)
        return torch.empty(0, 1, len(route.masks), 0, dtype=torch.bool)
    own = AttentionMaskInterface().get(route.implementation)
    return None if own is None else own(config=config, **options)


def _is_token(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 4 and len(mask) == 0


def _from_token(token: Tensor, route: _Route, device: torch.device) -> dict[str, Any]:
    if route.masks is None:
        return {"window": token.shape[3] or None}
    options = route.masks[token.shape[2] - 1]
    if options["mask_function"] is causal_mask_function:
        return {"causal": True}

    def visible(start: int, end: int) -> Tensor:
        block = {**query_range(options, start, end), "allow_is_causal_skip": False}
        return sdpa_mask(**{**options, **block, "allow_is_bidirectional_skip": False})[0, 0].to(device)

    return {"visible": visible}


def _recur(
    forward: Callable[..., Tensor],
    layer: RecurrentLayer,
    phase: AttentionBackend,
    hidden_states: Tensor,
    **options: object,
) -> Tensor:
    return phase.recur(layer.module, partial(layer.run, forward, options), hidden_states)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
