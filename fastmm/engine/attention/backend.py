"""Routing a decoder's attention and recurrent layers to an `AttentionBackend`, in a forward and its recomputation.

A decoder's tokens meet in two kinds of layer: attention, and the recurrent layers of a hybrid model. Everything else
treats each token alone. So whoever controls those two can run a prompt and its completions separately. There are three
backends: one for prefill, one for decoding (`KVCache`), and one for the completion forward (`packed_forward`).

transformers' own cache object cannot do this: gradient checkpointing drops it, or appends to it twice.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig
from transformers.masking_utils import causal_mask_function, sdpa_mask

from fastmm.engine.attention.recurrent import RecurrentForward, RecurrentLayer, recurrent_layers
from fastmm.engine.attention.tiles import dense_mlps, tiled_mlp, tiled_recurrence
from fastmm.engine.types import NotShareable
from fastmm.kernels.decode_attention import SoftmaxParams
from fastmm.models.layers.gradient_checkpointing import CheckpointedLayers
from fastmm.models.structure import ModelStructure
from fastmm.utils.hf_compat import MaskOptions, query_count, query_range, rope_settings
from fastmm.utils.patching import temporarily
from fastmm.utils.scoped import override_attr

NAME = "fastmm"  # of the attention implementation that transformers is given while a backend is in use
QUERY_BLOCK = 1024  # masks are built for this many queries at a time, so none grows with the square of the length
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "moe", "mlp", "hybrid"}
_KNOWN_TENSOR_OPTIONS = ("s_aux", "position_ids", "cache_position")  # the sinks, and two that attention does not use
_WITHOUT_SOFTCAP = ("sdpa", "xformers")  # these implementations ignore a soft cap, so the backends must too
_lock = threading.RLock()  # a model split over GPUs is recomputed by one thread for each

BlockMask = Callable[[int, int], Tensor]  # the `(queries, all keys)` mask for the queries from `start` to `end`
# Who builds the attention mask. For text it is the "backend". Media tokens may see later ones, so the model builds the
# mask of a "prompt". For a "segment" the model masks that segment's tokens, and the backend adds the earlier ones.
Masks = Literal["backend", "prompt", "segment"]


@dataclass(frozen=True)
class AttentionParams(SoftmaxParams):
    """All that an attention layer passes to a backend besides its tensors."""

    dropout: float = 0.0
    visible: BlockMask | None = None  # set in a long prompt or a segment whose mask is more than causal
    has_own_mask: bool = False  # the model has built a mask, which only its own attention can apply

    @property
    def fits_sdpa(self) -> bool:
        """Whether PyTorch's `scaled_dot_product_attention` can compute it."""
        return self.softcap is None and self.sinks is None


class AttentionBackend(Protocol):
    """What the layers that mix tokens do during one kind of forward."""

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor | None:
        """Compute attention, with `(rows, heads, tokens, width)` in and out. None asks for the model's own."""

    def recur(self, layer: nn.Module, forward: RecurrentForward, hidden: Tensor) -> Tensor:
        """Run a recurrent layer through `forward`, with `(rows, tokens, width)` in and out."""


