"""The reward function behind each factory: read a row's reference, and score a completion against it."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Generic, TypeVar

import numpy as np

from fastmm.data.literals import unpacked
from fastmm.rewards.completions import Written, written
from fastmm.utils.errors import RowError

Parsed = TypeVar("Parsed")
Row = Mapping[str, Any]
REFERENCE_COLUMNS = ("answer", "solution")  # where a row's reference is, if no reward function says
_FLOAT32_DIGITS = 9  # that a float32 needs at most. A float64 that holds one exactly prints more.


class Comparison(Generic[Parsed]):
    """`read` gives None for a reference that is not wholly what is `expected`.

    A list in the reference's column has the accepted answers, unless `list_is_answer`.
    """

    def __init__(
        self,
        name: str,
        column: str,
        expected: str,
        read: Callable[[str, Row], Parsed | None],
        score: Callable[[Written, Parsed, Row], float],
        list_is_answer: bool = False,
    ) -> None:
        self.__name__ = name
        self.column = column
        self._expected = expected
        self._read = read
        self._score = score
        self._list_is_answer = list_is_answer

    def __call__(self, completions: Sequence[object], **columns: Any) -> list[float]:
        by_row = {name: values for name, values in columns.items() if isinstance(values, (list, tuple))}
        rewards = []
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in by_row.items()}
            reply = written(completion, row.get("prompts"))
            rewards.append(max(float(self._score(reply, right, row)) for right in self.references(row)))
        return rewards

    def references(self, row: Row) -> list[Parsed]:
        """Return the row's accepted answers that can be read. If there is none, raise a `RowError` that says so."""
        if self.column not in row:
            others = ", ".join(name for name in row if name not in ("prompts", "completion_ids"))
            raise RowError(
                f"The reward {self.__name__} reads the column `{self.column}`, and the row has only: {others}. "
                f"Rename the column, or name it as in {self.__name__}(column=...)."
            )
        value = row[self.column]
        answers = [value] if self._list_is_answer else _accepted_answers(value)
        texts = dict.fromkeys(as_text(answer) for answer in answers if not _is_missing(answer))
        references = [parsed for text in texts if (parsed := self._read(text, row)) is not None]
        if not references:
            raise RowError(
                f"The reward {self.__name__} needs {self._expected} in the column `{self.column}`, and finds "
                f"{value!r:.200}. Correct that reference, or choose another reward."
            )
        return references


def as_text(value: Any) -> str:
    """Write a reference as a model would. A data file may have made a number or a list of it."""
    return value if isinstance(value, str) else json.dumps(_plain(value), ensure_ascii=False, default=str)


def check_reference(row: Row, rewards: Sequence[object]) -> None:
    """Raise a `RowError` if one of fastmm's rewards cannot read the row's reference. No media are needed."""
    for reward in rewards:
        if isinstance(reward, Comparison):
            reward.references(row)


def check_references(rows: Iterable[Row], rewards: Sequence[object]) -> None:
    """Raise a `RowError` for the first row that `check_reference` refuses."""
    has_references = any(isinstance(reward, Comparison) for reward in rewards)
    for number, row in enumerate(rows if has_references else ()):
        try:
            check_reference(row, rewards)
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from None


def reference_of(row: Row, rewards: Sequence[object]) -> str | None:
    """Return the row's reference, to show beside its completions."""
    columns = [reward.column for reward in rewards if isinstance(reward, Comparison)]
    values = (row.get(column) for column in (*columns, *REFERENCE_COLUMNS))
    return next((as_text(value) for value in values if value is not None), None)


def _accepted_answers(value: Any) -> list[Any]:
    """A list's items, which in VQA's files are objects. A cell of a CSV file may spell a list of texts."""
    spelled = unpacked(value)
    if isinstance(value, str):
        is_list = isinstance(spelled, list) and (len(spelled) == 1 or all(isinstance(item, str) for item in spelled))
        return [*spelled, value] if is_list else [value]  # type: ignore[misc]
    items = _plain(value)
    if not isinstance(items, list):
        return [value]
    return [item.get("answer", item) if isinstance(item, dict) else item for item in items]


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, (float, np.floating)) and math.isnan(value))


def _plain(value: Any) -> Any:
    """The value in Python's own types, with each number as its author wrote it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral() else float(value)
    if not isinstance(value, float) or not abs(value) < 2**53:
        return value
    if value.is_integer():  # as a column of whole numbers with a gap becomes
        return int(value)
    is_widened = float(np.float32(value)) == value and len(Decimal(repr(value)).as_tuple().digits) > _FLOAT32_DIGITS + 1
    return float(str(np.float32(value))) if is_widened else value
