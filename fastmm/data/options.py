"""The options of a media part, such as `max_pixels` or `fps`, and their validation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from fastmm.data.parts import Part
from fastmm.media.sizes import Size
from fastmm.media.video import MAX_FRAMES
from fastmm.utils.errors import RowError

SIZE_OPTIONS = ("min_pixels", "max_pixels", "resized_width", "resized_height")
_TIMES = ("video_start", "video_end", "audio_start", "audio_end")
OPTIONS = {
    "image": SIZE_OPTIONS,
    "video": (*SIZE_OPTIONS, "fps", "nframes", "num_frames", "max_frames", *_TIMES[:2], "use_audio_in_video"),
    "audio": ("sampling_rate", *_TIMES[2:]),
}
_ORDERED = (("min_pixels", "max_pixels"), _TIMES[:2], _TIMES[2:])


@dataclass(frozen=True)
class PartOptions:
    """One part's options, under the names that Qwen's utilities give them."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    resized_width: int | None = None
    resized_height: int | None = None
    fps: float | None = None
    nframes: int | None = None  # also given as `num_frames`
    max_frames: int | None = None
    video_start: float = 0.0
    video_end: float | None = None
    use_audio_in_video: bool | None = None
    sampling_rate: int | None = None
    audio_start: float = 0.0
    audio_end: float | None = None

    @classmethod
    def of(cls, part: Part) -> "PartOptions":
        """Read the options of the part's kind. An invalid value is a `RowError`."""
        kind = part["type"]
        given: dict[str, Any] = {name: _value(kind, name, part[name]) for name in OPTIONS[kind] if name in part}
        for low, high in _ORDERED:
            if given.get(low, 0) > given.get(high, math.inf):
                raise RowError(f"One {kind} has {low}={given[low]}, which is above its {high}={given[high]}. Lower it.")
        count = given.pop("num_frames", None)
        if count is not None and given.setdefault("nframes", count) != count:
            raise RowError("One video has both nframes and num_frames, which mean the same. Remove one.")
        return cls(**given)

    @property
    def sizes(self) -> dict[str, int]:
        """The options that were given for the size of an image or a frame."""
        return {name: getattr(self, name) for name in SIZE_OPTIONS if getattr(self, name)}

    def resized(self, size: Size) -> Size:
        """Return `size`, with the width and height that were given in place of its own."""
        return self.resized_width or size[0], self.resized_height or size[1]


def as_keywords(options: Mapping[str, int]) -> str:
    """Return options as a user writes them, such as "max_pixels=1024", for use in messages."""
    return ", ".join(f"{name}={value}" for name, value in options.items())


def unknown_options(part: Part) -> list[str]:
    """Return the keys of a media part that have no effect."""
    return sorted(part.keys() - {"type", part["type"], *OPTIONS[part["type"]]})


def _value(kind: str, name: str, value: object) -> float:
    if name == "use_audio_in_video":
        if value not in (True, False):
            raise RowError(f"One video has {name}={value!r}. Give it true or false.")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise RowError(f"One {kind} has {name}={value!r:.40}. Give it a number.")
    number = float(value)
    if name in _TIMES or name == "fps":
        if number < 0 or (number == 0 and not name.endswith("_start")):
            raise RowError(f"One {kind} has {name}={value}. Give it a number above 0.")
        return number
    if number < 1:
        raise RowError(f"One {kind} has {name}={value}. Give it a whole number above 0.")
    if name in ("nframes", "num_frames") and number > MAX_FRAMES:
        raise RowError(f"One video has {name}={value}, but at most {MAX_FRAMES} frames are taken. Lower it.")
    return int(number)  # Arrow and pandas make floats of a column of whole numbers that has gaps
