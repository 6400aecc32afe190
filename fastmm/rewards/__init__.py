"""Reward functions for common kinds of answer. Each factory returns an ordinary TRL reward function of its own name.

Each finds the answer that a reply declares, and scores 0 unless it can parse all of that answer. A reference that
cannot be parsed is a `RowError`.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from fastmm.media.sizes import BoxCoordinates
from fastmm.rewards import boxes, choices, json_leaves, numbers, texts
from fastmm.rewards.answers import marked_answer, tagged_answer, without_thinking
from fastmm.rewards.comparison import Comparison, Row
from fastmm.rewards.completions import FinalTurn, final_turn
from fastmm.rewards.quantities import Number
from fastmm.utils.errors import RowError

__all__ = ["box_iou", "choice", "exact_match", "json_fields", "number", "pattern", "text_similarity"]

Reward = Callable[..., list[float]]


def exact_match(column: str = "answer") -> Reward:
    """1 for the same text, apart from case, spacing, closing punctuation, and quotes or emphasis around it."""

    def read(reference: str, _: Row) -> str | None:
        return texts.plain_text(marked_answer(reference)) or None

    return Comparison("exact_match", column, "text", read, lambda reply, right, _: right in texts.answers(reply.text))


def number(tolerance: float = 0.0, column: str = "answer") -> Reward:
    """1 for the same value, within a relative `tolerance`. It may be 1,234.50, -3, 1 1/2, 50%, three or 3\\sqrt{2}."""
    if not 0 <= tolerance < float("inf"):
        raise ValueError(f"tolerance={tolerance!r} must be 0 or more. It is relative, so 0.05 allows 5%.")

    def score(reply: FinalTurn, right: Number, _: Row) -> float:
        return any(numbers.agree(found, right, tolerance) for found in numbers.of_reply(reply.text))

    expected = "one number (written as in -1,234.5, or in LaTeX)"
    return Comparison("number", column, expected, lambda reference, _: numbers.of_reference(reference), score)


def choice(column: str = "answer") -> Reward:
    """1 for the same option, as in "B", "(b)" or "The answer is B.". With `options` in the row, also by its text."""

    def score(reply: FinalTurn, right: str, row: Row) -> float:
        return choices.of_reply(reply.text, row) == right

    expected = "an option letter, or the text of one of the row's `options`,"
    return Comparison("choice", column, expected, choices.of_reference, score)


def box_iou(scale: float | Literal["pixels"] | None = None, column: str = "answer") -> Reward:
    """The mean IoU of `[x1, y1, x2, y2]` boxes under the best matching. A missing, extra or mislabelled box counts 0.

    The reference is in pixels of the row's first image, and the reply in the coordinates of the model's family.
    `scale=1000` says that the reply is in thousandths of the image, and `scale="pixels"` that it is in those pixels.
    """
    if scale not in (None, "pixels") and (isinstance(scale, str) or not scale > 0):
        raise ValueError(f"scale={scale!r} must be above 0, such as 1000 for thousandths, or 'pixels', or left out.")
    stated = None if scale is None or isinstance(scale, str) else BoxCoordinates((scale, scale))

    def score(reply: FinalTurn, right: list[boxes.Box], row: Row) -> float:
        found = boxes.of_reply(reply.text)
        if found is None:
            return 0.0
        size = None if scale == "pixels" else boxes.picture_size(row)
        if size is None and stated:
            raise RowError("box_iou(scale=...) needs the row's image, for its size. Add it, or leave scale out.")
        if size is not None:
            found = boxes.in_pixels(found, stated or reply.coordinates, size)
            right = boxes.in_pixels(right, None, size)
        return boxes.mean_iou(found, right)

    expected = "boxes [x1, y1, x2, y2], with x1 < x2 and y1 < y2,"
    return Comparison("box_iou", column, expected, lambda text, _: boxes.of_reference(text), score, list_is_answer=True)


def text_similarity(column: str = "answer") -> Reward:
    """1 minus the edit distance over the longer text's length, for transcripts and OCR. Spacing does not count."""

    def read(reference: str, _: Row) -> str | None:
        return texts.spaced_evenly(tagged_answer(reference)) or None

    def score(reply: FinalTurn, right: str, _: Row) -> float:
        return texts.similarity(reply.text, right)

    return Comparison("text_similarity", column, "text", read, score)


def json_fields(column: str = "answer") -> Reward:
    """The F1 of the JSON's leaves, each of which is a path and a value. The JSON may stand in prose or a code fence."""

    def score(reply: FinalTurn, right: json_leaves.Leaves, _: Row) -> float:
        found = json_leaves.of_reply(reply.text)
        return 0.0 if found is None else json_leaves.f1(found, right)

    return Comparison(
        "json_fields", column, "JSON", lambda text, _: json_leaves.of_reference(text), score, list_is_answer=True
    )


def pattern(regex: str | re.Pattern[str], column: str = "answer") -> Reward:
    """1 if `regex` is found in the answer. Tags that it names, such as `<think>`, are kept. No column is read."""
    try:
        compiled = re.compile(regex, re.DOTALL) if isinstance(regex, str) else regex
    except re.error as error:
        raise ValueError(f"{regex!r} is not a regular expression ({error}).") from None

    def shown(text: str) -> str:
        if "think>" in compiled.pattern:
            return text
        return without_thinking(text) if re.search("answer>|boxed|_of_box", compiled.pattern) else marked_answer(text)

    def pattern(completions: Sequence[object], prompts: Sequence[object] | None = None, **_: object) -> list[float]:
        replies = map(final_turn, completions, prompts or [None] * len(completions))
        return [float(compiled.search(shown(reply.text)) is not None) for reply in replies]

    return pattern
