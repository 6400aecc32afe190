"""`evaluate` in two processes."""

import pytest

import fastmm
from fastmm.api import shares
from fastmm.api.evaluation import EvaluationError
from fastmm.utils import processes
from support.data import image_rows, text_rows
from support.pairs import results_of_a_pair
from support.runs import load

pytestmark = pytest.mark.slow
ROWS = [*image_rows(1, 0, 2)[0], *text_rows(19)[0][3:]]


def scored(loaded, rows, failing=(), **options):
    """The result's rows or its error, and the rows that this process scored."""
    seen = []

    def reward(number, **_):
        if set(number) & set(failing):
            raise KeyError(number)
        seen.extend(number)
        return list(map(float, number))

    try:
        return fastmm.evaluate(*loaded, rows, reward, max_new_tokens=2, progress=False, **options).rows, seen
    except EvaluationError as error:
        return str(error), [row["rewards"]["reward"][0] for row in error.evaluation.rows]
    except fastmm.RowError as error:
        return str(error), seen


def everything(folder):
    loaded = load(folder)
    results = {"all": scored(loaded, ROWS), "one row": scored(loaded, ROWS[:1])}
    index = processes.index()
    results["failing"] = scored(loaded, ROWS[3:7], failing=[4, 6])
    results["bad row"] = scored(loaded, [ROWS[1], {**ROWS[1], "images": ["missing.png"]}])
    results["own rows"] = scored(loaded, ROWS[3 + 2 * index : 5 + 2 * index])
    shares.PATIENCE_SECONDS = 0.1
    results["only one calls"] = scored(loaded, ROWS[3:5]) if index == 0 else None
    processes.gather(None)
    shares.PATIENCE_SECONDS = 60
    return results | {"afterwards": scored(loaded, ROWS[3:5])}


@pytest.fixture(scope="module")
def pair(checkpoint):
    return results_of_a_pair(everything, checkpoint("qwen2_5_vl"))[0]


def test_each_row_is_scored_in_one_process_and_both_get_the_result_of_one(pair, checkpoint):
    expected, _ = scored(load(checkpoint("qwen2_5_vl")), ROWS)
    (first, of_first), (second, of_second) = (own["all"] for own in pair)
    assert first == second == expected
    assert sorted(of_first + of_second) == list(range(19)) and {len(of_first), len(of_second)} == {9, 10}
    assert [own["one row"][0] for own in pair] == [expected[:1]] * 2


def test_a_fault_in_one_process_is_raised_in_both(pair):
    for own in pair:
        message, rewards = own["failing"]
        assert "left 2 of 4 rows without its score. At row 1: KeyError" in message and rewards == [3, None, 5, None]
        assert own["bad row"][0].startswith("Row 1: ")


def test_a_call_that_the_other_process_does_not_make_is_answered_alone(pair):
    assert [own["own rows"][1] for own in pair] == [[3, 4], [5, 6]]
    assert pair[0]["only one calls"][1] == [3, 4]
    assert [own["afterwards"][1] for own in pair] == [[3], [4]]
