"""Cross-layer key and value sharing, as in Gemma 3n, whose last layers reuse the keys and values of earlier ones.

Two things go wrong with it in training, and hooks on the decoder put both right:

- Older releases of transformers pass the shared tensors along inside the cache. Without one, the last layers silently
  use their own key and value weights, so the model that trains is not the model that generates. There, each forward
  gets a stand-in for the cache.
- A checkpointed layer's graph holds its arguments, among them the store of shared tensors, and those hold the graph.
  The garbage collector cannot see that cycle, so a forward that gets no backward would never be freed. The store is
  therefore emptied when the graph of the decoder's output goes.
"""

import inspect
from typing import Any

from torch import Tensor, nn

_STAND_IN = "fastmm_shared_kv"  # a keyword argument of the layers, so that their recomputation gets it too
_CACHE_ARGUMENTS = ("past_key_values", "past_key_value")
_STORE_ARGUMENT = "shared_kv_states"  # of the releases that share without a cache

Arguments = tuple[tuple[object, ...], dict[str, Any]]


def install_kv_sharing(decoder: nn.Module) -> None:
    """Hook a decoder if it shares keys and values between layers. It is safe to call again."""
    layers = [module for module in decoder.modules() if hasattr(module, "is_kv_shared_layer")]
    if hasattr(decoder, "fastmm_kv_sharing") or not any(layer.is_kv_shared_layer for layer in layers):
        return
    has_own_store = _STORE_ARGUMENT in inspect.signature(type(layers[0]).forward).parameters
    hooks = _DecoderHooks(has_own_store)
    vars(decoder)["fastmm_kv_sharing"] = hooks
    decoder.register_forward_pre_hook(hooks.before_decoder, with_kwargs=True)
    decoder.register_forward_hook(hooks.after_decoder)
    if has_own_store:
        layers[0].register_forward_pre_hook(hooks.note_store, with_kwargs=True)
    else:
        for layer in layers:
            layer.register_forward_pre_hook(_use_stand_in, with_kwargs=True)


class _StandInCache:
    """A cache with no past. It holds one forward's keys and values, under each name that layers read them by."""

    def __init__(self) -> None:
        self.shared_layers: dict[int, tuple[Tensor, Tensor]] = {}  # which the layers write themselves
        self.key_cache: dict[int, Tensor] = {}
        self.value_cache: dict[int, Tensor] = {}

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: object) -> tuple[Tensor, Tensor]:
        self.key_cache[layer_idx] = key
        self.value_cache[layer_idx] = value
        return key, value

    def clear(self) -> None:
        self.shared_layers.clear()
        self.key_cache.clear()
        self.value_cache.clear()


_Store = _StandInCache | dict[Any, Any]  # holds the shared keys and values of one forward


class _ClearedOnDelete:
    def __init__(self, store: _Store) -> None:
        self._store = store

    def __del__(self) -> None:
        self._store.clear()


class _DecoderHooks:
    """Finds or makes each forward's store, and ties its contents to the graph of the decoder's output."""

    def __init__(self, has_own_store: bool) -> None:
        self._has_own_store = has_own_store
        self._is_running = False  # False during the recomputation in a backward
        self._store: _Store | None = None

    def before_decoder(self, decoder: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> Arguments:
        self._is_running = True
        if self._has_own_store:
            return args, kwargs
        self._store = _StandInCache()
        return args, {**kwargs, _STAND_IN: self._store}

    def note_store(self, layer: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        if self._is_running:
            self._store = kwargs.get(_STORE_ARGUMENT)

    def after_decoder(self, decoder: nn.Module, args: object, output: tuple[Tensor, ...]) -> None:
        node: Any = output[0].grad_fn
        if node is not None and self._store is not None:
            node.metadata[_STAND_IN] = _ClearedOnDelete(self._store)
        self._is_running = False
        self._store = None


def _use_stand_in(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> Arguments:
    """Give an attention layer the stand-in, unless it has a real cache."""
    kwargs = dict(kwargs)
    stand_in = kwargs.pop(_STAND_IN, None)
    for name in _CACHE_ARGUMENTS:
        if name in kwargs and kwargs[name] is None:
            kwargs[name] = stand_in
    return args, kwargs
