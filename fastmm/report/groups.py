"""A row with its completions, as plain data for a log or a page."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from PIL import Image, ImageOps

from fastmm.data.parts import text_of
from fastmm.media.sources import describe
from fastmm.media.video import Clip
from fastmm.prompts.decoded import Decoded

THUMBNAIL_SIDE = 224
FRAMES_SHOWN = 4


class Medium(TypedDict):
    """An image, a video or a sound of a prompt."""

    kind: str
    name: str
    thumbnail: str | None  # a WebP file in base64


class Group(TypedDict):
    """One row and its completions. `completions` and the lists after it have an entry for each completion."""

    row: int | None  # its number in the data
    prompt: str
    media: list[Medium]
    reference: str | None
    completions: list[str]
    finish_reasons: list[str | None]
    rewards: dict[str, list[float | None]]  # by the function's name. None where it does not apply.
    advantages: list[float]  # in training


def new_group(number: int | None, prompt: Any, parts: Sequence[Decoded], reference: str | None) -> Group:
    """Return a group that has no completions yet."""
    return Group(
        row=number,
        prompt=transcript(prompt),
        media=list(map(medium_of, parts)),
        reference=reference,
        completions=[],
        finish_reasons=[],
        rewards={},
        advantages=[],
    )


def add_completion(group: Group, text: str, finish_reason: str | None, rewards: Mapping[str, float | None]) -> None:
    """Append a completion to the group. A reward of NaN, which JSON lacks, is stored as None."""
    group["completions"].append(text)
    group["finish_reasons"].append(finish_reason)
    for name, reward in rewards.items():
        group["rewards"].setdefault(name, []).append(None if reward is None or math.isnan(reward) else reward)


def transcript(messages: Any) -> str:
    """A conversation as text. The roles are named only if there are several turns."""
    if not isinstance(messages, (list, tuple)):
        return str(messages)
    turns = []
    for message in messages:
        content = text_of(message.get("content"))
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            content += f" {function.get('name')}({function.get('arguments')})"
        turns.append(f"{message.get('role')}: {content.strip()}" if len(messages) > 1 else content)
    return "\n".join(turns)


def medium_of(part: Decoded) -> Medium:
    """The name and thumbnail of a medium. A video's thumbnail is a few of its frames, and a sound has none."""
    kind, medium = part["type"], part.medium
    picture = medium if isinstance(medium, Image.Image) else None
    if isinstance(medium, Clip):
        picture = _contact_sheet(medium)
    shown = None if picture is None else thumbnail(picture, THUMBNAIL_SIDE)
    return Medium(kind=kind, name=describe(part.get(kind)), thumbnail=shown)


def thumbnail(picture: Image.Image, side: int) -> str:
    """The picture, scaled to fit a square of this side, as a WebP file in base64."""
    small = picture.copy()
    small.thumbnail((side, side))
    file = io.BytesIO()
    small.save(file, "WEBP", quality=65, method=2)
    return base64.b64encode(file.getvalue()).decode()


def without_thumbnails(group: Group) -> dict[str, object]:
    """Return the group with its media by name alone."""
    return {**group, "media": [medium["name"] for medium in group["media"]]}


def _contact_sheet(clip: Clip) -> Image.Image:
    side = THUMBNAIL_SIDE // 2
    sheet = Image.new("RGB", (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    for place in range(FRAMES_SHOWN):
        frame = Image.fromarray(clip.frames[place * (len(clip.frames) - 1) // (FRAMES_SHOWN - 1)])
        sheet.paste(ImageOps.pad(frame, (side, side)), (place % 2 * side, place // 2 * side))
    return sheet
