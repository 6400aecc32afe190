"""The collator's `resize`, which scales images before the processor sees them."""

from collections.abc import Sequence

from PIL import Image

from fastmm.data.messages import Conversation
from fastmm.data.parts import Part
from fastmm.media.images import load_image
from fastmm.media.sizes import Size
from fastmm.utils.logging import warn_once


class Resize:
    """`size` is `(width, height)`, or the most pixels on one side, or `"max"` to leave images as they are.

    `dimension` chooses that side: 0 is the width, 1 the height, `"max"` the longer and `"min"` the shorter.
    """

    def __init__(self, size: int | Sequence[int] | str | None, dimension: int | str) -> None:
        if dimension not in (0, 1, "max", "min"):
            raise ValueError(f"resize_dimension={dimension!r} is not known. Use 0, 1, 'max' or 'min'.")
        self._dimension = dimension
        self._sides: Sequence[int] = ()
        if size == "min":
            warn_once(
                "resize='min' is not applied: the processor sizes images, exactly as it will in GRPO. "
                "from_pretrained(max_pixels=) makes them smaller in both."
            )
        elif size not in ("max", None):
            sides = size if isinstance(size, (tuple, list)) and len(size) == 2 else [size]
            self._sides = [side for side in sides if isinstance(side, int) and side > 0]
            if len(self._sides) != len(sides):
                raise ValueError(f"resize={size!r} must be a number of pixels, (width, height), 'min' or 'max'.")

    def apply(self, conversation: Conversation) -> Conversation:
        """Return the conversation, whose contents are lists of parts, with each image at its new size."""
        if not self._sides:
            return conversation
        return [{**message, "content": list(map(self._resized, message["content"]))} for message in conversation]

    def _resized(self, part: Part) -> Part:
        if part["type"] != "image" or "image" not in part:
            return part
        image = load_image(part["image"])
        return {**part, "image": image.resize(self.of(image.size), Image.Resampling.LANCZOS)}

    def of(self, size: Size) -> Size:
        """Return the size that an image of `size` is given."""
        width, height = size
        if not self._sides:
            return size
        if len(self._sides) == 2:
            return self._sides[0], self._sides[1]
        side = {0: width, 1: height, "max": max(width, height), "min": min(width, height)}[self._dimension]
        scale = min(1.0, self._sides[0] / side)
        return max(1, round(width * scale)), max(1, round(height * scale))
