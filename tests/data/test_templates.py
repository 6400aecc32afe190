import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmm import RowError
from fastmm.data.templates import columns_of, filled


@given(before=st.text(), value=st.text(min_size=1), after=st.text())
def test_any_text_and_any_value_stay_as_they_are(before, value, after):
    def escaped(text):
        return text.replace("{", "{{").replace("}", "}}")

    template = escaped(before) + "{the answer}" + escaped(after)
    assert filled(template, {"the answer": value}) == before + value + after


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (7.0, "7"), (["b", "a", "a"], "a"), ({"total": "9,50 €"}, '{"total": "9,50 €"}')]
)
def test_a_value_is_written_as_an_answer_would_be(value, text):
    assert filled("{answer}", {"answer": value}) == text


@pytest.mark.parametrize("template", ["{", "}", "{}", "{answer!r}", "{answer:>9}"])
def test_braces_hold_only_a_name(template):
    with pytest.raises(ValueError, match="For a brace, write two"):
        columns_of(template)


@pytest.mark.parametrize("row", [{}, {"a.b": ""}, {"a.b": float("nan")}, {"a": {"b": 1}}])
def test_an_empty_or_missing_column_is_named(row):
    with pytest.raises(RowError, match=r"needs the column `a\.b`"):
        filled("{a.b}", row)
