import random

import pytest

from fastmm import RowError, rewards
from support.rewards import score

CHOICE = rewards.choice()
# X is the option that is picked, and Y and Z are others.
PICKS = [
    *("X", "(X)", "X.", "**X**", "X) a cat", "(X) a cat", "X. A cat.", "Option X", "X, because it purrs", "$X$"),
    *("The answer is X.", "Answer: (X) a cat", "The answer is X as it is red.", "The answer is X given the tail."),
    *("**Answer:** X", "Answer:\n\nX", "I think it's X", "A cat is shown, so X", "I would choose X.", "Answer: X cat"),
    *("答案是X", "正确答案是X选项", "周长为18，所以答案是X。", "故选：X．", "选项Y错误，选项X正确。", "정답은 X입니다"),  # noqa: RUF001
    *(r"\boxed{X}", r"\boxed{\text{(X)}}", "<answer>X</answer> Y", '{"answer": "X"}', "<think>Y</think>X"),
    "The correct option is X",
    "The correct option is X. Option Y is wrong because it is red.",
    "The answer is X, and Y is wrong.",
    "The answer is X, not Y.",
    "The answer is not Y. It is X.",
    "Y is wrong. The answer is option X",
    "The answer is Y. No, wait: the answer is X.",
    "The answer is a cat, which is (X).",
    "Option X is correct. Y and Z are too small.",
    "Y. cat: no.\nX. dog: yes.\nSo the correct option is X.",
    "Y. cat: no.\nX. dog: yes.",
    "Y. Incorrect.\nX. Correct.\nZ. Incorrect.",
    "Y and Z are wrong. That leaves X.",
    "X. Incorrect",
    "Y. Too small.\nZ. Too large.\nX. This fits.\n\nSo the correct choice is X.",
    "Y. Too small.\nX. This fits.\nZ. Too large.\n\nTherefore, X.",
    "(Y) is small.\n(X) fits.\n(Z) is large.\nX",
    "X\n\nOption Y is small, and option Z is large.",
    "Angle Y is 30 degrees, so it is X.",
]
NO_PICKS = [
    *("X or Y", "X, Y", "X/Y", "X Y Z", "X\nY\nZ", "(X) or (Y)", "The answer is X or Y", "Answer: X and Y", "XY"),
    *(
        "The answer is not X.",
        "not X",
        "It cannot be X",
        "X is wrong.",
        "I would not choose X.",
        "答案不是X",
        "答案是X或Y",
    ),
    *(r"\boxed{X} or \boxed{Y}", "X. cat\nY. dog\nZ. hen", "The answer is X (or maybe Y).", "<think>So X"),
]


def picked(text, **columns):
    return "".join(letter for letter in "ABCDE" if score(CHOICE, text, letter, **columns))


def with_each_letter(sentence):
    rng = random.Random(0)
    for letter in "ABCDE":
        others = rng.sample([other for other in "ABCDE" if other != letter], 2)
        yield letter, sentence.translate(str.maketrans("XYZ", "".join([letter, *others])))


@pytest.mark.parametrize("sentence", PICKS)
def test_each_letter_is_read_wherever_any_other_is(sentence):
    for letter, text in with_each_letter(sentence):
        assert picked(text) == letter, text


@pytest.mark.parametrize("sentence", NO_PICKS)
def test_a_hedge_or_a_rejection_picks_nothing(sentence):
    for _, text in with_each_letter(sentence):
        assert picked(text) == "", text


@pytest.mark.parametrize(
    ("text", "letter"),
    [("(b)", "B"), ("b.", "B"), ("a", "A"), ("the answer is c", "C"), ("A cat.", ""), ("The answer is a cat", "")],
)
def test_a_small_letter_counts_and_an_article_does_not(text, letter):
    assert picked(text) == letter


def test_the_pronoun_is_no_option():
    assert [score(CHOICE, text, "I") for text in ("I don't know", "The answer is I think B", "Answer: I")] == [0, 0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["a cat", "A dog", "12"]},
        {"choices": ["A. a cat", "B. A dog", "C. 12"]},
        {"options": "['a cat', 'A dog', '12']"},
        {"options": {"B": "A dog", "A": "a cat", "C": "12", "D": None}},
    ],
)
def test_a_reference_or_a_reply_may_be_an_options_text(columns):
    for reference in ("B", "a dog", "B. A dog", "<answer>B</answer>"):
        replies = ("B", "A dog", "Answer: A dog", "It is a dog.", "A", "a cat", "a dog or a cat")
        assert [score(CHOICE, reply, reference, **columns) for reply in replies] == [1, 1, 1, 1, 0, 0, 0]
    assert score(CHOICE, "C", 12, **columns) == score(CHOICE, r"\boxed{12.0}", "C", **columns) == 1


def test_an_options_text_may_follow_an_article():
    replies = ["The animal is a red fox.", "The animal is not a red fox."]
    assert [score(CHOICE, reply, "B", options=["cat", "red fox"]) for reply in replies] == [1, 0]


def test_an_option_is_found_by_its_value_or_in_quotes():
    replies = [r"\boxed{\frac{10}{3}}", 'The answer is "10/3." It fits.', r"\boxed{\frac{8}{3}}"]
    assert [score(CHOICE, reply, "B", options=["$8 / 3$", "$10 / 3$"]) for reply in replies] == [1, 1, 0]


def test_options_that_differ_only_in_case_stay_apart():
    assert [score(CHOICE, letter, "Aa", options=["AA", "Aa", "aa"]) for letter in "ABC"] == [0, 1, 0]


@pytest.mark.parametrize("reference", ["a hen", "D", "A, B", "AB", 1, "not B"])
def test_a_reference_that_is_not_one_of_the_options_is_refused(reference):
    with pytest.raises(RowError, match="needs an option letter"):
        score(CHOICE, "B", reference, options=["a cat", "a dog", "an owl"])


def test_any_of_a_list_of_letters_is_right():
    assert [score(CHOICE, letter, ["A", "C"]) for letter in "ABC"] == [1, 0, 1]
