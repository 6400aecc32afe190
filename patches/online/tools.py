"""Preparing the row that an environment gets, and checking the tool results that the model reads."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jinja2 import TemplateError
from PIL.Image import Image

from fastmm.data.messages import Conversation, check_text, media_parts
from fastmm.data.parts import Part
from fastmm.media import MEDIA
from fastmm.media.images import load_image
from fastmm.media.sources import Source, is_file
from fastmm.patches.online.rows import LoadedRow, with_image_columns
from fastmm.patches.online.state import RunState
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.processors import media_kinds, sanitizes
from fastmm.prompts.special_tokens import check_opens_no_turn, check_spells_no_token
from fastmm.utils.errors import RowError
from fastmm.utils.logging import warn_once

_TEMPLATE_REMEDY = "Use a chat template that writes images in a tool's reply, or have the tool return text alone."
_PARTS = "Return text, a picture, or a list of parts such as {'type': 'text', 'text': ...}."
_FAILURE = re.compile(r"""\{'error': (['"])(?P<message>.*)\1\}""", re.DOTALL)  # as TRL writes an exception

# The pictures of each row's files, by the `id` of their source, for as long as the row is in the batch.
_pictures: WeakKeyDictionary[LoadedRow, dict[int, Image]] = WeakKeyDictionary()


def reset(run: RunState, own_reset: Callable[..., object], /, **row: Any) -> object:
    """Call an environment's `reset` with the row's picture files decoded, each at its own size and as its own copy."""
    row = with_image_columns(row)
    loaded = next((known for known in run.rows if _has_pictures_of(known.fields, row)), None)
    decoded = {} if loaded is None else _pictures.setdefault(loaded, {})

    def opened(source: Source) -> Source:
        if isinstance(source, (list, tuple)):
            return list(map(opened, source))
        if not is_file(source) or not source:
            return source
        if id(source) not in decoded:
            decoded[id(source)] = load_image(source)
        return decoded[id(source)].copy()

    if not row.get("images") and "images" in inspect.signature(own_reset).parameters:
        row["images"] = [part["image"] for part in media_parts(row.get("prompt", "")) if part["type"] == "image"]
    return as_content(own_reset(**row | {name: opened(row[name]) for name in ("image", "images") if name in row}))


def _has_pictures_of(fields: Mapping[str, Any], row: Mapping[str, Any]) -> bool:
    return all(fields.get(name) is row.get(name) for name in ("image", "images"))


def as_content(result: object) -> object:
    """A result that is or holds a picture, as a list of content parts. Any other result is returned as it is."""
    if isinstance(result, Mapping) and not _is_part(result):
        pictures = [name for name, value in result.items() if _has_picture(value)]
        if not pictures:
            return result
        rest = {name: value for name, value in result.items() if name not in pictures}
        return _as_parts([[rest] if rest else [], *(result[name] for name in pictures)])
    return _as_parts(result) if _has_picture(result) else result


def _is_part(item: object) -> bool:
    return isinstance(item, Mapping) and item.get("type") in ("text", *MEDIA) and item["type"] in item


def _has_picture(item: Any) -> bool:
    if isinstance(item, (list, tuple)):
        return any(map(_has_picture, item))
    if isinstance(item, np.ndarray):
        return item.dtype == np.uint8 and item.ndim == 3
    return isinstance(item, Image) or (_is_part(item) and item["type"] == "image")


def _as_parts(item: Any) -> list[Part]:
    if _is_part(item):
        return [item]
    if isinstance(item, (list, tuple)) and (not item or _has_picture(item) or isinstance(item[0], Mapping)):
        return [part for inner in item for part in _as_parts(inner)]
    return [{"type": "image", "image": item} if _has_picture(item) else {"type": "text", "text": str(item)}]


def encode_replies(
    run: RunState, row: int, images: list[Image], encode: Callable[[Conversation], list[int]], replies: Conversation
) -> list[int]:
    """The tokens of one row's tool messages. `images` are all that its tools have returned, with these replies' last.

    Those last images are replaced by decoded copies, since a tool may later draw on a picture that it returned.
    """
    reader, builder = run.row_loader.reader, run.row_loader.builder
    checked = []
    for reply in replies:
        _show_diagnosis(run, reply)
        with _naming(run, row, [reply]):
            checked.append(_checked(builder, reply))
            if not sanitizes(builder.processor, reader.template_options({})):
                check_opens_no_turn(checked[-1:], reader.control_tokens)

    with_images = [reply for reply in checked if _images(reply)]
    if not with_images:
        return encode(checked)
    decoded = [image for reply in with_images for image in _images(reply)]
    images[-len(decoded) :] = decoded
    with _naming(run, row, with_images):
        try:
            ids = encode(checked)
        except (ValueError, TypeError, TemplateError) as error:
            raise RowError(f"The processor refuses its image ({error}). {_TEMPLATE_REMEDY}") from error
        placeholder = builder.placeholder_ids.get("image")
        if placeholder is not None and placeholder not in ids:
            raise RowError(f"The model would not see its image. {_TEMPLATE_REMEDY}")
    return ids


def _show_diagnosis(run: RunState, reply: Mapping[str, Any]) -> None:
    """Report a tool call to the diagnosis, unless the model called a tool that does not exist."""
    failure = _FAILURE.fullmatch(reply["content"]) if isinstance(reply["content"], str) else None
    error = failure["message"] if failure else None
    if run.diagnosis is not None and error != f"Tool {reply['name']} not found.":
        run.diagnosis.on_tool_call(reply["name"], error)


@contextmanager
def _naming(run: RunState, row: int, replies: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        number = run.rows[row].number if row < len(run.rows) else None
        place = f"Completion {row} of the batch" if number is None else f"Row {number}"
        names = ", ".join(dict.fromkeys(reply["name"] for reply in replies))
        raise RowError(f"{place}, in the reply of the tool {names}: {error}") from error


def _checked(builder: PromptBuilder, reply: dict[str, Any]) -> dict[str, Any]:
    """Check a tool's reply, and decode its images. A list counts as content parts only for a multimodal model."""
    if isinstance(reply["content"], list) and (media_kinds(builder.processor) or _images(reply)):
        reply = {**reply, "content": [_checked_part(builder, part) for part in reply["content"]]}
    check_text([reply])
    check_spells_no_token([reply], builder.media_tokens)
    return reply


def _checked_part(builder: PromptBuilder, part: object) -> Part:
    if not isinstance(part, dict) or "type" not in part:
        raise RowError(f"It is a list that holds a {type(part).__name__}, which is no content part. {_PARTS}")
    if part["type"] in ("video", "audio"):
        raise RowError(f"It holds {part['type']}, and TRL hands on only a tool's text and images. {_PARTS}")
    if part["type"] != "image":
        return part
    options = sorted(part.keys() - {"type", "image"})
    if options:
        warn_once(f"{options} have no effect on an image that a tool returns. Have the tool resize it.")
    decoded = builder.media_loader.decode({"type": "image", "image": part["image"]})
    return {"type": "image", "image": copy.copy(decoded.array)}


def _images(reply: Mapping[str, Any]) -> list[Image]:
    parts = reply["content"] if isinstance(reply["content"], list) else []
    return [part["image"] for part in parts if isinstance(part, dict) and part.get("type") == "image"]
