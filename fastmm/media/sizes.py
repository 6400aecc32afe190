"""The geometry of images and frames: bounds on their size, padding, limits, and each family's box coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from PIL import Image

Size: TypeAlias = tuple[int, int]  # width and height

MAX_SIDE = 65_535  # as in JPEG. Padding makes the memory of a thin image grow with the square of its length.
MIN_SIDE, MAX_ASPECT = 8, 150  # thinner images are padded: Qwen's processors refuse 200 to 1, and others round to 0

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The coordinates in which each family writes a box, by the prefix of `config.model_type`.
_IN_SEEN_PIXELS = ("qwen2_5_vl", "qwen2_5_omni")
_IN_THOUSANDTHS = ("qwen2_vl", "qwen3_vl", "qwen3_5", "qwen3_omni", "glm4v", "glm46v", "internvl", "minicpmv")
_IN_THOUSANDTHS_Y_FIRST = ("gemma4",)


class TooLarge(Exception):
    """A medium is beyond a limit. The message names the limit and the remedy."""


@dataclass(frozen=True)
class Bounds:
    """The minimum and maximum area of one image or frame. If they conflict, the maximum wins."""

    min_pixels: int | None = None
    max_pixels: int | None = None

    def scaled(self, size: Size) -> Size:
        """Return `size`, scaled to an area within the bounds."""
        width, height = size
        if self.min_pixels and width * height < self.min_pixels:
            scale = math.sqrt(self.min_pixels / (width * height))
            width, height = math.ceil(width * scale), math.ceil(height * scale)
        if self.max_pixels and width * height > self.max_pixels:
            scale = math.sqrt(self.max_pixels / (width * height))
            width, height = max(1, int(width * scale)), max(1, int(height * scale))
        return width, height


def padded(size: Size) -> Size:
    """Return the size to which an image is padded, which is its own unless it is very thin."""
    least = max(MIN_SIDE, math.ceil(max(size) / MAX_ASPECT))
    return max(size[0], least), max(size[1], least)


def checked(size: Size) -> Size:
    """Return `size`, unless it is empty or beyond a limit."""
    width, height = size
    if min(size) < 1:
        raise ValueError(f"it has {width} x {height} pixels")
    if max(size) > MAX_SIDE:
        raise TooLarge(f"{width} x {height} pixels exceed the limit of {MAX_SIDE} to a side. Crop it or scale it down.")
    if Image.MAX_IMAGE_PIXELS and width * height > 2 * Image.MAX_IMAGE_PIXELS:  # Pillow's own rule for files
        raise Image.DecompressionBombError(
            f"{width} x {height} pixels exceed the limit of {2 * Image.MAX_IMAGE_PIXELS} pixels."
        )
    return size


@dataclass(frozen=True)
class BoxCoordinates:
    """A coordinate system for boxes: the width and height of the whole image in it, and the order of its axes."""

    extent: tuple[float, float]
    y_first: bool = False

    @classmethod
    def of(cls, config: "PretrainedConfig", seen: Size | None) -> "BoxCoordinates | None":
        """Return the family's system for an image that the processor scales to `seen`, or None for plain pixels."""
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
