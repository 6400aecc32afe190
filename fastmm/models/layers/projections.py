"""Linear layers that share an input, such as attention's q, k and v or a gated MLP's gate and up.

This file finds them, and computes them as one matrix product.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.kernels.layer_ops import ACTIVATIONS
from fastmm.models.layers.linear import LinearLayer
from fastmm.utils.random_state import keeping_random_state
from fastmm.utils.scoped import Override, override_attrs

# The names of sibling layers that take the same input: in attention, in a gated delta net, and in a gated MLP.
ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
DELTA_NET_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
GATE_AND_UP = ("gate_proj", "up_proj")
MIXER_INPUTS = (ATTENTION_INPUTS, DELTA_NET_INPUTS)
MLP_LAYERS = (*GATE_AND_UP, "down_proj")


class StackedProjection(ABC):
    """Layers that the model calls one by one. The first call computes them all, and the others take their output.

    A subclass supplies the product: the LoRA kernel for training, and `DecodeWeights` for decoding.
    """

    def __init__(self, layers: Sequence[LinearLayer]) -> None:
        self.layers = layers
        self._sizes = [layer.out_features for layer in layers]
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by a layer's index: the input, and the layer's output

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor | None:
        """Return the outputs of all the layers side by side, or None if they cannot be computed together now."""

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        """Cut the result of `multiply` into each layer's output."""
        return stacked.split(self._sizes, -1)

    def output(self, index: int, x: Tensor) -> Tensor | None:
        """Return one layer's output, or None if `multiply` does."""
        if len(self._sizes) == 1:
            return self.multiply(x)
        if not self.has_output(index, x):
            stacked = self.multiply(x)
            if stacked is None:
                return None
            self._waiting = {layer: (x, output) for layer, output in enumerate(self.split(stacked))}
        return self._waiting.pop(index)[1]

    def has_output(self, index: int, x: Tensor) -> bool:
        """Whether an earlier call has computed this layer's output for this very input."""
        return index in self._waiting and self._waiting[index][0] is x

    def clear(self) -> None:
        """Drop the outputs that no layer has taken."""
        self._waiting = {}


def find_stack(layers: Mapping[str, LinearLayer], names: Sequence[str]) -> list[LinearLayer]:
    """Return the layers of these names if all are there and take inputs of one width, and otherwise an empty list."""
    if not layers.keys() >= set(names):
        return []
    stack = [layers[name] for name in names]
    return stack if len({layer.in_features for layer in stack}) == 1 else []


def gated_activation(mlp: nn.Module) -> str | None:
    """Return the activation's name if a probe shows that `mlp` is exactly `down(activation(gate(x)) * up(x))`."""
    layers: list[Any] = [mlp._modules.get(name) for name in MLP_LAYERS]
    gate, up, down = layers
    if not all(hasattr(layer, "in_features") for layer in layers) or down.weight.is_meta:
        return None
    device = down.weight.device
    gates = torch.linspace(-30, 30, down.in_features, device=device)[None, None] ** 3 / 900
    ups = 30 * gates.cos()
    overrides: list[Override] = [
        (gate, "forward", lambda x: gates * x.mean()),
        (up, "forward", lambda x: ups * x.mean()),
        (down, "forward", lambda x: x),
    ]
    overrides += [(module, "training", True) for module in mlp.modules()]  # so that dropout shows
    in_fp32 = torch.autocast(device.type, enabled=False)
    with override_attrs(overrides), torch.no_grad(), in_fp32, keeping_random_state():
        try:
            found = mlp.forward(torch.ones(1, 1, gate.in_features, device=device))
        except (RuntimeError, TypeError):  # it takes more arguments, or does more with its projections
            return None
    if not isinstance(found, Tensor) or found.shape != ups.shape:
        return None
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(found, activation(gates) * ups, rtol=1e-5, atol=1e-4):
            return name
    return None
