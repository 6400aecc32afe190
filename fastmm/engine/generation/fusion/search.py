"""Finding the modules of a decoder that a fused module can replace, by what they compute and not by their family.

One unfused decode step records each module's arguments. Each module is then compared with its fused version
(`probe.py`), and finally the fused step with the unfused one. A module that does not match keeps its own code.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import OutOfMemoryError, Tensor, nn

from fastmm.engine.generation.cuda_graph import restoring
from fastmm.engine.generation.fusion.decode_weights import DecodeWeights, one_by_one
from fastmm.engine.generation.fusion.modules import (
    FusedAttention,
    FusedDeltaNet,
    FusedLayer,
    FusedMLP,
    FusedNorm,
    Resources,
)
from fastmm.engine.generation.fusion.probe import Call, FusionProbe, agree
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.types import MODEL_ERRORS
from fastmm.kernels.autotune import is_close
from fastmm.models.devices import is_on_one_device
from fastmm.models.layers.norms import as_rms_norm
from fastmm.models.layers.projections import gated_activation
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import Override, override_attrs

Builder = Callable[[Resources], Any]  # makes a fused module


class Fusions:
    """The fused modules of one model. The search runs again when a module, its hooks or its `forward` change."""

    def __init__(self, runner: ModelRunner) -> None:
        self.builders: dict[nn.Module, Builder] = {}
        self._runner = runner
        self._searched: object = None  # the modules and customizations for which `builders` hold

    def overrides(self, weights: DecodeWeights, cache: KVCache, tokens: Tensor) -> list[Override]:
        """List the attributes that make a step use `weights` and the fused modules. `cache` is ready for `tokens`."""
        decoder = self._runner.structure.decoder
        tree = [(module, customizations(module)) for module in decoder.modules()]
        if tree != self._searched:
            self.builders, self._searched = {}, None
            if self._find(weights, cache, tokens):
                self._searched = tree
        return self._overrides(weights, cache)

    def _overrides(self, weights: DecodeWeights, cache: KVCache) -> list[Override]:
        resources = Resources(weights.product, cache)
        fused = [(module, "forward", build(resources)) for module, build in self.builders.items()]
        return [*weights.overrides(), *fused]

    def _find(self, weights: DecodeWeights, cache: KVCache, tokens: Tensor) -> bool:
        """Set `builders`. Return False if this step cannot show what matches, so that a later call searches again."""
        decoder = self._runner.structure.decoder
        with _recording_calls(decoder) as calls:
            expected = self._trial_step(weights, cache, tokens)
        if not expected.isfinite().all():  # the sampler reports that
            return False
        probe = FusionProbe(cache)
        with self._runner.dispatcher.dispatching(probe):
            self.builders = _search(decoder, calls, probe)
        problem = "they differ from the model's own"
        try:
            if is_close(self._trial_step(weights, cache, tokens), expected, self._runner.tolerance):
                return True
        except MODEL_ERRORS as error:
            if isinstance(error, OutOfMemoryError):
                raise
            problem = f"they fail ({type(error).__name__}: {error})"
        warn_once(f"Decoding runs without fused modules, which is slower: {problem}.")
        self.builders = {}
        return True

    def _trial_step(self, weights: DecodeWeights, cache: KVCache, tokens: Tensor) -> Tensor:
        """Return a step's hidden states, and undo the step."""
        overrides = self._overrides(weights, cache)
        with restoring(cache.state()), self._runner.dispatcher.dispatching(cache), override_attrs(overrides):
            return cache.step(tokens)[1]


def customizations(module: nn.Module) -> object:
    """Return what a user may have attached to a module to change its result: a `forward` of its own, and hooks."""
    return vars(module).get("forward"), _user_hooks(module)


def _user_hooks(module: nn.Module) -> tuple[Callable[..., object], ...]:
    """List a module's forward hooks, but for fastmm's and transformers' own, which leave a decoding step alone."""
    hooks = []
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not home.startswith(("fastmm.", "transformers.")):
            hooks.append(hook)
    return tuple(hooks)


def _search(module: nn.Module, calls: dict[nn.Module, Call], probe: FusionProbe) -> dict[nn.Module, Builder]:
    """Return the largest fused modules within `module`."""
    within: dict[nn.Module, Builder] = {}
    if not hasattr(module, "in_features"):
        for child in module.children():
            within |= _search(child, calls, probe)
    is_hooked = any(_user_hooks(part) for part in module.modules() if part is not module)
    if module in calls and not is_hooked and is_on_one_device(module):
        with suppress(*MODEL_ERRORS):
            builder = _match(module, within, calls[module], probe)
            if builder is not None:
                return {module: builder}
    return within


def _match(module: nn.Module, within: dict[nn.Module, Builder], call: Call, probe: FusionProbe) -> Builder | None:
    """Return the fused module that the names of a module's children suggest, if the probe finds it equivalent."""
    if len(call.args) == 1 and not call.kwargs:
        if as_rms_norm(module) is not None:
            return lambda _: FusedNorm(module)
        activation = gated_activation(module)
        return None if activation is None else partial(FusedMLP, module, activation)

    mixer: Any = getattr(module, "self_attn", getattr(module, "linear_attn", None))
    mlp: Any = getattr(module, "mlp", None)
    is_layer = mixer in within and mlp in within
    if not (is_layer or hasattr(module, "q_proj") or hasattr(module, "in_proj_qkv")):
        return None
    with probe.with_random_weights(module):
        expected = probe.run(module.forward, call)
        builder: Builder = partial(FusedDeltaNet, module)
        if is_layer:
            returns_tuple = any(part is None for part in expected)
            builder = partial(_layer, module, within[mixer], within[mlp], returns_tuple)
        elif probe.softmax is not None and hasattr(module, "q_proj"):
            builder = partial(FusedAttention, module, probe.softmax)
        found = probe.run(builder(Resources(one_by_one, probe)), call)
    return builder if agree(found, expected) else None


def _layer(module: nn.Module, mixer: Builder, mlp: Builder, returns_tuple: bool, resources: Resources) -> FusedLayer:
    return FusedLayer(module, mixer(resources), mlp(resources), returns_tuple)


@contextmanager
def _recording_calls(decoder: nn.Module) -> Iterator[dict[nn.Module, Call]]:
    calls: dict[nn.Module, Call] = {}

    def record(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        calls[module] = Call(args, dict(kwargs))

    with ExitStack() as stack:
        for module in decoder.modules():
            if not hasattr(module, "in_features"):
                stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield calls
