"""Fills ms-swift's `<ref-object>` and `<bbox>` tags from a row's `objects` column."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastmm.data.columns import column_media
from fastmm.data.literals import unpacked, whole_as_int
from fastmm.data.parts import media_part
from fastmm.media.images import image_size
from fastmm.media.sizes import Size
from fastmm.utils.errors import RowError

_LISTS = {"<ref-object>": "ref", "<bbox>": "bbox"}
_TAG = re.compile(r"<ref-object>|<bbox>(?![^<]*</bbox>)")  # `<bbox>...</bbox>` describes a format, and is no tag


class Grounding:
    """The `objects` of one row. Each tag takes the next entry of its list, counting across all calls of `fill`.

    Boxes are written in the pixels of the stored image, which is how `box_iou` reads a reference.
    """

    def __init__(self, row: Mapping[str, object]) -> None:
        objects = unpacked(row.get("objects"))
        self._row = row
        self._objects = objects if isinstance(objects, Mapping) else {}
        self._used = dict.fromkeys(_LISTS, 0)

    def branch(self) -> "Grounding":
        """Return a copy that counts tags separately, to fill an alternative to the next text."""
        other = copy.copy(self)
        other._used = dict(self._used)
        return other

    def fill(self, value: object) -> Any:
        """Return a text, a conversation or a part of one, with its tags filled in."""
        return _substituted(value, _TAG, self._entry) if self._objects else value

    def rescaled(self, value: object, rescale: Callable[[Sequence[float], Size], Sequence[float]]) -> Any:
        """Return a filled `value` with each box replaced by `rescale(box, size of its image)`."""
        is_ms_swifts = self._objects.keys() <= {"ref", "bbox", "bbox_type", "image_id", "width", "height"}
        if not is_ms_swifts or not len(self._entries("bbox")) or not column_media(self._row).get("image"):
            return value
        numbers = {_as_json(self._box(number)): number for number in range(len(self._entries("bbox")))}

        def rewrite(match: re.Match[str]) -> str:
            number = numbers[match.group()]
            return _as_json(rescale(self._box(number), self._picture_size(number)))

        return _substituted(value, re.compile("|".join(map(re.escape, numbers))), rewrite)

    def _entries(self, name: str) -> Sequence[Any]:
        entries: Any = self._objects.get(name)
        return list(entries) if isinstance(entries, (list, tuple, np.ndarray)) else []

    def _entry(self, match: re.Match[str]) -> str:
        tag = match.group()
        name, index = _LISTS[tag], self._used[tag]
        if index >= len(self._entries(name)):
            raise RowError(f"The text has more {tag} tags than `objects` has entries in its list `{name}`. Add them.")
        self._used[tag] += 1
        return str(self._entries(name)[index]) if name == "ref" else _as_json(self._box(index))

    def _box(self, number: int) -> list[float]:
        """Return a box or a point in pixels."""
        corners = self._entries("bbox")[number]
        if not isinstance(corners, (list, tuple, np.ndarray)) or np.asarray(corners).dtype.kind not in "iuf":
            raise RowError(
                f"`objects` has the box {corners!r:.60}. Give `bbox` as a list of [x1, y1, x2, y2] or [x, y]."
            )
        unit = self._objects.get("bbox_type") or "real"
        if unit not in ("real", "norm1"):
            raise RowError(f"`objects` has bbox_type={unit!r}. Use 'real' for pixels, or 'norm1' for 0 to 1.")
        if unit == "real":
            return list(map(float, corners))
        size = self._picture_size(number)
        return [round(float(value) * size[axis % 2], 2) for axis, value in enumerate(corners)]

    def _picture_size(self, number: int) -> Size:
        pictures, places = column_media(self._row).get("image", []), self._entries("image_id")
        place = int(places[number]) if number < len(places) else 0
        if place >= len(pictures):
            raise RowError(f"A box in `objects` is in picture {place}, and `images` has {len(pictures)}. Add it there.")
        return image_size(media_part("image", pictures[place]).get("image"))


def _substituted(value: object, pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(replace, value)
    if isinstance(value, (list, tuple)):
        return [_substituted(item, pattern, replace) for item in value]
    if isinstance(value, Mapping):
        texts = {key: _substituted(value[key], pattern, replace) for key in ("content", "text") if key in value}
        return {**value, **texts}
    return value


def _as_json(corners: Sequence[float]) -> str:
    return json.dumps(list(map(whole_as_int, corners)))
