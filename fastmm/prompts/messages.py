"""Turns a dataset row into a conversation in which every medium stands where it belongs.

A conversation is a list of messages, and a medium is a part such as `{"type": "image", "image": source}`.
"""

import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastmm.errors import RowError
from fastmm.media.sources import Source
from fastmm.modalities import MEDIA

Row = dict[str, Any]  # a prompt, its media columns, and any columns for the reward functions
Part = dict[str, Any]  # a `type`, and the text or the medium under that name
Message = dict[str, Any]  # a `role` and a `content`, which is a string or a list of parts
Conversation = list[Message]

_STILL = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?)$", re.IGNORECASE)
_AXES = {"image": 3, "video": 4}  # of one medium's numbers


class RenderedPrompt(str):
    """A prompt string, and the media from its row's columns."""

    parts: Sequence[Part] = ()


def column_media(row: Mapping[str, object]) -> dict[str, list[Source]]:
    """Return the sources for each kind that the row has a column of. Either spelling may hold one source or a list."""
    found = {}
    for kind in MEDIA:
        plural = _sources(kind, row.get(f"{kind}s"))
        singular = _sources(kind, row.get(kind))
        if plural and singular and not same(plural, singular):
            raise RowError(f"The `{kind}` and `{kind}s` columns hold different media. Put them all in one column.")
        if kind in row or f"{kind}s" in row:
            found[kind] = plural or singular
    return found


def prompt_with_media(row: Mapping[str, Any]) -> Conversation | str:
    """Return the row's prompt, with the media of its columns in place."""
    prompt, columns = row.get("prompt"), column_media(row)
    if isinstance(prompt, str):
        parts: list[Part] = []
        for kind, sources in columns.items():
            parts += _as_parts(kind, sources)
        if not parts:
            return prompt
        rendered = RenderedPrompt(prompt)
        rendered.parts = parts
        return rendered
    check_conversation(prompt, row)
    return place_media(list(row["prompt"]), columns)


def check_conversation(prompt: object, row: Mapping[str, object]) -> None:
    """Raise a `RowError` unless `prompt`, which comes from `row`, is a list of messages."""
    if not isinstance(prompt, (list, tuple)) or not prompt or not all(map(_is_message, prompt)):
        raise RowError(
            f"`prompt` must be a string or a list of messages with a `role`, but is {prompt!r:.80}. The row's columns "
            f"are {list(row)}. fastmm.load_data converts other layouts."
        )


def with_parts(conversation: Conversation) -> Conversation:
    """Return a copy in which each content is a list of parts, each source is under its kind, and nothing is None."""
    messages = []
    for message in conversation:
        message = without_none(message)
        content = message.get("content", "")
        if not isinstance(content, (list, tuple)):
            content = [content]
        messages.append({**message, "content": [_normal_part(part) for part in content]})
    return messages


def without_none(fields: Mapping[str, object]) -> dict[str, Any]:
    """Return the fields that have a value. Arrow gives every record of a column the fields of all the others."""
    return {key: value for key, value in fields.items() if value is not None}


def place_media(conversation: Conversation, columns: Mapping[str, list[Source]]) -> Conversation:
    """Put each column's media at the tags or placeholders of their kind, or else before the first user turn's text."""
    messages = with_parts(conversation)
    if columns:
        for message in messages:
            message["content"] = _split_at_tags(message["content"], list(columns))
    leading: list[Part] = []
    for kind in MEDIA:
        sources = columns.get(kind, [])
        empty = [part for part in _parts(messages) if part["type"] == kind and kind not in part]
        if not empty:
            leading += _as_parts(kind, sources)
        elif len(empty) != len(sources):
            raise RowError(
                f"The prompt has {len(empty)} {kind} placeholder(s) or <{kind}> tag(s), but the row has "
                f"{len(sources)} {kind}(s). Give one {kind} for each, or leave them all out."
            )
        else:
            for part, source in zip(empty, sources, strict=True):
                part[kind] = source
    if leading:
        first = _first_user_turn(messages)
        first["content"] = leading + first["content"]
    return messages


def media_parts(prompt: Conversation | str) -> list[Any]:
    """Return the media parts of a prompt, in order."""
    if isinstance(prompt, str):
        return list(getattr(prompt, "parts", ()))
    return [part for part in _parts(with_parts(prompt)) if part["type"] in MEDIA]


