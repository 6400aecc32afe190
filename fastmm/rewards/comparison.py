"""The reward function behind each factory: parse the completion and its reference, and compare the two."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from fastmm.errors import RowError
from fastmm.rewards.answers import final_answer, text_of

Parsed = TypeVar("Parsed")
REFERENCE_COLUMNS = ("answer", "solution")  # where a row's reference is, if no reward function says


class Comparison(Generic[Parsed]):
    """`parse` gives None for text that does not hold what is `expected`. `score` is also given the completion's row."""

    def __init__(
        self,
        name: str,
        column: str,
        expected: str,
        parse: Callable[[str], Parsed | None],
        score: Callable[[Parsed, Parsed, dict[str, Any]], float],
        is_valid: Callable[[Parsed], bool] = lambda reference: True,
    ) -> None:
        self.__name__ = name
        self.column = column
        self._expected = expected
        self._parse = parse
        self._score = score
        self._is_valid = is_valid

    def __call__(self, completions: Sequence[object], **columns: Any) -> list[float]:
        by_row = {name: values for name, values in columns.items() if isinstance(values, (list, tuple))}
        rewards = []
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in by_row.items()}
            right = self.reference(row)
            found = self._parse(final_answer(text_of(completion)))
            rewards.append(0.0 if found is None else float(self._score(found, right, row)))
        return rewards

    def reference(self, row: Mapping[str, Any]) -> Parsed:
        """Parse a row's reference, or raise a `RowError` that names it."""
        if self.column not in row:
            others = ", ".join(name for name in row if name not in ("prompts", "completion_ids"))
            raise RowError(
                f"The reward {self.__name__} reads the column `{self.column}`, and the row has only: {others}. "
                f"Rename the column, or name it as in {self.__name__}(column=...)."
            )
        value = row[self.column]
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        parsed = None if is_missing else self._parse(final_answer(as_text(value)))
        if parsed is None or not self._is_valid(parsed):
            raise RowError(
                f"The reward {self.__name__} needs {self._expected} in the column `{self.column}`, and finds "
                f"{value!r:.200}. Correct that reference, or choose another reward."
            )
        return parsed


def as_text(value: Any) -> str:
    """Write a reference as a model would. A data file may have made a number or a list of it."""
    if isinstance(value, float) and value.is_integer():  # as a column of whole numbers with a gap becomes
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)


def check_reference(row: Mapping[str, Any], rewards: Sequence[object]) -> None:
    """Raise a `RowError` if one of fastmm's rewards cannot read the row's reference. No media are needed."""
    for reward in rewards:
        if isinstance(reward, Comparison):
            reward.reference(row)


def check_references(rows: Iterable[Mapping[str, Any]], rewards: Sequence[object]) -> None:
    """Raise a `RowError` for the first row that `check_reference` refuses."""
    has_references = any(isinstance(reward, Comparison) for reward in rewards)
    for number, row in enumerate(rows if has_references else ()):
        try:
            check_reference(row, rewards)
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from None


def reference_of(row: Mapping[str, Any], rewards: Sequence[object]) -> str | None:
    """Return the row's reference, to show beside its completions."""
    columns = [reward.column for reward in rewards if isinstance(reward, Comparison)]
    values = (row.get(column) for column in (*columns, *REFERENCE_COLUMNS))
    return next((as_text(value) for value in values if value is not None), None)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
