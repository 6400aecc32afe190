"""One record in another trainer's layout, to TRL's row: `prompt`, the media columns, and whatever else it has."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastmm.errors import RowError
from fastmm.media.sources import is_path
from fastmm.modalities import MEDIA
from fastmm.prompts.messages import Conversation

PROMPT_KEYS = ("prompt", "messages", "conversations", "conversation", "problem", "instruction", "question", "query")
MEDIA_KEYS = tuple(f"{kind}{plural}" for kind in MEDIA for plural in ("", "s"))
STRUCTURED_KEYS = (*PROMPT_KEYS[:4], *MEDIA_KEYS, "history", "reward_model", "extra_info")

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {"function_call": "assistant"}
_RENDERED = re.compile(r"<\|\w+\|>|<start_of_turn>|\[INST\]|\bUSER: ")


def normal_key(key: Any) -> str:
    return str(key).strip().lower()


def to_row(record: Any, folder: Path | None, with_media: bool) -> dict[str, Any]:
    """Relative paths start at `folder`. A bare string `prompt` becomes a user turn if the data have media."""
    if not isinstance(record, Mapping):
        raise RowError(f"It is {record!r:.60}, and not a record of named fields.")
    row = _lowered(record)
    key = next((key for key in PROMPT_KEYS if row.get(key) is not None and len(str(row[key]))), None)
    if key is None:
        raise RowError(f"It has no prompt: its fields are {list(row)}. Fill one of {', '.join(PROMPT_KEYS)}.")
    source = row.pop(key)
    final = row.get("output" if key == "instruction" else "response")
    if isinstance(source, (list, tuple)):
        prompt: Any = [as_message(message) for message in source]
        if prompt and prompt[-1]["role"] == "assistant":
            final = _text(prompt.pop()["content"])
        if not prompt:
            raise RowError(f"`{key}` has no turn before the answer. Add the user's turn.")
    elif key == "prompt" and not row.get("system") and (not with_media or _RENDERED.search(str(source))):
        prompt = str(source)
    else:
        text = f"{source}\n{row['input']}" if key == "instruction" and row.get("input") else str(source)
        prompt = [*_history(row.pop("history", None)), {"role": "user", "content": text}]
    if isinstance(prompt, list) and row.get("system") and prompt[0]["role"] != "system":
        prompt.insert(0, {"role": "system", "content": row["system"]})

    judged = row.get("reward_model")
    truth = _lowered(judged).get("ground_truth") if isinstance(judged, Mapping) else None
    answer = next(
        (value for value in (row.get("answer"), truth, final, row.get("solution")) if value is not None), None
    )
    if final is not None and final != answer:
        row.setdefault("response", final)
    if answer is not None:
        row |= {"answer": answer, "solution": answer if row.get("solution") is None else row["solution"]}
    if folder is not None:
        row |= {key: located(row[key], folder) for key in MEDIA_KEYS if key in row}
        for message in prompt if isinstance(prompt, list) else ():
            if isinstance(message["content"], list):
                message["content"] = [
                    located(part, folder) if isinstance(part, dict) else part for part in message["content"]
                ]
    return {"prompt": prompt, **row}


def located(source: Any, folder: Path) -> Any:
    """`source`, with each relative path in it made absolute: beside the data file, or else where it exists."""
    if isinstance(source, list):
        return [located(item, folder) for item in source]
    if isinstance(source, dict) and not source.get("bytes"):
        keys = ("path", "url", *MEDIA, *(f"{kind}_url" for kind in MEDIA))
        return {key: located(value, folder) if key in keys else value for key, value in source.items()}
    if not isinstance(source, str) or not source or not is_path(source):
        return source
    names = [Path(name).expanduser() for name in (source, source.strip().replace("\\", "/"))]
    places = [(base / name).absolute() for base in (folder, Path()) for name in names]
    return str(next((place for place in places if place.exists()), places[0]))


def _lowered(record: Mapping[Any, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in record.items():
        if value is not None and lowered.get(normal_key(key)) is not None:
            raise RowError(f"It has the field `{normal_key(key)}` twice, in different letter case. Remove one.")
        if lowered.get(normal_key(key)) is None:
            lowered[normal_key(key)] = value
    return lowered


def as_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RowError(f"A turn is {message!r:.60}. Give each turn as a record with `role` and `content`.")
    fields = {key: value for key, value in _lowered(message).items() if value is not None}
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", ""))
    if normal_key(role) not in _ROLES:
        raise RowError(f"A turn has the role {role!r}. Use one of {', '.join(sorted(_ROLES))}.")
    if isinstance(content, list):
        content = [_part(part) if isinstance(part, Mapping) else part for part in content]
    elif not isinstance(content, (str, Mapping)):
        content = json.dumps(content)
    return {"role": _ROLES[normal_key(role)], "content": content, **fields}


def _part(part: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in _lowered(part).items() if value is not None}
    return {**fields, "type": normal_key(fields["type"])} if "type" in fields else fields


def _history(pairs: Any) -> Conversation:
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs or ()):
        raise RowError(f"`history` is {pairs!r:.60}. Give it as a list of [question, answer] pairs.")
    return [
        {"role": role, "content": text}
        for pair in pairs or ()
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in parts)
