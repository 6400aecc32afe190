"""Reading JSON from a text, as the set of its leaves."""

import json
import re
from collections.abc import Hashable, Iterator
from itertools import islice

from fastmm.data.literals import unpacked
from fastmm.rewards.answers import bracket_end, declarations, tagged_answer

Leaves = frozenset[Hashable]  # each is a path and its value

_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_CITATION = re.compile(r"\[\d{1,3}(?:, ?\d{1,3})*\]|\[ ?\]|\{\}")
_OPENINGS_TRIED = 256


def of_reply(reply: str) -> Leaves | None:
    """Return the leaves of the last object or list, within the last code fence that has one if any does.

    A bracket such as `[1]` counts only where there is nothing else, or where it is declared to be the answer.
    """
    text = tagged_answer(reply)
    for passage in [*_FENCE.findall(text)[::-1][:8], text]:
        values = list(_values_in(passage))
        declared = next(declarations(passage), "").strip("*_. \n")
        whole = [value for value in values if not _CITATION.fullmatch(value[0]) or value[0] == declared]
        if values:
            return (whole or values)[-1][1]
    return None


def of_reference(reference: str) -> Leaves | None:
    """Return the leaves of a reference that holds one object or list, and nothing else that looks like JSON."""
    text = tagged_answer(reference)
    if not isinstance(value := unpacked(text), str):  # also as pandas writes a dict into a CSV file
        text = json.dumps(value, default=str)
    text = (_FENCE.findall(text) or [text])[-1]
    values = list(_values_in(text))
    if len(values) != 1 or re.search(r"[{\[\]]", text.replace(values[0][0], "").replace("\\boxed{", "")):
        return None
    return values[0][1]


def f1(found: Leaves, right: Leaves) -> float:
    """Return the harmonic mean of precision and recall."""
    return 2 * len(found & right) / (len(found) + len(right)) if found or right else 1.0


def _values_in(text: str) -> Iterator[tuple[str, Leaves]]:
    """Each outermost object or list, as its text and its leaves."""
    reached = 0
    openings = (opening.start() for opening in re.finditer(r"[{\[]", text) if opening.start() >= reached)
    for start in islice(openings, _OPENINGS_TRIED):
        try:
            value, reached = json.JSONDecoder(strict=False).raw_decode(text, start)
            yield text[start:reached], frozenset(_leaves(value, ()))
        except json.JSONDecodeError as error:  # skip broken JSON whole, so that no part of it counts as the answer
            looks_like_json = '"' in text[start : error.pos]
            reached = (bracket_end(text, start, "{[", "}]") or len(text)) if looks_like_json else error.pos
        except (ValueError, RecursionError):
            return


def _leaves(value: object, path: tuple[str | int, ...]) -> Iterator[Hashable]:
    """Yield each path with its value. Nulls are left out, since Arrow fills each row's missing keys with them."""
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, key))
    elif value is not None:
        yield path, isinstance(value, bool), value  # to Python, true is 1
