"""Reading labelled boxes from a text, bringing them into a picture's pixels, and matching two sets of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from fastmm.data.columns import column_media
from fastmm.data.messages import media_parts
from fastmm.media.images import image_size
from fastmm.media.sizes import BoxCoordinates, Size
from fastmm.media.sources import is_path
from fastmm.rewards.answers import declarations, marked_answer
from fastmm.rewards.texts import plain_text

_NUMBER = r"-?(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?"
_NEXT = r"(?:\s*,\s*|\s+)"
_CORNER_KEYS = [
    rf"""["']?{axis}_?(?:{ends})["']?\s*[:=]\s*["']?({_NUMBER})""" for ends in ("1|min", "2|max") for axis in "xy"
]
# [1, 2, 3, 4], Qwen2-VL's (1, 2), (3, 4), MiniCPM's <box>1 2 3 4</box>, PaliGemma's four tokens, or named corners.
_BOX = re.compile(
    rf"(?:[\[(]|<box>|\A)\s*(?P<listed>{_NUMBER}{_NEXT}{_NUMBER}(?:\s*[\])]\s*,\s*[\[(]\s*|{_NEXT}){_NUMBER}{_NEXT}{_NUMBER})"
    r"\s*(?:[\])]|</box>|\Z)"
    r"|(?P<located>(?:<loc\d{4}>){4})(?:<seg\d{3}>)*(?P<name>[^;<\n]*)"
    r"|[{<](?P<named>[^{}<>\[]{0,200}?\bx_?(?:1|min)\b[^{}<>\[]{0,200})(?=[}>])"
)
_LABEL = re.compile(r"""["'](?:label|labels|category|class|name|ref)["']\s*:\s*(\[[^\]]*\]|"[^"]*"|'[^']*'|\d+)""")
_REFERENCE_TAG = re.compile(r"<ref>([^<]*)</ref>")
_PALIGEMMA = BoxCoordinates((1024, 1024), y_first=True)
_FRACTIONS = BoxCoordinates((1, 1))
_size_of_download = lru_cache(maxsize=8)(image_size)  # a group's rows name the same link
_CONTEXT = 400  # characters around a box, in which its label is looked for


@dataclass(frozen=True)
class Box:
    """A box as it was written."""

    corners: tuple[float, ...]
    label: str | None = None
    lead_in: str = ""  # the text between the previous box and this one, which may name its label
    coordinates: BoxCoordinates | None = None  # set if its notation implies them, as PaliGemma's does


def of_reply(reply: str) -> list[Box] | None:
    """Return the boxes that a reply declares last, or else all of them. An empty list says that there are none."""
    answer = marked_answer(reply)
    passages = (_boxes_in(passage) for passage in (*declarations(answer), answer))
    return next((boxes for boxes in passages if boxes is not None), None)


def of_reference(reference: str) -> list[Box] | None:
    """Return a reference's boxes, or None if it also has other lists of numbers, or a box has no area.

    The second check catches most references that are written as x, y, width and height.
    """
    answer = marked_answer(reference)
    boxes = _boxes_in(answer)
    others = _LABEL.sub("", _BOX.sub("", answer))
    if boxes is None or re.search(rf"[\[(]\s*{_NUMBER}{_NEXT}{_NUMBER}", others):
        return None
    return boxes if all(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in (box.corners for box in boxes)) else None


def picture_size(row: Mapping[str, Any]) -> Size | None:
    """Return the size of the row's first picture as it is stored, before any scaling."""
    in_prompt = [part.get("image") for part in media_parts(row.get("prompts") or "")]
    sources = [source for source in in_prompt if source is not None] or column_media(row).get("image")
    if not sources:
        return None
    is_link = isinstance(sources[0], str) and not is_path(sources[0])
    return _size_of_download(sources[0]) if is_link else image_size(sources[0])


def in_pixels(boxes: Sequence[Box], coordinates: BoxCoordinates | None, size: Size) -> list[Box]:
    """Return the boxes in the pixels of a picture. Corners that all lie between 0 and 1 are fractions of it."""
    values = [value for box in boxes for value in box.corners]
    if all(0 <= value <= 1 for value in values) and any(value % 1 for value in values):
        coordinates = replace(_FRACTIONS, y_first=coordinates is not None and coordinates.y_first)
    converted = []
    for box in boxes:
        own = box.coordinates or coordinates
        converted.append(replace(box, corners=tuple(own.to_pixels(box.corners, size))) if own else box)
    return converted


def mean_iou(found: Sequence[Box], right: Sequence[Box]) -> float:
    """Return the total IoU of the best one-to-one matching, divided by the size of the larger set.

    A pair with different labels counts 0. So does an unlabelled box, if the reference has several labels.
    """
    labels = {box.label for box in right if box.label}
    found, right = _distinct([_labelled(box, labels) for box in found]), _distinct(right)
    if not found or not right:
        return float(len(found) == len(right))
    first = np.array([box.corners for box in found])[:, None]
    second = np.array([box.corners for box in right])[None]
    corners = np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]
    overlap = _area(np.concatenate(corners, -1))
    iou = overlap / (_area(first) + _area(second) - overlap)
    for row, box in enumerate(found):
        if box.label or len(labels) > 1:
            iou[row] *= [other.label in (None, box.label) for other in right]
    return float(iou[linear_sum_assignment(iou, maximize=True)].sum() / max(iou.shape))


