"""Running a recurrent layer, such as Qwen3.5's gated delta net, from the state that a prompt left behind.

A recurrent layer mixes tokens in up to two places: a short causal convolution, whose state is its last few inputs, and
a recurrence, whose state is a matrix for each head. Layers offer one of two ways to reach those states:

- Most take a cache, and can continue from it by any number of tokens. They are given a `StateCache`.
- The layers of early transformers 5 continue from a cache by one token only, and overwrite it in place. They are run
  with no cache, while their convolution and their recurrence are wrapped to read and write the `StateCache`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.engine.types import NotShareable
from fastmm.models.layers.delta_net import DeltaRule
from fastmm.utils.scoped import Override, override_attrs

# The names of a layer's cache argument. The decoder's call shows which one applies. The signature cannot: a decorator
# may hide it, and a layer accepts any keyword.
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values", "past_key_value")


@dataclass(frozen=True)
class StateCache:
    """A substitute for transformers' cache that changes no tensor in place, so that gradients pass through it.

    It serves one layer, so every `layer_idx` is ignored.
    """

    before: Mapping[str, Tensor]  # empty at the start of a sequence
    after: MutableMapping[str, Tensor]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Return no state. The layer would update one in place, and without one it calls `update_conv_state`."""

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: object
    ) -> Tensor:
        """Put the inputs that came before in front of `(rows, channels, tokens)`, and keep the last ones."""
        name = f"convolution {state_idx}"
        if name in self.before:
            inputs = torch.cat([self.before[name].to(inputs.dtype), inputs], 2)
        self.after[name] = pad(inputs, (conv_kernel_size - inputs.shape[2], 0))  # negative padding crops
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the state to start from, or None at the start of a sequence."""
        return self.before.get(f"recurrence {state_idx}")

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        """Keep the state after the last token."""
        self.after[f"recurrence {state_idx}"] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """Ask for no intermediate states, which only speculative decoding needs."""
        return 0

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        """Whether the layer continues a sequence."""
        return bool(self.before)

    @property
    def layers(self) -> Mapping[int, "_CacheLayer"]:
        """The states, for a layer that reads `cache.layers[layer_idx]` in place of calling the getters."""
        layer = _CacheLayer((self.get_recurrent_state(0),))
        return defaultdict(lambda: layer)


RecurrentForward = Callable[[Tensor, StateCache], Tensor]  # a recurrent layer, on a batch and from given states


@dataclass(frozen=True)
class _CacheLayer:
    recurrent_states: tuple[Tensor | None, ...]
    record_past: bool = True  # makes the layer call `update_conv_state`, and not update its state in place


class RecurrentLayer:
    """A recurrent layer of a decoder, and the way in which it takes its states."""

    def __init__(self, module: nn.Module, convolution: nn.Conv1d) -> None:
        self.module = module
        self._convolution = convolution
        self._has_delta_rule = hasattr(module, "chunk_gated_delta_rule")
        # A state-space layer also has a `slow_forward`, but it has parameters of its own for its recurrence.
        self._only_convolves = hasattr(module, "slow_forward") and not list(module.parameters(recurse=False))

    def run(
        self, forward: Callable[..., Tensor], options: Mapping[str, object], hidden: Tensor, states: StateCache
    ) -> Tensor:
        """Call the layer's own `forward` on `(rows, tokens, width)`, starting from `states` and updating them."""
        options = {**options, "attention_mask": None}  # nothing is padded
        if self._has_delta_rule or self._only_convolves:
            with override_attrs(self._carrying(states)):
                return forward(hidden, **options)
        for name in _CACHE_ARGUMENTS:
            if name in options:
                return forward(hidden, **{**options, name: states})
        raise NotShareable(f"its {type(self.module).__name__} layers are given no cache")

    def _carrying(self, states: StateCache) -> list[Override]:
        """List the attributes that make a layer that runs without a cache continue from `states`."""
        module = self.module
        convolve = partial(_convolve, self._convolution.forward, self._convolution.kernel_size[0], states)
        convolution = (self._convolution, "forward", convolve)
        # The causal-conv1d package would go around the convolution module, so it is switched off.
        if not self._has_delta_rule:
            return [convolution, (inspect.getmodule(type(module)), "is_fast_path_available", False)]
        chunked = cast(DeltaRule, module.chunk_gated_delta_rule)
        stepwise = cast(DeltaRule, module.recurrent_gated_delta_rule)
        rule = partial(_delta_rule, chunked, stepwise, states)
        return [convolution, (module, "chunk_gated_delta_rule", rule), (module, "causal_conv1d_fn", None)]


def recurrent_layers(modules: Iterable[nn.Module]) -> list[RecurrentLayer]:
    """Find the layers that mix tokens through a convolution, which every recurrent layer begins with."""
    layers = []
    for module in modules:
        convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
        if convolutions and hasattr(module, "layer_idx"):  # its index in the cache
            layers.append(RecurrentLayer(module, convolutions[0]))
    return layers


def _convolve(forward: Callable[[Tensor], Tensor], kernel_size: int, states: StateCache, inputs: Tensor) -> Tensor:
    """Convolve `(rows, channels, tokens)` after the inputs that came before, and drop the outputs of those."""
    extended = states.update_conv_state(inputs, 0, conv_kernel_size=kernel_size)
    earlier = extended.shape[2] - inputs.shape[2]
    return forward(extended)[:, :, earlier:]


def _delta_rule(
    chunked: DeltaRule, stepwise: DeltaRule, states: StateCache, query: Tensor, *args: Tensor, **options: object
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule on a `(rows, tokens, heads, width)` query, from the state that came before."""
    initial_state = states.get_recurrent_state(0)
    rule = chunked
    if initial_state is not None and query.shape[1] == 1:
        rule = stepwise
        options.pop("cu_seqlens", None)  # only the chunked rule takes packed rows, and these are not packed
    options.update(initial_state=initial_state, output_final_state=True)
    output, final_state = rule(query, *args, **options)
    return output, states.update_recurrent_state(final_state, 0)
