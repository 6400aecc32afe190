"""Fused versions of a decoder's common modules, for one token in each row. `search.py` finds where each applies.

Each is built from the module that it replaces, and raises `Mismatch` if that lacks a part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.engine.generation.fusion.decode_weights import Product
from fastmm.engine.generation.kv_cache import DecodeBackend
from fastmm.kernels.decode_attention import Rotation, SoftmaxParams
from fastmm.kernels.delta_rule import DeltaWeights, convolution_step, delta_step
from fastmm.kernels.layer_ops import Norm, add_rms_norm, gate, rms_norm, scaled_gate
from fastmm.models.layers.linear import LinearLayer, biases
from fastmm.models.layers.norms import as_rms_norm, norm_epsilon
from fastmm.models.layers.projections import ATTENTION_INPUTS, DELTA_NET_INPUTS, GATE_AND_UP
from fastmm.models.layers.wide import is_wide, norm_dtype

Angles = tuple[Tensor, Tensor]  # the rotary embedding's cos and sin: (rows, 1, width), or (axes, rows, 1, width)


class Mismatch(LookupError):
    """A module is not of the kind that a fused one replaces."""


@dataclass(frozen=True)
class Resources:
    """The weights and the KV cache that fused modules compute with."""

    product: Callable[[Sequence[LinearLayer], bool], Product]  # takes the layers, and whether it is wide
    cache: DecodeBackend

    def project(self, module: nn.Module, *names: str) -> Product:
        """Return the stacked product of a module's children."""
        layers = [module.get_submodule(name) for name in names]
        return self.product(layers, all(map(is_wide, layers)))


class FusedNorm:
    """An RMS norm of the residual stream. An fp16 model keeps that stream in fp32, and its norms return fp16."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._norm = _norm(module)
        self._narrow_norm = replace(self._norm, dtype=torch.float16)

    def for_input(self, x: Tensor) -> Norm:
        """Describe the norm to the kernels, with the dtype of its result for this input."""
        return self._norm if norm_dtype(self._module, x) == x.dtype else self._narrow_norm

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x.contiguous(), self.for_input(x))


class FusedMLP:
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, module: nn.Module, activation: str, resources: Resources) -> None:
        self._gate_and_up = resources.project(module, *GATE_AND_UP)
        self._down = resources.project(module, "down_proj")
        self._activation = activation
        down = module.get_submodule("down_proj")
        self._is_wide = is_wide(down)
        self._has_bias = bool(biases(down))
        self._down_of_scaled = resources.product([down], False)

    def __call__(self, x: Tensor) -> Tensor:
        output, scales = self._transform(x.reshape(-1, x.shape[-1]))
        return (output if scales is None else output * scales).view(*x.shape[:-1], -1)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """Add the output for `x` to `residual` in place. Both are `(rows, width)`."""
        output, scales = self._transform(x)
        return residual.add_(output) if scales is None else residual.addcmul_(output, scales)

    def _transform(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output, and in fp16 the scale that each of its rows has yet to be multiplied by."""
        gate_up = self._gate_and_up(x)
        if not (self._is_wide and gate_up.dtype == torch.float16):
            return self._down(gate(gate_up, self._activation)), None
        if self._has_bias:  # which must not be scaled, so the wide product does the scaling
            return self._down(gate(gate_up.float(), self._activation)), None
        gated, scales = scaled_gate(gate_up, self._activation)
        return self._down_of_scaled(gated), scales


