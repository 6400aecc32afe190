"""Recovers values that storage has changed: lists and dicts stored as text, and numbers stored in another type."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastmm.utils.errors import RowError

MAX_TOKENS = 200_000  # Python's parser takes about a kilobyte of memory for each token

_TOKEN = re.compile(
    r"""b?'[^'\\]*(?:\\.[^'\\]*)*' | b?"[^"\\]*(?:\\.[^"\\]*)*" | array\( | ,\s*dtype=[^)]* | [\w.+-]+ | \S""",
    re.VERBOSE,
)
_OPENING = re.compile(r"\s*[\[{]")
_TURNS = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content)['"]\s*:""", re.IGNORECASE)
_TEXT_AFTER_LIST = re.compile(r"\}\s*\]\s*[^\s,})\]]")  # as in a question about a conversation that it quotes
_ROLE_AND_CONTENT = ({"role", "content"}, {"from", "value"})
_PART_TYPES = ("text", "image", "video", "audio", "image_url", "video_url", "audio_url", "input_audio")


def unpacked(value: object) -> object:
    """Parse a string that holds a list or dict, as JSON, Python or NumPy print it. Return other values unchanged."""
    if not isinstance(value, str) or not _OPENING.match(value):
        return value
    for parse in (json.loads, _python_literal):
        try:
            return parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return value


def whole_as_int(value: Any) -> Any:
    """Return 3.0 as 3, and any other value as it is. Arrow and pandas make floats of an integer column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def float32_as_decimal(value: Any) -> Any:
    """Return the value with each widened float32 in it as its shortest decimal, such as 2.7 for 2.700000047683716."""
    if isinstance(value, list):
        return list(map(float32_as_decimal, value))
    if isinstance(value, dict):
        return {key: float32_as_decimal(item) for key, item in value.items()}
    is_float32 = isinstance(value, float) and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_float32 else value


def stored_turns(text: str) -> object | None:
    """Return the messages that are serialized in `text`, or None if it is ordinary text."""
    value = unpacked(text)
    if isinstance(value, str) and _TURNS.match(text) and not _TEXT_AFTER_LIST.search(text):
        raise RowError(f"The prompt looks like a list of messages, but is not valid JSON: {text!r:.80}. Repair it.")
    if _are_parts(value):
        return [{"role": "user", "content": value}]
    first = unpacked(value[0]) if isinstance(value, list) and value else value
    names = {str(name).lower() for name in first} if isinstance(first, dict) else set()
    return value if any(pair <= names for pair in _ROLE_AND_CONTENT) else None


def with_stored_parts(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return a user or system turn with its content parsed, if that is a list of parts serialized as text."""
    parts = unpacked(turn.get("content"))
    if turn["role"] in ("user", "system") and _are_parts(parts):
        return {**turn, "content": parts}
    return dict(turn)


def _are_parts(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in value)


def _python_literal(text: str) -> object:
    """Parse a list or dict as Python or NumPy prints it. NumPy omits commas, and writes `array(..., dtype=object)`."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token.startswith(",") and "dtype" in token:
            continue
        if token == "array(":
            token = "("
        if tokens and tokens[-1] not in "([{,:" and token not in ")]},:":
            tokens.append(",")
        tokens.append(token)
        if len(tokens) > MAX_TOKENS:
            raise ValueError("it is too long")
    value = ast.literal_eval("".join(tokens))
    if not isinstance(value, (list, dict)):
        raise ValueError("it is no list or dict")
    return value
