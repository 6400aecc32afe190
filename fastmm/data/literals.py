"""Reads lists and dicts that were stored as text: as JSON, as Python prints them, or as NumPy does."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from fastmm.utils.errors import RowError

MAX_TOKENS = 200_000  # Python's parser takes about a kilobyte for each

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
    """Return the list or dict that a string spells. Any other value comes back as it is."""
    if not isinstance(value, str) or not _OPENING.match(value):
        return value
    for parse in (json.loads, _python_literal):
        try:
            return parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return value


def stored_turns(text: str) -> object | None:
    """Return the turns that `text` spells, or None if it is ordinary text."""
    value = unpacked(text)
    if isinstance(value, str) and _TURNS.match(text) and not _TEXT_AFTER_LIST.search(text):
        raise RowError(f"The prompt looks like a list of messages, but is not valid JSON: {text!r:.80}. Repair it.")
    if _are_parts(value):
        return [{"role": "user", "content": value}]
    first = value
    if isinstance(value, list) and value:
        first = unpacked(value[0])
    if isinstance(first, dict):
        names = {str(name).lower() for name in first}
        if any(pair <= names for pair in _ROLE_AND_CONTENT):
            return value
    return None


def with_stored_parts(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return the turn with the content parts that its text spells, if it does. An answer or a tool's result is text."""
    parts = unpacked(turn.get("content"))
    if turn["role"] in ("user", "system") and _are_parts(parts):
        return {**turn, "content": parts}
    return dict(turn)


def _are_parts(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in value)


def _python_literal(text: str) -> object:
    """NumPy prints no commas between items, and wraps a nested list in `array(..., dtype=object)`."""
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