class FusedAttention:
    """Rotary attention. Its heads may have norms, and its output a gate, as in Qwen3.5."""

    def __init__(self, module: Any, softmax: SoftmaxParams, resources: Resources) -> None:
        # Sinks may be recomputed in each call, and only the module's own code passes shared keys to later layers.
        if softmax.sinks is not None or hasattr(module, "is_kv_shared_layer"):
            raise Mismatch
        self._module = module
        self._softmax = softmax
        self._cache = resources.cache
        self._inputs = resources.project(module, *ATTENTION_INPUTS)
        self._output = resources.project(module, "o_proj")
        self._width = module.head_dim
        self._heads = [module.get_submodule(name).out_features // self._width for name in ATTENTION_INPUTS]
        self._is_gated = module.q_proj.out_features == 2 * module.o_proj.in_features
        self._norms: list[Norm] = []
        if isinstance(getattr(module, "q_norm", None), nn.Module):
            self._norms = [_norm(module.q_norm), _norm(module.k_norm)]
            if len({(norm.offset, norm.epsilon, len(norm.weight)) for norm in self._norms}) > 1:
                raise Mismatch

    def __call__(
        self, hidden_states: Tensor, *_: object, position_embeddings: Angles, **options: object
    ) -> tuple[Tensor, None]:
        return self.mix(hidden_states[:, 0], position_embeddings)[:, None], None

    def mix(self, x: Tensor, angles: Angles) -> Tensor:
        """Take and return `(rows, width)`."""
        rows = len(x)
        query, key, value = self._inputs(x).view(rows, -1, self._width).split_with_sizes(self._heads, 1)
        output_gate = None
        if self._is_gated:
            query, output_gate = query[:, 0::2], query[:, 1::2]
        cos, sin = angles
        if cos.ndim == 4:  # a sampled token has the same position on each axis of M-RoPE
            cos, sin = cos[0], sin[0]
        rotation = Rotation(cos[:, 0], sin[:, 0], *self._norms)
        heads = self._cache.attend_heads(self._module, query, key, value, self._softmax, rotation, output_gate)
        return self._output(heads.reshape(rows, -1))


class FusedDeltaNet:
    """A gated delta net."""

    def __init__(self, module: Any, resources: Resources) -> None:
        self._module = module
        self._cache = resources.cache
        self._inputs = resources.project(module, *DELTA_NET_INPUTS)
        self._output = resources.project(module, "out_proj")
        self._convolution = module.conv1d.weight[:, 0], module.conv1d.bias
        norm = Norm(module.norm.weight, 0.0, norm_epsilon(module.norm) or 0.0)
        self._weights = DeltaWeights(module.A_log, module.dt_bias, norm)

    def __call__(self, hidden_states: Tensor, **options: object) -> Tensor:
        return self.mix(hidden_states[:, 0])[:, None]

    def mix(self, x: Tensor, angles: Angles | None = None) -> Tensor:
        """Take and return `(rows, width)`."""
        states = self._cache.states(self._module)
        history = states["convolution 0"]
        projected = self._inputs(x)
        channels = history.shape[1]
        mixed = convolution_step(projected[:, :channels], history, *self._convolution)
        return self._output(delta_step(mixed, projected[:, channels:], states["recurrence 0"], self._weights))


class FusedLayer:
    """A pre-norm layer: a mixer and then an MLP, each after a norm and added to the residual."""

    def __init__(
        self, module: nn.Module, mixer: FusedAttention | FusedDeltaNet, mlp: FusedMLP, returns_tuple: bool
    ) -> None:
        self._first_norm = FusedNorm(module.get_submodule("input_layernorm"))
        self._second_norm = FusedNorm(module.get_submodule("post_attention_layernorm"))
        self._mixer = mixer
        self._mlp = mlp
        self._returns_tuple = returns_tuple

    def __call__(
        self, hidden_states: Tensor, *_: object, position_embeddings: Angles, **options: object
    ) -> Tensor | tuple[Tensor]:
        residual = hidden_states[:, 0].contiguous()
        mixed = self._mixer.mix(rms_norm(residual, self._first_norm.for_input(residual)), position_embeddings)
        residual, normalized = add_rms_norm(residual, mixed, self._second_norm.for_input(residual))
        output = self._mlp.add_to(residual, normalized)[:, None]
        return (output,) if self._returns_tuple else output


def _norm(module: nn.Module) -> Norm:
    norm = as_rms_norm(module)
    if norm is None:
        raise Mismatch
    return norm
