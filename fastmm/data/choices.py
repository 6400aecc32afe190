"""Puts the options of a multiple-choice question, which data sets keep in columns of their own, into its prompt."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from string import ascii_uppercase

import numpy as np

from fastmm.data.literals import unpacked
from fastmm.data.messages import Conversation, Row
from fastmm.data.parts import is_given, text_of
from fastmm.utils.errors import RowError

_LISTS = ("options", "choices", "candidates", "answer_choices")
_ONE_EACH = ("{}", "option_{}", "option {}", "option{}", "choice_{}", "choice {}", "choice{}", "op{}")  # as `option_a`
_LETTERED = r"\(?{}\s*[.):\N{{FULLWIDTH COLON}}\N{{IDEOGRAPHIC COMMA}}]\s*"
_SEPARATORS = (r"\n", r"\|", r";", r", ")  # of options in one cell. The first that is there counts.


def take_options(row: Row, stored_names: Sequence[object]) -> list[str]:
    """Return the options' texts without their letters, and leave them in `row` as a list, for the rewards."""
    for name in _LISTS:
        options = _listed(row.get(name))
        if len(options) > 1:
            break
    else:
        name, options = "options", _in_columns(row, stored_names)
        if not options:
            return []
    if not all(options):
        raise RowError(
            f"Option {options.index('') + 1} of {options!r:.80} is empty. Fill it in. pandas reads the texts None and "
            "N/A as empty cells, unless it is given keep_default_na=False."
        )
    marks = [re.match(_LETTERED.format(letter), text) for letter, text in zip(ascii_uppercase, options, strict=False)]
    if len(marks) == len(options) and all(marks):
        options = [mark.string[mark.end() :] for mark in marks if mark]
    if name in ("options", "choices"):
        row[name] = options
    elif not is_given(row.get("options")):
        row["options"] = options
    return options


def with_options(messages: Conversation, options: Sequence[str]) -> Conversation:
    """Return the messages with the options after the last user's turn, unless a turn has them with their letters."""
    if len(options) > len(ascii_uppercase):
        lines = [f"- {option}" for option in options]
        patterns = [re.escape(_no_spaces(option)) for option in options]
    else:
        lettered = list(zip(ascii_uppercase, options, strict=False))
        lines = [f"{letter}. {option}" for letter, option in lettered]
        patterns = [rf"{letter}\W{{1,4}}{re.escape(_no_spaces(option))}" for letter, option in lettered]
    asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
    shown = _no_spaces("".join(text_of(message["content"]) for message in messages))
    if not asked or all(re.search(pattern, shown, re.IGNORECASE) for pattern in patterns):
        return messages

    turn, text = messages[asked[-1]], "\n" + "\n".join(lines)
    content = turn["content"]
    if isinstance(content, str):
        content = content.rstrip("\n") + text
    else:
        content = [*(content if isinstance(content, list) else [content]), {"type": "text", "text": text}]
    return [{**turn, "content": content} if message is turn else message for message in messages]


def _listed(cell: object) -> list[str]:
    """Read a list, a dict by letter, ARC's dict of `text` and `label`, or a cell of text that holds any of those."""
    cell = unpacked(cell)
    if isinstance(cell, str):
        return _split(cell)
    if isinstance(cell, Mapping):
        by_letter = sorted(cell) if all(len(str(key)) == 1 for key in cell) else []
        cell = cell.get("text", [cell[letter] for letter in by_letter])
    if not isinstance(cell, (list, tuple, np.ndarray)):
        return []
    items = [item.get("text") if isinstance(item, Mapping) else item for item in cell]
    return _texts(items)


def _texts(items: list[object]) -> list[str]:
    """Return the options, with "" for one that is missing, or none if they are not all text or numbers."""
    while items and not is_given(items[-1]):  # a question with fewer options than the others
        items.pop()
    if not all(item is None or np.isscalar(item) for item in items):
        return []
    return [_as_text(item) if is_given(item) else "" for item in items]


def _split(text: str) -> list[str]:
    if re.match(_LETTERED.format("A"), text):
        options, rest = [], text
        for letter in ascii_uppercase[1:]:
            following = re.search(rf"[\s,;|]+(?={_LETTERED.format(letter)})", rest)
            if following is None:
                break
            options.append(rest[: following.start()])
            rest = rest[following.end() :]
        if options:
            return [*options, rest.strip()]
    separator = next((separator for separator in _SEPARATORS if re.search(separator, text)), None)
    return [option.strip() for option in re.split(separator, text) if option.strip()] if separator else []


def _in_columns(row: Row, stored_names: Sequence[object]) -> list[str]:
    """Columns named `a` and `b` may as well hold a sum's terms, so the answer must be one of their letters or texts."""
    for spelling in _ONE_EACH:
        for marks in (ascii_uppercase.lower(), map(str, range(1, 27) if spelling != "{}" else ())):
            names = takewhile(row.__contains__, (spelling.format(mark) for mark in marks))
            options = _texts([row[name] for name in names])
            if len(options) < 2:
                continue
            answer = _as_text(row["answer"]).strip("(). ") if is_given(row.get("answer")) else None
            is_letter = answer is not None and answer.upper() in list(ascii_uppercase[: len(options)])
            has_capitals = "A" in (str(name).strip() for name in stored_names)
            if spelling != "{}" or is_letter or (has_capitals and answer in (None, *options)):
                return options
    return []


def _as_text(value: object) -> str:
    """A data frame makes floats of a column of whole numbers that has a gap."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _no_spaces(text: str) -> str:
    return "".join(text.split())
