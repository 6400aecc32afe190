"""A question's options reach its prompt, however the data set keeps them."""

import pytest

from fastmm import RowError, load_data, rewards

ASKED = "Which is largest?"
SHOWN = f"{ASKED}\nA. the cube\nB. the torus\nC. 1,000 beads"
TEXTS = ["the cube", "the torus", "1,000 beads"]
LAYOUTS = {
    "MathVista": {"choices": TEXTS},
    "MMMU": {"options": str(TEXTS)},
    "Video-R1": {"options": ["A. the cube", "B. the torus", "C. 1,000 beads"]},
    "VLMEvalKit": {"A": "the cube", "B": "the torus", "C": "1,000 beads", "D": None},
    "ARC": {"choices": {"text": TEXTS, "label": ["A", "B", "C"]}},
    "by letter": {"options": {"B": "the torus", "A": "the cube", "C": "1,000 beads", "D": None}},
    "Video-MME's kin": {"candidates": ["(A) the cube", "(B) the torus", "(C) 1,000 beads"]},
    "a column each": {"Option A": "the cube", "Option B": "the torus", "Option C": "1,000 beads"},
    "numbered columns": {"option1": "the cube", "option2": "the torus", "option3": "1,000 beads"},
    "one cell with letters": {"options": "A) the cube, B) the torus, C) 1,000 beads"},
    "one cell of lines": {"options": "the cube\nthe torus\n1,000 beads"},
    "one cell with commas": {"choices": "the cube, the torus, 1,000 beads"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("answer", ["B", "the torus"])
def test_options_are_lettered_in_the_prompt_and_kept_for_the_reward(layout, answer):
    (row,) = load_data([{"question": ASKED, **LAYOUTS[layout], "answer": answer}])
    assert row["prompt"] == [{"role": "user", "content": SHOWN}]
    columns = {name: [value] * 2 for name, value in row.items()}
    assert rewards.choice()(completions=["B", "A"], **columns) == [1, 0]


@pytest.mark.parametrize("text", [SHOWN, f"{ASKED} Choices: (A) The cube (B) the torus (C) 1,000 beads"])
def test_a_prompt_that_has_its_options_is_left_alone(text):
    assert load_data([{"question": text, "choices": TEXTS}])[0]["prompt"][0]["content"] == text


@pytest.mark.parametrize("columns", [{"A": "x", "B": "y", "C": None, "D": "z"}, {"options": ["x", "y", None, "z"]}])
def test_a_gap_among_the_options_is_refused(columns):
    with pytest.raises(RowError, match=r"Row 0: Option 3 .* is empty"):
        load_data([{"question": ASKED, **columns, "answer": "D"}])


def test_options_that_the_question_only_mentions_still_get_their_letters():
    parts = [{"type": "text", "text": "Red or blue?"}]
    (row,) = load_data([{"messages": [{"role": "user", "content": parts}], "options": ["red", "blue"]}])
    assert row["prompt"][0]["content"] == [*parts, {"type": "text", "text": "\nA. red\nB. blue"}]


@pytest.mark.parametrize(
    "columns",
    [
        {"a": 0, "b": 5, "answer": 5},
        {"A": 3, "B": 4, "answer": 7},
        {"choices": None},
        {"options": "--verbose"},
        {"options": []},
    ],
)
def test_columns_that_only_look_like_options_are_not_shown(columns):
    assert load_data([{"question": ASKED, **columns}])[0]["prompt"][0]["content"] == ASKED
