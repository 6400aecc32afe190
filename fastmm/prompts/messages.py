"""From a dataset row to a conversation in which every medium stands where it belongs.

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
from fastmm.modalities import MEDIA

Part = dict[str, Any]
Conversation = list[dict[str, Any]]


_STILL = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?)$", re.IGNORECASE)


class RenderedPrompt(str):
    """A prompt string, and the media from its row's columns."""

    parts: Sequence[Part] = ()


def column_media(row: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The sources for each kind that the row has a column of. Either spelling may hold one source or a list."""
    found = {}
    for kind in MEDIA:
        plural, singular = (_sources(kind, row.get(column)) for column in (f"{kind}s", kind))
        if plural and singular and not same(plural, singular):
            raise RowError(f"The `{kind}` and `{kind}s` columns hold different media. Put them all in one column.")
        if kind in row or f"{kind}s" in row:
            found[kind] = plural or singular
    return found


def prompt_with_media(row: Mapping[str, Any]) -> Conversation | str:
    """The row's prompt, with the media of its columns in place."""
    prompt, columns = row.get("prompt"), column_media(row)
    if isinstance(prompt, str):
        rendered = RenderedPrompt(prompt)
        rendered.parts = [{"type": kind, kind: source} for kind, sources in columns.items() for source in sources]
        return rendered if rendered.parts else prompt
    if (
        not prompt
        or not isinstance(prompt, (list, tuple))
        or not all(isinstance(m, Mapping) and "role" in m for m in prompt)
    ):
        raise RowError(
            f"`prompt` must be a string or a list of messages with a `role`, but is {prompt!r:.80}. The row's columns "
            f"are {list(row)}. fastmm.load_data converts other layouts."
        )
    return place_media(list(prompt), columns)


def with_parts(conversation: Conversation) -> Conversation:
    """A copy in which each content is a list of parts, each source stands under its kind, and nothing is None."""
    messages = []
    for message in conversation:
        message = {key: value for key, value in message.items() if value is not None}
        content = message.get("content", "")
        parts = content if isinstance(content, (list, tuple)) else [content]
        messages.append({**message, "content": [_tidy(part) for part in parts]})
    return messages


def place_media(conversation: Conversation, columns: Mapping[str, list[Any]]) -> Conversation:
    """Put each column's media at the tags or placeholders of their kind, or else before the first user turn's text."""
    messages = with_parts(conversation)
    for message in messages if columns else ():
        message["content"] = [piece for part in message["content"] for piece in _split_at_tags(part, list(columns))]
    leading: list[Part] = []
    for kind in MEDIA:
        sources = columns.get(kind, [])
        empty = [part for part in _parts(messages) if part["type"] == kind and kind not in part]
        if not empty:
            leading += [{"type": kind, kind: source} for source in sources]
        elif len(empty) != len(sources):
            raise RowError(
                f"The prompt has {len(empty)} {kind} placeholder(s) or <{kind}> tag(s), but the row has "
                f"{len(sources)} {kind}(s). Give one {kind} for each, or leave them all out."
            )
        else:
            for part, source in zip(empty, sources, strict=True):
                part[kind] = source
    if leading:
        first = next((message for message in messages if message.get("role") == "user"), None)
        if first is None:
            raise RowError("The row has media, but its prompt has no user turn to put them in. Add one.")
        first["content"] = leading + first["content"]
    return messages


def media_parts(prompt: Conversation | str) -> list[Any]:
    """The media in a prompt, in order."""
    if isinstance(prompt, str):
        return list(getattr(prompt, "parts", ()))
    return [part for part in _parts(with_parts(prompt)) if part["type"] in MEDIA]


def ends_in_answer(prompt: Conversation | str) -> bool:
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def idle_tags(prompt: Conversation | str) -> list[str]:
    """The kinds whose tags are still in the text, because the row has no column of that kind."""
    texts = [] if isinstance(prompt, str) else [part.get("text", "") for part in _parts(with_parts(prompt))]
    return [kind for kind in MEDIA if any(f"<{kind}>" in text for text in texts)]


def text_only(conversation: Conversation) -> Conversation:
    """A copy without media, each content one string, as the template of a text model expects."""
    return [
        {**message, "content": "".join(part["text"] for part in tidied["content"] if part["type"] == "text")}
        if isinstance(message.get("content"), (list, dict))
        else message
        for message, tidied in zip(conversation, with_parts(conversation), strict=True)
    ]


def same(left: Any, right: Any) -> bool:
    """Equality that looks inside lists, dicts, images and arrays."""
    if left is right:
        return True
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, (np.ndarray, torch.Tensor)) or isinstance(right, (np.ndarray, torch.Tensor)):
        return type(left) is type(right) and left.shape == right.shape and bool((left == right).all())
    return bool(left == right)


def _sources(kind: str, cell: Any) -> list[Any]:
    listed = isinstance(cell, (list, tuple)) and not _is_one_medium(kind, cell)
    return [
        item for item in (cell if listed else [cell]) if item is not None and not (isinstance(item, str) and not item)
    ]


def _is_one_medium(kind: str, items: Sequence[Any]) -> bool:
    """Whether a list is one medium, as its numbers or its frames, and not a list of media."""
    depth, first = 0, items
    while isinstance(first, (list, tuple)) and first:
        depth, first = depth + 1, first[0]
    if kind == "audio":  # samples, or an array and its rate. Stereo lists must be wrapped in one more list.
        return any(isinstance(item, numbers.Number) for item in items[:2])
    if isinstance(first, numbers.Number):
        return depth <= (3 if kind == "image" else 4)
    is_still = isinstance(first, (str, os.PathLike)) and _STILL.search(os.fspath(first))
    return (
        kind == "video"
        and depth == 1
        and bool(is_still or isinstance(first, Image.Image) or getattr(first, "ndim", 0) == 3)
    )


def _split_at_tags(part: Part, kinds: Sequence[str]) -> list[Part]:
    pieces = re.split(f"<({'|'.join(kinds)})>", part.get("text", "")) if part["type"] == "text" else []
    if len(pieces) < 2:
        return [part]
    return [{"type": piece} if at % 2 else {"type": "text", "text": piece} for at, piece in enumerate(pieces) if piece]


def _parts(messages: Conversation) -> Iterator[Part]:
    return (part for message in messages for part in message["content"])


def _tidy(part: Part | str) -> Part:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise RowError(f"A message's content holds {part!r:.80}. Use a string, or a list of parts with a `type`.")
    if hasattr(part, "medium"):  # already tidied and decoded
        return part
    part = {key: value for key, value in part.items() if value is not None}  # Arrow gives every part every field
    kind = part.get("type") or next((key for key in (*MEDIA, "text") if key in part), None)
    if kind is None:
        raise RowError(f"A content part has no `type`; its keys are {list(part)}. Use one of text, {', '.join(MEDIA)}.")
    kind = part["type"] = kind.removesuffix("_url")
    for alias in (f"{kind}_url", "url", "path", "base64") if kind in MEDIA else ():
        if alias in part:
            source = part.pop(alias)
            part.setdefault(kind, source["url"] if isinstance(source, Mapping) and "url" in source else source)
    return part
