"""Bounds the size at which a model sees images, in settings that are saved with its processor."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from transformers import BaseImageProcessor, ProcessorMixin

from fastmm.media.sizes import Bounds
from fastmm.prompts.image_sizing import Settings, Sizing, sizing_of
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import warn_once

# An attribute of the image processor: the "bounds" that were asked for, and the "original" settings that they replaced.
_RECORD = "fastmm_image_size"


def set_image_size(processor: Processor, min_pixels: int | None = None, max_pixels: int | None = None) -> None:
    """Bound the pixels that the model sees of each image. A bound that is None stays as it is."""
    given: dict[str, int] = {}
    for name, value in (("min_pixels", min_pixels), ("max_pixels", max_pixels)):
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= value < math.inf:
            raise ValueError(f"{name}={value!r} must be a number of pixels, such as 512 * 512.")
        given[name] = int(value)
    if not given:
        return
    if given.get("min_pixels", 0) > given.get("max_pixels", math.inf):
        raise ValueError(f"min_pixels={min_pixels} is above max_pixels={max_pixels}. Lower it, or leave it out.")
    images = getattr(processor, "image_processor", None)
    if images is None:
        warn_once(f"{_spelled(given)} has no effect: {type(processor).__name__} takes no images.")
        return

    record = getattr(images, _RECORD, {"bounds": {}, "original": {}})
    asked = {**record["bounds"], **given}
    if asked.get("min_pixels", 0) > asked.get("max_pixels", math.inf):
        asked = given
    apply_settings(images, record["original"])  # so that a later bound can be looser than an earlier one
    settings = sizing_of(processor).settings(Bounds(**asked))
    original = {name: as_json(getattr(images, name)) for name in settings}
    apply_settings(images, settings)
    setattr(images, _RECORD, {"bounds": asked, "original": original})
    _say_what_is_unmet(sizing_of(processor), given)


def has_image_bounds(processor: ProcessorMixin) -> bool:
    """Return whether the processor sizes images otherwise than its checkpoint's own does."""
    return hasattr(processor.image_processor, _RECORD)


def remaining_bounds(processor: ProcessorMixin) -> Bounds:
    """Return the bounds that the processor's own settings cannot state. Images are scaled to these beforehand."""
    asked = getattr(processor.image_processor, _RECORD, {}).get("bounds", {})
    native = sizing_of(processor).native
    return Bounds(**{name: value for name, value in asked.items() if name not in native})


def apply_settings(images: BaseImageProcessor, settings: Settings) -> None:
    """Replace attributes of an image or a video processor."""
    for name, value in settings.items():
        if isinstance(value, Mapping):  # `size` is a dict in some releases, and a SizeDict in others
            value = type(getattr(images, name))(**value)
        setattr(images, name, value)


def as_json(setting: Any) -> Any:
    """Return the value of a processor's attribute as it is saved."""
    return setting if setting is None or isinstance(setting, Real) else dict(setting)


def _say_what_is_unmet(sizing: Sizing, given: Mapping[str, int]) -> None:
    if given.get("max_pixels", math.inf) < sizing.least_pixels:
        warn_once(
            f"max_pixels={given['max_pixels']} cannot be met: this model sees an image at no fewer than "
            f"{sizing.least_pixels} pixels, and is set to that."
        )
    if given.get("min_pixels", 0) > sizing.most_pixels:
        warn_once(
            f"min_pixels={given['min_pixels']} cannot be met: this model sees an image at no more than "
            f"{sizing.most_pixels} pixels, and is set to that."
        )
    beforehand = {name: value for name, value in given.items() if name not in sizing.native}
    if beforehand:
        warn_once(
            f"{type(sizing.image_processor).__name__} has no setting that fastmm can use for {_spelled(beforehand)}, "
            "so fastmm scales each row's images first. Scale them yourself wherever you call the processor directly."
        )


def _spelled(bounds: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in bounds.items())
