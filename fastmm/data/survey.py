"""Finding out whether a dataset has media, without decoding any."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from fastmm.data.columns import MEDIA_KEYS, TEACHER_IMAGES, column_media, other_columns
from fastmm.data.layouts import as_messages
from fastmm.data.messages import media_parts
from fastmm.data.rows import READ_ERRORS, Rows, as_dataset, without_media
from fastmm.utils.errors import RowError

FIRST_ROWS = 100  # are searched for media under unusual names. Of a stream, only these are read
_CONVERSATIONS = ("prompt", "messages", "conversations", "completion", "chosen", "rejected")


def media_in(rows: Rows | None) -> list[str]:
    """Return the kinds of media of the first row that has any. `rows` may also be a dict of datasets."""
    if isinstance(rows, dict):
        return [kind for split in rows.values() for kind in media_in(split)]
    try:
        for number, row in enumerate(undecoded_rows(rows)):
            if kinds := _kinds_in(row, looks_everywhere=number < FIRST_ROWS):
                return kinds
    except READ_ERRORS:  # only an image column decodes as it is read
        return ["image"]
    return []


def undecoded_rows(rows: Rows | None) -> Iterator[Mapping[str, Any]]:
    """Yield the rows of a dataset, or the first ones of a stream or of one that transforms its rows."""
    if not isinstance(rows, (list, tuple)) and not hasattr(rows, "features"):  # another stream may run only once
        return iter(())
    every_row = without_media(list(rows) if isinstance(rows, tuple) else rows)
    return islice(as_dataset(rows), FIRST_ROWS) if every_row == () and rows != () else iter(every_row)


def _kinds_in(row: Mapping[str, Any], looks_everywhere: bool) -> list[str]:
    if not isinstance(row, Mapping):
        return []
    try:
        kinds = [kind for kind, sources in column_media(row).items() if sources]
    except RowError:  # two columns of one kind disagree, which training reports with the row's number
        return [name.removesuffix("s") for name in MEDIA_KEYS if row.get(name) is not None]
    for name in _CONVERSATIONS:
        kinds += _kinds_in_turns(row.get(name))
    if row.get(TEACHER_IMAGES):
        kinds.append("image")
    if looks_everywhere:
        kinds += [column.kind for column in other_columns(row) if column.can_be_shown and column.is_found]
    return list(dict.fromkeys(kinds))


def _kinds_in_turns(turns: object) -> list[str]:
    if not isinstance(turns, (list, tuple)) or all(map(_is_plain_text, turns)):
        return []
    try:
        return [part["type"] for part in media_parts(as_messages(turns))]
    except RowError:  # not a conversation
        return []


def _is_plain_text(turn: object) -> bool:
    if not isinstance(turn, Mapping):
        return True
    return isinstance(turn.get("content", ""), str) and turn.keys().isdisjoint(MEDIA_KEYS)
