"""Converts one record from another trainer's layout to TRL's row: `prompt`, the media columns, and all the rest."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastmm.errors import RowError
from fastmm.media.sources import Source, is_path
from fastmm.prompts.messages import Conversation, Message, Part, Row, without_none

PROMPT_KEYS = ("prompt", "messages", "conversations", "conversation", "problem", "instruction", "question", "query")
MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
STRUCTURED_KEYS = (*PROMPT_KEYS[:4], *MEDIA_KEYS, "history", "reward_model", "extra_info")  # these may hold lists

_PATH_KEYS = ("path", "url", "image", "video", "audio", "image_url", "video_url", "audio_url")
_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
}
_RENDERED = re.compile(r"<\|\w+\|>|<start_of_turn>|\[INST\]|\bUSER: ")  # marks that a chat template leaves


def normal_key(key: object) -> str:
    """Return a field's name in lower case, without white space around it."""
    return str(key).strip().lower()


def to_row(record: object, folder: Path | None, with_media: bool) -> Row:
    """Convert one record. Relative paths start at `folder`.

    If the data have media, a bare string `prompt` becomes a user turn, so that the media have a place.
    """
    if not isinstance(record, Mapping):
        raise RowError(f"It is {record!r:.60}, and not a record of named fields.")
    row = _with_normal_keys(record)
    prompt, response = _pop_prompt(row, with_media)
    _set_answer(row, response)
    if folder is not None:
        _resolve_paths(row, prompt, folder)
    return {"prompt": prompt, **row}


def as_message(turn: object) -> Message:
    """Return a turn with `role` and `content`, from those keys or from ShareGPT's `from` and `value`."""
    if not isinstance(turn, Mapping):
        raise RowError(f"A turn is {turn!r:.60}. Give each turn as a record with `role` and `content`.")
    fields = without_none(_with_normal_keys(turn))
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", ""))
    if normal_key(role) not in _ROLES:
        raise RowError(f"A turn has the role {role!r}. Use one of {', '.join(sorted(_ROLES))}.")
    if isinstance(content, list):
        content = list(map(_as_part, content))
    elif not isinstance(content, (str, Mapping)):
        content = json.dumps(content)
    return {"role": _ROLES[normal_key(role)], "content": content, **fields}


def _pop_prompt(row: Row, with_media: bool) -> tuple[Conversation | str, object]:
    """Take the prompt out of `row`. Return it, and the response to it if the row has one."""
    key = _prompt_key(row)
    source = row.pop(key)
    response = row.get("output" if key == "instruction" else "response")

    if isinstance(source, (list, tuple)):
        messages = list(map(as_message, source))
        if messages and messages[-1]["role"] == "assistant":
            response = _text_of(messages.pop()["content"])
        if not messages:
            raise RowError(f"`{key}` has no turn before the answer. Add the user's turn.")
    else:
        text = str(source)
        if key == "prompt" and not row.get("system") and (not with_media or _RENDERED.search(text)):
            return text, response
        if key == "instruction" and row.get("input"):
            text = f"{text}\n{row['input']}"
        messages = [*_history(row.pop("history", None) or ()), {"role": "user", "content": text}]

    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return messages, response


def _prompt_key(row: Row) -> str:
    for key in PROMPT_KEYS:
        if row.get(key) is not None and str(row[key]):
            return key
    for key in PROMPT_KEYS:
        if key in row:
            raise RowError(f"It has no prompt: `{key}` is empty. Fill it in, or remove the row.")
    raise RowError(f"It has no prompt: its fields are {list(row)}. Fill one of {', '.join(PROMPT_KEYS)}.")


def _set_answer(row: Row, response: object) -> None:
    """Give the reference answer as both `answer` and `solution`, and keep a response that differs from it."""
    ground_truth = None
    if isinstance(row.get("reward_model"), Mapping):  # verl
        ground_truth = _with_normal_keys(row["reward_model"]).get("ground_truth")
    for answer in (row.get("answer"), ground_truth, response, row.get("solution")):
        if answer is not None:
            break
    else:
        return
    if response is not None and response != answer:
        row.setdefault("response", response)
    row["answer"] = answer
    if row.get("solution") is None:
        row["solution"] = answer


def _resolve_paths(row: Row, prompt: Conversation | str, folder: Path) -> None:
    """Make each relative path absolute, in the row's media columns and in the prompt's parts."""
    for key in MEDIA_KEYS:
        if key in row:
            row[key] = _resolved(row[key], folder)
    if isinstance(prompt, str):
        return
    for message in prompt:
        if not isinstance(message["content"], list):
            continue
        for index, part in enumerate(message["content"]):
            if isinstance(part, dict):  # a string here is text
                message["content"][index] = _resolved(part, folder)


def _resolved(source: Source, folder: Path) -> Source:
    """Return `source` with each relative path in it made absolute."""
    if isinstance(source, list):
        return [_resolved(item, folder) for item in source]
    if isinstance(source, dict) and not source.get("bytes"):
        resolved = dict(source)
        for key in source.keys() & _PATH_KEYS:
            resolved[key] = _resolved(source[key], folder)
        return resolved
    if isinstance(source, str) and source and is_path(source):
        return str(_find_file(source, folder))
    return source


def _find_file(name: str, folder: Path) -> Path:
    """Look in `folder` and then in the working directory, for the name as it is and as one written on Windows."""
    for base in (folder, Path()):
        for spelling in (name, name.strip().replace("\\", "/")):
            path = (base / Path(spelling).expanduser()).absolute()
            if path.exists():
                return path
    return (folder / Path(name).expanduser()).absolute()


def _with_normal_keys(record: Mapping[Any, Any]) -> Row:
    fields: Row = {}
    for key, value in record.items():
        name = normal_key(key)
        if fields.get(name) is None:
            fields[name] = value
        elif value is not None:
            raise RowError(f"It has the field `{name}` twice, in different letter case. Remove one.")
    return fields


def _as_part(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    fields = without_none(_with_normal_keys(part))
    if "type" in fields:
        fields["type"] = normal_key(fields["type"])
    return fields


def _history(pairs: Sequence[object]) -> Conversation:
    """Return the turns of Alpaca's `history`."""
    messages = []
    for pair in pairs:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            raise RowError(f"`history` is {pairs!r:.60}. Give it as a list of [question, answer] pairs.")
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    return messages


def _text_of(content: str | Part | list[str | Part]) -> str:
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, str):
        return content
    return content.get("text", "")
