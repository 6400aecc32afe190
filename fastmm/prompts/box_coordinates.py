"""The coordinates in which each family of models writes a box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastmm.media.sizes import Size

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# By the beginning of `config.model_type`.
_IN_SEEN_PIXELS = ("qwen2_5_vl", "qwen2_5_omni")
_IN_THOUSANDTHS = ("qwen2_vl", "qwen3_vl", "qwen3_5", "qwen3_omni", "glm4v", "glm46v", "internvl", "minicpmv")
_IN_THOUSANDTHS_Y_FIRST = ("gemma4",)


@dataclass(frozen=True)
class BoxCoordinates:
    """The width and height that the whole picture has in a model's boxes, and the order of the axes."""

    extent: tuple[float, float]
    y_first: bool = False

    @classmethod
    def of(cls, config: "PretrainedConfig", seen: Size | None) -> "BoxCoordinates | None":
        """The family's coordinates for a picture that the processor scales to `seen`. None means its own pixels."""
        if config.model_type.startswith(_IN_SEEN_PIXELS):
            return cls(seen) if seen else None
        if config.model_type.startswith(_IN_THOUSANDTHS):
            return cls((1000, 1000))
        if config.model_type.startswith(_IN_THOUSANDTHS_Y_FIRST):
            return cls((1000, 1000), y_first=True)
        return None

    def to_pixels(self, values: Sequence[float], size: Size) -> list[float]:
        """Return a box or a point of the model's as x, y, ... in the pixels of a picture of this `size`."""
        return [value * size[index % 2] / self.extent[index % 2] for index, value in enumerate(self._swapped(values))]

    def from_pixels(self, values: Sequence[float], size: Size) -> list[float]:
        """Return x, y, ... in the pixels of a picture of this `size` as the model would write them."""
        return self._swapped([value * self.extent[index % 2] / size[index % 2] for index, value in enumerate(values)])

    def _swapped(self, values: Sequence[float]) -> list[float]:
        return [values[index ^ 1] for index in range(len(values))] if self.y_first else list(values)