def ends_in_answer(prompt: Conversation | str) -> bool:
    """Return whether the prompt's last turn is the assistant's."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def idle_tags(prompt: Conversation | str) -> list[str]:
    """Return the kinds whose tags are still in the text, because the row has no column of that kind."""
    if isinstance(prompt, str):
        return []
    text = "\n".join(part.get("text", "") for part in _parts(with_parts(prompt)))
    return [kind for kind in MEDIA if f"<{kind}>" in text]


def text_only(conversation: Conversation) -> Conversation:
    """Return a copy without media and with each content as one string, as the template of a text model expects."""
    messages = []
    for message, normal in zip(conversation, with_parts(conversation), strict=True):
        if isinstance(message.get("content"), (list, dict)):
            texts = [part["text"] for part in normal["content"] if part["type"] == "text"]
            message = {**message, "content": "".join(texts)}
        messages.append(message)
    return messages


def same(left: Source, right: Source) -> bool:
    """Return whether two values are equal, looking inside lists, dicts, images and arrays."""
    if left is right:
        return True
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, (np.ndarray, torch.Tensor)) or isinstance(right, (np.ndarray, torch.Tensor)):
        return type(left) is type(right) and left.shape == right.shape and bool((left == right).all())
    return bool(left == right)


def is_given(cell: object) -> bool:
    """Return whether a cell holds something. An array has no truth value, so `bool` cannot tell."""
    if isinstance(cell, str):
        return cell != ""
    return cell is not None


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _first_user_turn(messages: Conversation) -> Message:
    for message in messages:
        if message.get("role") == "user":
            return message
    raise RowError("The row has media, but its prompt has no user turn to put them in. Add one.")


def _as_parts(kind: str, sources: Sequence[Source]) -> list[Part]:
    return [{"type": kind, kind: source} for source in sources]


def _sources(kind: str, cell: object) -> list[Source]:
    """Return the sources in a cell, which holds one medium, a list of them or nothing."""
    if isinstance(cell, (list, tuple)) and not _is_one_medium(kind, cell):
        return list(filter(is_given, cell))
    return list(filter(is_given, [cell]))


def _is_one_medium(kind: str, items: Sequence[object]) -> bool:
    """Return whether a list is one medium, as its numbers or its frames, and not a list of media."""
    if kind == "audio":  # samples, or an array and its rate. Stereo lists must be wrapped in one more list.
        return any(isinstance(item, numbers.Number) for item in items[:2])
    depth = 0
    first: object = items
    while isinstance(first, (list, tuple)) and first:
        depth, first = depth + 1, first[0]
    if isinstance(first, numbers.Number):
        return depth <= _AXES[kind]
    return kind == "video" and depth == 1 and _is_frame(first)


def _is_frame(item: object) -> bool:
    if isinstance(item, (str, os.PathLike)):
        return _STILL.search(os.fspath(item)) is not None
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) == 3


def _split_at_tags(parts: Sequence[Part], kinds: Sequence[str]) -> list[Part]:
    """Return `parts` with each tag such as `<image>` in their text as an empty part of that kind."""
    tag = re.compile(f"<({'|'.join(kinds)})>")
    result = []
    for part in parts:
        if part["type"] != "text" or not tag.search(part.get("text", "")):
            result.append(part)
            continue
        for index, piece in enumerate(tag.split(part["text"])):  # text and kinds alternate
            if index % 2:
                result.append({"type": piece})
            elif piece:
                result.append({"type": "text", "text": piece})
    return result


def _parts(messages: Conversation) -> Iterator[Part]:
    for message in messages:
        yield from message["content"]


def _normal_part(part: Part | str) -> Part:
    """Return the part in one spelling: `{"type": kind, kind: source}`."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise RowError(f"A message's content holds {part!r:.80}. Use a string, or a list of parts with a `type`.")
    if hasattr(part, "medium"):  # a decoded part has this spelling already
        return part
    part = without_none(part)
    kind = part["type"] = _kind_of(part)
    if kind not in MEDIA:
        return part
    for alias in (f"{kind}_url", "url", "path", "base64"):
        if alias in part:
            source = part.pop(alias)
            if isinstance(source, Mapping) and "url" in source:
                source = source["url"]
            part.setdefault(kind, source)
    return part


def _kind_of(part: Part) -> str:
    if part.get("type"):
        return part["type"].removesuffix("_url")
    for kind in (*MEDIA, "text"):
        if kind in part:
            return kind
    raise RowError(f"A content part has no `type`; its keys are {list(part)}. Use one of text, {', '.join(MEDIA)}.")
