"""Returns a row's prompt with the media of its columns in place, each with its options."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastmm.data.columns import column_media, other_columns, same, substitute_columns
from fastmm.data.grounding import Grounding
from fastmm.data.literals import stored_turns, with_stored_parts
from fastmm.data.messages import (
    Conversation,
    RenderedPrompt,
    as_parts,
    check_conversation,
    check_text,
    media_parts,
    parts_of,
    place_media,
    with_parts,
)
from fastmm.data.options import OPTIONS
from fastmm.data.parts import Part, is_given, normal_key, without_none
from fastmm.media import MEDIA
from fastmm.media.sources import Source
from fastmm.utils.errors import RowError
from fastmm.utils.logging import warn_once

Notes = dict[str, str]  # warnings by topic, which `check` reports and other callers give to `warn_notes`

# A column with an option's name sets that option for the row's media. These names as often describe the file or hold
# the answer, so they only cause a warning, as do the names that merely resemble a video's options.
_AMBIGUOUS_OPTIONS = ("fps", "num_frames", "video_start", "video_end", "audio_start", "audio_end")
_VIDEO_LOOKALIKES = ("video_fps", "video_max_frames", "video_max_pixels", "min_frames", "total_pixels")
_OPTION_DICTS = ("chat_template_kwargs", "mm_processor_kwargs")  # ms-swift's and vLLM's columns, which always apply


def warn_notes(notes: Mapping[str, str]) -> None:
    """Give each warning, unless this run has had one on its topic."""
    for topic, note in notes.items():
        warn_once(note, topic)


def prompt_with_media(
    row: Mapping[str, Any], kinds: Sequence[str] = MEDIA, notes: Notes | None = None
) -> Conversation | str:
    """Return the row's prompt, with the media of its columns in place.

    `kinds` are the media that the model takes. `notes` gains whatever was assumed, or left unused.
    """
    notes = {} if notes is None else notes
    prompt = row.get("prompt")
    if isinstance(prompt, str):
        check_text(prompt)
        if stored_turns(prompt) is not None:
            raise RowError("`prompt` holds messages that are stored as text. Pass the rows through fastmm.load_data.")
        text = Grounding(row).fill(prompt)
        columns = _columns(row, text, kinds, notes)
        parts = [part for kind in MEDIA for part in as_parts(kind, columns.get(kind, []))]
        _apply_options(row, parts, notes)
        return RenderedPrompt.of(text, parts) if parts else text

    check_conversation(prompt, row)
    messages = with_parts(list(map(with_stored_parts, row["prompt"])))
    check_text(messages)
    messages = Grounding(row).fill(messages)
    messages = place_media(messages, _columns(row, messages, kinds, notes))
    for message in messages:
        _apply_options(message, message["content"], notes)
    _apply_options(row, list(parts_of(messages)), notes)
    for kind in kinds:
        if _has_tag(messages, kind):
            note = f"A prompt has the tag <{kind}>, but the data have no `{kind}s` column, so it stays as text."
            notes[f"idle {kind} tag"] = note
    return messages


def _columns(
    row: Mapping[str, Any], prompt: Conversation | str, kinds: Sequence[str], notes: Notes
) -> dict[str, list[Source]]:
    """Return the sources by kind. Non-standard columns are used if the row has no media, or an unfilled placeholder."""
    columns = column_media(row)
    others = list(other_columns(row))
    if not others:
        return columns
    parts = media_parts(prompt)
    present = {kind for kind, sources in columns.items() if sources}
    present |= {part["type"] for part in parts if part["type"] in part}
    has_placeholder = {kind for kind in MEDIA if _has_tag(prompt, kind)}
    has_placeholder |= {part["type"] for part in parts if part["type"] not in part}

    used = set()
    for kind in kinds:
        if columns.get(kind) or (present and kind not in has_placeholder):
            continue
        chosen = substitute_columns(others, kind)
        if chosen:
            columns[kind] = [source for column in chosen for source in column.sources]
        for column in chosen:
            used.add(column.name)
            notes[f"used column {column.name}"] = (
                f"The column `{column.name}` is given to the model as its {kind}. If it is only for the reward "
                f"functions, name it `reference_{column.name}`."
            )

    present |= {kind for kind, sources in columns.items() if sources}
    for column in others:
        is_copy = column.is_provenance or same(column.sources, columns.get(column.kind))
        is_expected = (column.is_for_rewards and present) or (is_copy and column.kind in present)
        if column.name not in used and not is_expected:
            remedy = f" To show it, put it in the `{column.kind}s` column." if column.kind in kinds else ""
            notes[f"unused column {column.name}"] = (
                f"The model is not given the {column.kind} in the column `{column.name}`.{remedy}"
            )
    return columns


def _has_tag(prompt: Conversation | str, kind: str) -> bool:
    if isinstance(prompt, str):
        return f"<{kind}>" in prompt
    return any(part["type"] == "text" and f"<{kind}>" in part["text"] for part in parts_of(prompt))


def _apply_options(fields: Mapping[str, Any], parts: Sequence[Part], notes: Notes) -> None:
    """Give each medium among `parts` the options that stand in its row or its turn, unless it has its own."""
    given = {normal_key(name).replace(" ", "_"): value for name, value in fields.items() if is_given(value)}
    explicit = {}
    for name in _OPTION_DICTS:
        if isinstance(given.get(name), Mapping):
            explicit.update(without_none(given[name]))
    for part in parts:
        kind = part["type"]
        lookalikes = _VIDEO_LOOKALIKES if kind == "video" else ()
        for name in OPTIONS.get(kind, ()) + lookalikes:
            if name in part:
                continue
            if name in explicit:
                part[name] = explicit[name]
            elif name in given and name in _AMBIGUOUS_OPTIONS + _VIDEO_LOOKALIKES:
                notes[f"unused option {name}"] = (
                    f"The column `{name}` is taken as data, and does not change how the {kind} is read. An option "
                    "takes effect beside the path, as in {'video': {'path': 'a.mp4', 'fps': 1}}."
                )
            elif name in given:
                part[name] = _cell_value(name, given[name])


def _cell_value(name: str, cell: object) -> object:
    """Return an option's value from a cell, which CSV gives as text. "1.000" is refused, since it may mean 1000."""
    if not isinstance(cell, str):
        return cell
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if not re.fullmatch(r"\d+(\.0)?|\d+(\.\d+)?e\+?\d+", cell.lower()):
        raise RowError(f"`{name}` is {cell!r:.60}. Give a whole number without separators, or true or false.")
    return float(cell)
