"""Computing several projections of one input, such as attention's q, k and v, as one matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from fastmm.models.layers.linear import LinearLayer

# The names of sibling layers that take the same input: in attention, in a gated delta net, and in a gated MLP.
ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
DELTA_NET_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
GATE_AND_UP = ("gate_proj", "up_proj")
MIXER_INPUTS = (ATTENTION_INPUTS, DELTA_NET_INPUTS)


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
        """Say whether an earlier call has computed this layer's output for this very input."""
        return index in self._waiting and self._waiting[index][0] is x

    def clear(self) -> None:
        """Drop the outputs that no layer has taken."""
        self._waiting = {}


def find_stack(layers: Mapping[str, LinearLayer], names: Sequence[str]) -> list[LinearLayer]:
    """Return the layers of these names if all are there and take inputs of one width, and otherwise an empty list."""
    if not layers.keys() >= set(names):
        return []
    stack = [layers[name] for name in names]
    widths = {layer.in_features for layer in stack}
    if len(widths) > 1:
        return []
    return stack