def _boxes_in(text: str) -> list[Box] | None:
    boxes = []
    reached, tag = 0, None
    for match in _BOX.finditer(text):
        lead_in, reached = text[reached : match.start()], match.end()
        tag = (_REFERENCE_TAG.findall(lead_in) or [tag])[-1]  # InternVL's, for all the boxes that follow it
        if match["located"]:
            corners = re.findall(r"\d+", match["located"])
            boxes.append(Box(tuple(map(float, corners)), plain_text(match["name"]) or None, coordinates=_PALIGEMMA))
            continue
        if match["named"]:
            corners = [value for key in _CORNER_KEYS for value in re.findall(key, match["named"])[:1]]
        else:
            corners = re.findall(_NUMBER, match["listed"])
        if len(corners) == 4:
            label = _label_in_object(text, match.start() + 1) or tag or ""
            boxes.append(Box(tuple(map(float, corners)), plain_text(label) or None, lead_in[-_CONTEXT:]))
    return boxes if boxes or re.search(r"\[\s*\]", text) else None


def _label_in_object(text: str, position: int) -> str | None:
    """The label in the JSON object around a box. From a list of labels, the one with the box's index."""
    start = text.rfind("{", max(0, position - 10 * _CONTEXT), position)
    if start < 0 or "}" in text[start:position]:
        return None
    own = text[start : position + 10 * _CONTEXT].partition("}")[0]
    label = _LABEL.search(own)
    if label is None:
        return None
    names = [name.strip("\"'") for name in re.findall(r""""[^"]*"|'[^']*'|\d+""", label[1])]
    place = len(_BOX.findall(text[start : position - 1])) if len(names) > 1 else 0
    return names[place] if place < len(names) else None


def _labelled(box: Box, labels: set[str]) -> Box:
    """The box with a label: its own, or else the last of the reference's `labels` that its `lead_in` names."""
    if not labels:
        return replace(box, label=None)
    if box.label:
        return box
    names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    named = re.findall(rf"(?<![a-z\d])({names})s?(?![a-z\d])", plain_text(box.lead_in))
    return replace(box, label=named[-1]) if named else box


def _distinct(boxes: Sequence[Box]) -> list[Box]:
    """The boxes without repeats. An unlabelled box repeats a labelled one with the same corners."""
    labelled = {box.corners for box in boxes if box.label}
    kept = {(box.corners, box.label): box for box in boxes if box.label or box.corners not in labelled}
    return list(kept.values())


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
