"""Comparing a module with a fused one, in fp32 and with random weights.

The real weights would hide too much: 16 bits blur a small difference, and a norm that is all ones may yet be trained.
So each linear layer is replaced by a cheap random map, and every other parameter by random numbers. The rows are
tiny, ordinary and large, which exposes an epsilon or a clamp, and their positions are large.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastmm.engine.generation.kv_cache import DecodeBackend
from fastmm.engine.types import LayerRecord
from fastmm.kernels.autotune import is_close, references_only
from fastmm.kernels.decode_attention import Rotation, SlotTable, SoftmaxParams, rotate_and_store
from fastmm.models.devices import HOST, device_of
from fastmm.utils.scoped import Override, override_attrs

SCALES = (1e-3, 1.0, 30.0)  # of the rows
POSITION = 1 << 20
TOLERANCE = 2e-3  # a convolution may run in TF32


@dataclass(frozen=True)
class Call:
    """The arguments that a module got in a decoding step."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class FusionProbe(DecodeBackend):
    """Runs modules on random rows, as their attention backend. `cache` gives the shapes of the recurrent states."""

    def __init__(self, cache: DecodeBackend) -> None:
        self.softmax: SoftmaxParams | None = None  # of the latest attention
        self._cache = cache
        self._device = HOST  # of the module that has random weights
        self._generator = torch.Generator()
        self._states: dict[nn.Module, LayerRecord] = {}

    @contextmanager
    def with_random_weights(self, module: nn.Module) -> Iterator[None]:
        """Give a module random weights for the length of the block."""
        self._device = device_of(module)
        self._generator.manual_seed(0)
        with (
            override_attrs(self._random_weights(module)),
            torch.autocast(self._device.type, enabled=False),
            references_only(),
        ):
            yield

    def run(self, forward: Callable[..., Any], call: Call) -> list[Tensor | None]:
        """Call `forward` on random arguments like `call`'s. Return its outputs, and then the recurrent states."""
        self._generator.manual_seed(1)
        self._states = {}
        args = map(self._randomized, call.args)
        output = forward(*args, **{name: self._randomized(value) for name, value in call.kwargs.items()})
        results = [*output, None] if isinstance(output, tuple) else [output]  # None marks a tuple
        for record in self._states.values():
            results.extend(record.values())
        return results

    def attend_heads(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        softmax: SoftmaxParams,
        rotation: Rotation | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Return a sum of the rotated heads, in which a change to any of them shows."""
        self.softmax = softmax
        keys, values = torch.empty_like(key)[:, :, None], torch.empty_like(value)[:, :, None]
        table = SlotTable(*key.new_zeros(4, len(key), dtype=torch.long))
        query = rotate_and_store(query, key, value, rotation, keys, values, table)
        shared = 0.7 * keys[:, :, 0] + 0.4 * values[:, :, 0]
        output = query + shared.repeat_interleave(query.shape[1] // key.shape[1], 1)
        return output if gate is None else output * gate.sigmoid()

    def states(self, layer: nn.Module) -> LayerRecord:
        """Return random states."""
        if layer not in self._states:
            real = self._cache.states(layer)
            self._states[layer] = {name: self._random(len(SCALES), *state.shape[1:]) for name, state in real.items()}
        return self._states[layer]

    def _random_weights(self, module: nn.Module) -> list[Override]:
        if isinstance(module, (nn.Linear, LoraLayer)):
            sources = torch.randint(module.in_features, (module.out_features,), generator=self._generator)
            gains = self._random(module.out_features)
            return [(module, "forward", partial(_sparse_map, sources.to(self._device), gains))]
        parameters = dict(module._parameters)
        for name, weight in module.named_parameters(recurse=False):
            parameters[name] = nn.Parameter(self._random(*weight.shape), requires_grad=False)
        overrides: list[Override] = [(module, "_parameters", parameters)]
        for child in module.children():
            overrides += self._random_weights(child)
        return overrides

    def _randomized(self, value: Any) -> Any:
        """Replace hidden states, angles and positions. A mask stays, since it stands for a window."""
        rows = len(SCALES)
        if isinstance(value, tuple) and all(isinstance(part, Tensor) and part.ndim >= 3 for part in value):
            return tuple(self._random(rows, *part.shape[-2:]).expand(*part.shape[:-3], -1, -1, -1) for part in value)
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point() and value.ndim == 3 and value.shape[2] > 1:
            return self._random(rows, *value.shape[1:]) * torch.tensor(SCALES, device=self._device).view(-1, 1, 1)
        if value.numel() and value.dtype != torch.bool:
            return value.new_full((*value.shape[:-2], rows, 1) if value.ndim > 1 else value.shape, POSITION)
        return value

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)


def agree(found: list[Tensor | None], expected: list[Tensor | None]) -> bool:
    """Whether two results of `FusionProbe.run` are the same in every row."""
    if [part is None for part in found] != [part is None for part in expected]:
        return False
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or theirs is None:
            continue
        if not all(is_close(own_row, their_row, TOLERANCE) for own_row, their_row in zip(ours, theirs, strict=True)):
            return False
    return True


def _sparse_map(sources: Tensor, gains: Tensor, x: Tensor) -> Tensor:
    return x.index_select(-1, sources) * gains
