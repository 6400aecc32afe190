"""Decodes an image part at the size that its options ask for, and applies the SFT collator's `resize`."""

import math
from collections.abc import Sequence
from functools import partial

from PIL import Image
from transformers import ProcessorMixin

from fastmm.data.messages import Conversation
from fastmm.data.options import PartOptions, as_keywords
from fastmm.data.parts import Part
from fastmm.data.placement import Notes
from fastmm.media.images import load_image
from fastmm.media.sizes import Bounds, Size, checked, padded
from fastmm.media.sources import describe
from fastmm.prompts.decoded import Decoded, LargeImage
from fastmm.prompts.image_sizing import Sizing, copy_with, sizing_of
from fastmm.utils.logging import warn_once

LARGE_PIXELS = 1 << 20  # a larger image is not kept once it has been processed
SMALL_PIXELS = 256 * 256  # of the copy that is kept for the logs, unless the model sees more
_ORIGINAL = "fastmm_original"  # an attribute of that copy: the image's source, in case TRL passes the copy back


def decode_image(processor: ProcessorMixin, part: Part, notes: Notes) -> Decoded:
    """Load the part's image. It keeps its own size unless it has options, or `Sizing.remaining` bounds it."""
    sizing, options = sizing_of(processor), PartOptions.of(part)
    if not options.sizes:
        source = getattr(part["image"], _ORIGINAL, part["image"])
        load = partial(load_image, source, partial(_within_remaining, sizing), sizing.resample)
        image = load()
        if math.prod(image.size) <= LARGE_PIXELS:
            return Decoded(part, image, notes)
        pixels = min(LARGE_PIXELS, max(SMALL_PIXELS, math.prod(sizing.seen(image.size))))
        small = image.reduce(math.ceil(math.sqrt(math.prod(image.size) / pixels)))
        vars(small)[_ORIGINAL] = source
        return LargeImage(part, image, small, load, notes)

    most = min(sizing.most_pixels, sizing.remaining.max_pixels or math.inf)  # which holds for every image

    def resized(size: Size) -> Size:
        size = padded(checked(options.resized(size)))
        asked = _asked(options, size)
        if unmet := _unmet(asked, size, sizing.least_pixels, most):
            notes["image size"] = f"The image {describe(part['image'])} has {as_keywords(options.sizes)}, but {unmet}"
        return sizing.seen(size, _within(asked, sizing.remaining, most))

    return Decoded(part, load_image(part["image"], resized, sizing.resample), notes)


def as_seen(processor: ProcessorMixin, part: Decoded) -> Image.Image:
    """Return the part's image at the size that the model sees."""
    image = part.array
    assert isinstance(image, Image.Image)
    if PartOptions.of(part).sizes:
        return image
    sizing = sizing_of(processor)
    return image.resize(sizing.seen(image.size), sizing.resample)


def for_processing(processor: ProcessorMixin, parts: Sequence[Decoded]) -> tuple[ProcessorMixin, Sequence[Decoded]]:
    """Return the processor and the parts to use in one call, so that images with size options are not scaled again.

    A processor has one setting for all images of a call. So its scaling is switched off, and the other images are
    scaled here.
    """
    if not any(PartOptions.of(part).sizes for part in parts if part["type"] == "image"):
        return processor, parts
    sized = [Decoded(part, as_seen(processor, part), part.notes) if part["type"] == "image" else part for part in parts]
    settings = sizing_of(processor).no_resize_settings([part.size for part in sized if part["type"] == "image"])
    if not settings:
        return processor, parts
    return copy_with(processor, image_processor=copy_with(processor.image_processor, **settings)), sized


def _within_remaining(sizing: Sizing, size: Size) -> Size:
    """Return `size`, unless the bounds that the processor cannot express change what the model sees of it."""
    bounded = sizing.seen(size, sizing.remaining)
    return size if bounded == sizing.seen(size) else bounded


def _asked(options: PartOptions, size: Size) -> Bounds:
    """Return the part's bounds. A given width and height leave room for the rounding to patches or tiles."""
    if not options.resized_width and not options.resized_height:
        return Bounds(options.min_pixels, options.max_pixels)
    area = math.prod(size)
    return Bounds(options.min_pixels or area // 2, options.max_pixels or 2 * area)


def _within(asked: Bounds, remaining: Bounds, most: float) -> Bounds:
    """Return the bounds for one image: its own `asked` bounds, capped at `most` pixels."""
    least = asked.min_pixels or remaining.min_pixels
    most = min(asked.max_pixels or math.inf, most)
    if most == math.inf:
        return Bounds(least)
    return Bounds(least and min(least, int(most)), int(most))


def _unmet(asked: Bounds, size: Size, least: float, most: float) -> str | None:
    """Return the reason why the `asked` bounds cannot be met, or None."""
    if asked.max_pixels and asked.max_pixels < least:
        return f"this model sees an image at no fewer than {least} pixels."
    wanted = max(asked.min_pixels or 0, min(math.prod(size), asked.max_pixels or 0))
    if wanted > most:
        return f"the processor gives it at most {most} pixels. from_pretrained's bounds hold for every image."
    return None


class Resize:
    """The SFT collator's `resize`, which scales images before the processor sees them.

    `size` is `(width, height)`, or the most pixels on one side, or `"max"` to leave images as they are.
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