class AttentionDispatcher:
    """Sends a decoder's attention and recurrent layers to a backend, for the length of a `with` block."""

    def __init__(self, structure: ModelStructure) -> None:
        self._model, self._decoder = structure.model, structure.decoder
        self._text_config = structure.text_config
        self._configs = _decoder_configs(structure)
        self._recurrent = recurrent_layers(structure.decoder_modules)
        self._embeddings = structure.base.get_input_embeddings()
        self._mlps = dense_mlps(structure.decoder_modules)
        self._last_mlp: Any = getattr(getattr(structure.decoder, "layers", [None])[-1], "mlp", None)
        self._checkpointed = CheckpointedLayers(structure.decoder_modules)
        self._windows: dict[nn.Module, int | None] = {}

    def require_shareable(self) -> None:
        """Raise `NotShareable` for features that the parity check would miss: they act only on long or special rows."""
        for config in getattr(self._model, "peft_config", {}).values():
            if getattr(config, "alora_invocation_tokens", None):
                raise NotShareable("its adapter is switched on by tokens in the prompt (aLoRA)")
        unknown = set(getattr(self._text_config, "layer_types", None) or ()) - _LAYER_TYPES
        if unknown:
            raise NotShareable(f"it has layers of type {', '.join(sorted(unknown))}")
        rope = rope_settings(self._text_config)
        for settings in (rope, *rope.values()):  # some models have settings for each type of layer
            if isinstance(settings, Mapping) and settings.get("rope_type") in ("dynamic", "longrope"):
                raise NotShareable(f"its {settings['rope_type']} position encoding changes with the row's length")

    @contextmanager
    def dispatching(
        self, backend: AttentionBackend, *, masks: Masks = "backend", last_token_only: bool = False, tiles: bool = False
    ) -> Iterator[None]:
        """Use `backend` for the forwards inside the block, and again when the backward recomputes their layers.

        `last_token_only` says that no other token's final state is used, so the last layer's MLP can skip those.
        `tiles` says that the row is long enough for its MLPs to run in tiles.
        """
        install = partial(self._installed, backend, masks, last_token_only, tiles, [])
        with install(), self._checkpointed.running_in(install), ExitStack() as stack:
            if torch.is_grad_enabled() and any(
                weight.requires_grad for mlp in self._mlps for weight in mlp.parameters()
            ):
                stack.enter_context(self._embeddings.register_forward_hook(_without_needless_gradient))
            yield

    @contextmanager
    def _installed(
        self,
        backend: AttentionBackend,
        masks: Masks,
        last_token_only: bool,
        tiles: bool,
        unbuilt_masks: list[MaskOptions],
    ) -> Iterator[None]:
        with _lock, ExitStack() as stack:
            is_installed = any(config._attn_implementation == NAME for config in self._configs)
            if not is_installed:
                stack.enter_context(temporarily(AttentionInterface._global_mapping, NAME, _attention))
                stack.enter_context(temporarily(AttentionMaskInterface._global_mapping, NAME, _mask))
                for config in self._configs:
                    dispatch = _Dispatch(backend, config._attn_implementation, masks, unbuilt_masks, self._windows)
                    stack.enter_context(override_attr(config, "_fastmm_dispatch", dispatch))
                    stack.enter_context(override_attr(config, "_attn_implementation_internal", NAME))
                if hasattr(self._decoder, "_update_linear_attn_mask"):  # it waits for the GPU, to find no padding
                    stack.enter_context(override_attr(self._decoder, "_update_linear_attn_mask", lambda *_, **__: None))
                for layer in self._recurrent:
                    forward = partial(_recur, layer.module.forward, layer, backend)
                    stack.enter_context(override_attr(layer.module, "forward", forward))
                for mlp in self._mlps if tiles else ():
                    stack.enter_context(override_attr(mlp, "forward", partial(tiled_mlp, mlp.forward)))
                if last_token_only and hasattr(self._last_mlp, "down_proj"):
                    shortcut = partial(_on_last_token, self._last_mlp.forward)
                    stack.enter_context(override_attr(self._last_mlp, "forward", shortcut))
            yield


@dataclass(frozen=True)
class _Dispatch:
    """What `_attention` and `_mask` need. It travels on the config, which transformers hands to both."""

    backend: AttentionBackend
    implementation: str  # the model's own
    masks: Masks
    unbuilt_masks: list[MaskOptions]  # the arguments of each mask that will be built a block at a time
    windows: dict[nn.Module, int | None]  # from the masks for text, since a mask for media may not state its window


