"""From a dataset row to a conversation in which every medium stands where it belongs.

A conversation is a list of messages, and a medium is a part such as `{"type": "image", "image": source}`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fastmm.modalities import MEDIA

Part = dict[str, Any]
Conversation = list[dict[str, Any]]


class RowError(ValueError):
    """A dataset row cannot be used as it is."""


def column_media(row: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The sources in the row's media columns, by kind. Either spelling may hold one source or a list."""
    found = {}
    for kind in MEDIA:
        plural, singular = (_as_list(row.get(column)) for column in (f"{kind}s", kind))
        if plural and singular and not same(plural, singular):
            raise RowError(f"The `{kind}` and `{kind}s` columns hold different media. Put them all in one column.")
        if plural or singular:
            found[kind] = plural or singular
    return found


def with_parts(conversation: Conversation) -> Conversation:
    """A copy in which each content is a list of parts, each source stands under its kind, and nothing is None."""
    messages = []
    for message in conversation:
        message = {key: value for key, value in message.items() if value is not None}
        content = message.get("content", "")
        parts = [content] if isinstance(content, (str, dict)) else content
        messages.append({**message, "content": [_tidy(part) for part in parts]})
    return messages


def place_media(conversation: Conversation, columns: Mapping[str, list[Any]]) -> Conversation:
    """Put each column's media at the placeholders of their kind, or else before the text of the first user turn."""
    messages = with_parts(conversation)
    leading: list[Part] = []
    for kind in MEDIA:
        sources = columns.get(kind, [])
        empty = [part for part in _parts(messages) if part["type"] == kind and kind not in part]
        if not empty:
            leading += [{"type": kind, kind: source} for source in sources]
        elif len(empty) != len(sources):
            raise RowError(
                f"The prompt has {len(empty)} {kind} placeholder(s), but the row has {len(sources)} {kind}(s). "
                f"Give one {kind} for each placeholder, or leave the placeholders out."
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


def media_parts(prompt: Conversation | str) -> list[Part]:
    """The media in a conversation, in order."""
    return [] if isinstance(prompt, str) else [part for part in _parts(with_parts(prompt)) if part["type"] in MEDIA]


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


def _as_list(cell: Any) -> list[Any]:
    return [item for item in (cell if isinstance(cell, (list, tuple)) else [cell]) if item is not None]


def _parts(messages: Conversation) -> Iterator[Part]:
    return (part for message in messages for part in message["content"])


def _tidy(part: Part | str) -> Part:
    if isinstance(part, str):
        return {"type": "text", "text": part}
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
