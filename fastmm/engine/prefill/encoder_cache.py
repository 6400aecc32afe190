"""The encoder cache: a frozen encoder runs once for a medium, for generation, the reference and the policy together.

Its output is kept on the `Prompt` for the step, and in a `HostCache` for any other prompt that has the same medium.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import wraps

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from fastmm.engine.prefill.encoder_calls import EncoderCall, can_join, joined
from fastmm.engine.prefill.host_cache import HostCache, fingerprint, flatten, unflatten
from fastmm.media import MEDIA
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.utils.scoped import in_eval_mode, override_attr, override_attrs

CachedMethod = tuple[nn.Module, str]  # a method whose result depends on the prompt's media alone
_ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class EncoderCache:
    """Keeps what the frozen part of a model makes of each prompt's media.

    With `includes_trainable`, every part counts as frozen. Such a cache is only for passes without gradients.
    """

    def __init__(self, structure: ModelStructure, includes_trainable: bool = False) -> None:
        self._includes_trainable = includes_trainable
        self._structure = structure
        self._owner = self  # models with the same encoders have the same owner, and share results
        self._host_cache = HostCache()
        self._made_with: bytes | None = None  # the fingerprint of the weights behind the results, once there are any
        self.generation = 0  # the number of times that the results were dropped
        self._methods: list[CachedMethod] = []
        self._unjoinable: set[str] = set()  # the methods whose results for single media could not be joined
        self.refresh()

    @property
    def is_active(self) -> bool:
        """Whether the model has an encoder that this caches."""
        return bool(self._methods)

    def refresh(self) -> None:
        """Find the frozen parts again, and drop their results if their weights have changed."""
        if self._made_with is not None and self._made_with != self._fingerprint():
            self.clear()

        self._owner = self
        self._methods = self._feature_methods() if all(map(self._is_cached, self._parts())) else []
        if not self._methods:
            self._methods = [(encoder, "forward") for encoder in self._structure.encoders if self._is_cached(encoder)]

    def clear(self) -> None:
        self._host_cache = HostCache()
        self._made_with = None
        self.generation += 1

    def share_with(self, policy: "EncoderCache") -> None:
        """Let a reference model or a teacher use the policy's results, if its encoders have the same weights."""
        self._owner = self
        self._methods = []
        own_modules = dict(self._structure.base.named_modules())
        policy_names = {module: name for name, module in policy._structure.base.named_modules()}
        for module in policy._parts():
            name = policy_names[module]
            if _is_frozen(module) and not (name in own_modules and _same_weights(own_modules[name], module)):
                return

        self._owner = policy._owner
        for module, method in policy._methods:
            self._methods.append((own_modules[policy_names[module]], method))

    def serving(self, prompt: Prompt) -> AbstractContextManager[None]:
        """For one forward of `prompt`, answer each call of a frozen encoder from the cache if it was made before."""
        calls = _CachedCalls(self._owner, prompt)
        methods = self._methods if prompt.media else []
        return override_attrs((module, name, calls.wrap(module, name)) for module, name in methods)

    @contextmanager
    def as_if_frozen(self, prompt: Prompt) -> Iterator[Prompt]:
        """Cache even an encoder that is being trained, for passes between which no weight changes.

        Its output is kept on the copy of `prompt` that this yields, and is gone with it. Only the first pass can
        have gradients.
        """
        if self._methods:
            yield prompt
            return
        with (
            override_attr(self, "_methods", self._feature_methods()),
            override_attr(self._owner, "fetch_or_compute", lambda call: call()),
        ):
            yield replace(prompt, encoded={})

    @torch.no_grad()
    def fetch_or_compute(self, call: EncoderCall) -> object:
        """Return the call's result, and encode only the media that are new. Each runs alone, whatever is beside it."""
        self._made_with = self._made_with or self._fingerprint()
        results = []
        for one in [call] if call.name in self._unjoinable else call.for_each_medium():
            key = (one.key, torch.is_autocast_enabled(self._structure.placement.input.type))
            result = self._host_cache.get(key)
            if result is None:
                with in_eval_mode(self._frozen_modules()):  # no dropout, and no drift in a batch norm's statistics
                    result = one.for_decoder()
                self._host_cache.put(key, result)
            results.append(result)
        if can_join(results):
            return joined(results)
        self._unjoinable.add(call.name)
        return self.fetch_or_compute(call)

    def _parts(self) -> list[nn.Module]:
        """List what an encoder's output may depend on. Some models embed image codes with the text embeddings."""
        return [*self._structure.media_modules.values(), self._structure.base.get_input_embeddings()]

    def _is_cached(self, part: nn.Module) -> bool:
        return self._includes_trainable or _is_frozen(part)

    def _frozen_modules(self) -> list[nn.Module]:
        parts = {*self._structure.media_modules.values(), *self._structure.encoders}
        return list({module for part in parts if self._is_cached(part) for module in part.modules() if module.training})

    def _fingerprint(self) -> bytes:
        """Hash the weights that results depend on, the buffers beside them, and the adapters' switches."""
        tensors: list[Tensor] = []
        switches = []
        for part in self._parts():
            weights = [weight for weight in part.parameters() if self._includes_trainable or not weight.requires_grad]
            if weights:
                tensors += [*weights, *part.buffers()]
            if self._includes_trainable:
                switches += [[getattr(layer, name, None) for name in _ADAPTER_SWITCHES] for layer in _adapters(part)]
        return fingerprint(tensors) + repr(switches).encode()

    def _feature_methods(self) -> list[CachedMethod]:
        """Find `get_image_features` and its like, which cover an encoder together with its projector."""
        modules = (self._structure.base, *self._structure.base.children())
        names = [f"get_{kind}_features" for kind in MEDIA]
        return [(module, name) for module in modules for name in names if hasattr(module, name)]