def _decoder_configs(structure: ModelStructure) -> list[PretrainedConfig]:
    """List each config object from which a part of the decoder reads its attention implementation."""
    configs = {id(structure.text_config): structure.text_config}
    for module in structure.decoder_modules:
        config = vars(module).get("config")
        if config is not None:
            configs[id(config)] = config
    return list(configs.values())


def _attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """The attention function that transformers calls."""
    config: PretrainedConfig = layer.config
    dispatch: _Dispatch = config._fastmm_dispatch
    if key.shape[2] != query.shape[2]:
        raise NotShareable("it attends to media through cross-attention")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _KNOWN_TENSOR_OPTIONS:
            raise NotShareable(f"its attention takes `{name}`")
    params = AttentionParams(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        softcap=None if dispatch.implementation in _WITHOUT_SOFTCAP else options.get("softcap"),
        sinks=options.get("s_aux"),
        dropout=options.get("dropout", 0.0),
        **_mask_params(layer, attention_mask, dispatch, query.device),
    )
    output = dispatch.backend.attend(layer, query, key, value, params)
    if output is not None:
        return output.transpose(1, 2).contiguous(), None

    eager = getattr(inspect.getmodule(type(layer)), "eager_attention_forward", None)
    own_attention = AttentionInterface().get(dispatch.implementation, eager)
    with override_attr(config, "_attn_implementation_internal", dispatch.implementation):
        return own_attention(layer, query, key, value, attention_mask, **options)


def _mask(config: PretrainedConfig, **options: Any) -> object:
    """The mask function that transformers calls. Only a short prompt gets a real mask.

    Anything else gets an empty placeholder of shape `(0, 1, number of the unbuilt mask, window)`. The model hands
    each layer the mask that is meant for it, so the placeholder tells `_attention` which one that is.
    """
    dispatch: _Dispatch = config._fastmm_dispatch
    takes_masks = dispatch.implementation in ("sdpa", "eager", "xformers")  # flash attention is only ever causal
    if dispatch.masks == "prompt" and not (takes_masks and query_count(options) > QUERY_BLOCK):
        own_mask = AttentionMaskInterface().get(dispatch.implementation)
        return None if own_mask is None else own_mask(config=config, **options)
    number = 0
    if dispatch.masks != "backend" and takes_masks and options["mask_function"] is not causal_mask_function:
        dispatch.unbuilt_masks.append(options)
        number = len(dispatch.unbuilt_masks)
    return torch.empty(0, 1, number, options.get("local_size") or 0, dtype=torch.bool)


def _mask_params(layer: nn.Module, mask: object, dispatch: _Dispatch, device: torch.device) -> dict[str, Any]:
    """Return the fields of `AttentionParams` that a mask from `_mask` stands for."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or len(mask) > 0:
        return {"has_own_mask": True}
    number, window = mask.shape[2:]
    if dispatch.masks == "backend":
        dispatch.windows[layer] = window or None
    visible = partial(_mask_block, dispatch.unbuilt_masks[number - 1], device) if number else None
    return {"window": dispatch.windows.get(layer, window or None), "visible": visible}


def _mask_block(options: MaskOptions, device: torch.device, start: int, end: int) -> Tensor:
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask = sdpa_mask(**{**options, **query_range(options, start, end), **never_skip})
    return mask[0, 0].to(device)


def _without_needless_gradient(embeddings: nn.Module, args: object, output: Tensor) -> Tensor:
    """Undo transformers' hook for reentrant checkpointing, with which the graph holds `output` and its gradient."""
    return output.detach() if output.is_leaf else output


def _on_last_token(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return pad(forward(hidden[:, -1:]), (0, 0, hidden.shape[1] - 1, 0))


def _recur(
    forward: Callable[..., Tensor],
    layer: RecurrentLayer,
    backend: AttentionBackend,
    hidden_states: Tensor,
    **options: object,
) -> Tensor:
    """The replacement for a recurrent layer's `forward`."""
    return backend.recur(layer.module, partial(tiled_recurrence, partial(layer.run, forward, options)), hidden_states)
