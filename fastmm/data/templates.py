"""A row's values as text: an answer to train on, and a template such as "The answer is {answer}."."""

import json
from collections import Counter
from collections.abc import Mapping
from string import Formatter
from typing import Any

from fastmm.data.literals import whole_as_int
from fastmm.data.parts import given_columns, is_given
from fastmm.utils.errors import RowError


def columns_of(template: str) -> list[str]:
    """Return the columns that a template names. Raise `ValueError` unless each pair of braces holds just a name."""
    try:
        fields = [field for _, *field in Formatter().parse(template) if field[0] is not None]
    except (ValueError, TypeError) as error:
        raise ValueError(f"The template {template!r} cannot be read ({error}). For a brace, write two.") from None
    for name, form, conversion in fields:
        if not name or form or conversion:
            raise ValueError(
                f"The template {template!r} has braces with more or less than a column's name. For a brace, write two."
            )
    return [str(name) for name, _, _ in fields]


def filled(template: str, row: Mapping[str, Any]) -> str:
    """Return the template with each column's value in place of its name. Braces within a value stay text."""
    for name in columns_of(template):
        if not is_given(row.get(name)):
            given = given_columns(row)
            raise RowError(f"The template {template!r} needs the column `{name}`, but the row has only {given}.")
    pieces = Formatter().parse(template)
    return "".join(text if name is None else text + as_text(row[name]) for text, name, _, _ in pieces)


def as_text(answer: Any) -> str:
    """Return an answer as text. Of a list of accepted answers, that is the most common one."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(answer, (list, tuple)) and answer and all(isinstance(item, str) for item in answer):
        return Counter(answer).most_common(1)[0][0]
    if isinstance(answer, (Mapping, list, tuple)):
        return json.dumps(answer, ensure_ascii=False, default=lambda value: getattr(value, "tolist", value.__str__)())
    return str(whole_as_int(answer))