class _CachedCalls:
    """The encoder calls of one forward. A call is known by its method, its input's shape, and its turn among those."""

    def __init__(self, cache: EncoderCache, prompt: Prompt) -> None:
        self._cache = cache
        self._prompt = prompt
        self._counts: Counter[Hashable] = Counter()
        self._is_computing = False

    def wrap(self, module: nn.Module, name: str) -> Callable[..., object]:
        method = getattr(module, name)
        if name == "forward":
            name = f"{type(module).__name__}.forward"

        @wraps(method)
        def cached(*args: object, **kwargs: object) -> object:
            if self._is_computing:  # one cached method calls another, and the outer result covers both
                return method(*args, **kwargs)
            positional = dict(zip(inspect.signature(method).parameters, args, strict=False))
            return self._result(EncoderCall(name, method, positional | kwargs))

        return cached

    def _result(self, call: EncoderCall) -> object:
        shapes = (value.shape for value in call.arguments.values() if isinstance(value, Tensor))
        site = (call.name, next(shapes, None))
        self._counts[site] += 1
        key = (self._cache, self._cache.generation, site, self._counts[site])
        if key not in self._prompt.encoded:
            self._is_computing = True
            self._prompt.encoded[key] = self._cache.fetch_or_compute(call)
            self._is_computing = False
        result = self._prompt.encoded[key]
        if call.name.endswith(".forward"):  # the model may go on to change it in place, as Gemma 3n does
            leaves, layout = flatten(result)
            return unflatten([leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)
        if isinstance(result, dict):  # a `ModelOutput`, whose fields the model may go on to replace
            return copy.copy(result)
        return result


def _adapters(part: nn.Module) -> list[nn.Module]:
    return [module for module in part.modules() if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))]


def _is_frozen(part: nn.Module) -> bool:
    """Whether a part has no trainable weight and no adapter. An adapter can be switched off with no weight changed."""
    return not any(weight.requires_grad for weight in part.parameters()) and not _adapters(part)


def _same_weights(left: nn.Module, right: nn.Module) -> bool:
    left_weights = left.state_dict()
    right_weights = right.state_dict()
    if left_weights.keys() != right_weights.keys():
        return False
    for name, weight in left_weights.items():
        other = right_weights[name]
        if weight.dtype != other.dtype or weight.device != other.device or not torch.equal(weight, other):
            return False
    return True
