import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import math_verify
import numpy as np
import pytest
from num2words import num2words

from fastmm import RowError, rewards
from fastmm.rewards import expressions
from support.rewards import score

NUMBER = rewards.number()
SENTENCES = [
    "@",
    "@.",
    "**@**",
    "The answer is @.",
    "Answer: @\n\nExplanation: 31 red and 47 blue.",
    "**Final answer:** @ (from 2 of the rows)",
    "I looked at 31 rows and 47 columns, and found @ in total.",
    "It is @, not 31.",
    "@\n\nThere are 31 rows in the table.",
    "Step 1: add 31 and 47.\nStep 2: so x = @",
    "The result is @, rounded to 2 decimal places.",
    "<think>Perhaps 31.</think><answer>@</answer> 47",
    "So \\boxed{@}, from 31 rows.",
    "31 + 47 is needed first.\n#### @",
    "答案是@。",
    "一共有31行，所以结果为@",  # noqa: RUF001
    '{"answer": "@"}',
]


def spellings_of_decimal(rng):
    value = Decimal(rng.randint(1, 10 ** rng.randint(1, 8))).scaleb(-rng.choice([0, 0, 1, 2]))
    grouped, is_negative = f"{value:,f}", rng.random() < 0.4
    minus = rng.choice("-\N{MINUS SIGN}\N{EN DASH}") if is_negative else ""
    mantissa, exponent = f"{value:e}".split("e")
    spellings = [f"{value:f}", grouped, f"{value:.3f}", f"{value:e}", f"{grouped} cm²", f"{grouped}°", f"{value:f}kg"]
    spellings += [grouped.replace(",", comma) for comma in ("{,}", ",\\!", "\\,")]
    spellings += [f"{currency}{grouped}" for currency in ("$", "€", "\\$", "RM", "USD", "Rs.")]
    spellings += [f"{mantissa} \\times 10^{{{int(exponent)}}}", f"{grouped} \\text{{ m}}^2"]
    spellings = [minus + spelling for spelling in spellings] + [f"RM {minus}{grouped}", f"${minus}{value:f}$"]
    signed = -value if is_negative else value
    return signed, [*spellings, num2words(signed)] if len(grouped) < 5 else spellings


def spellings_of_fraction(rng):
    whole, below = rng.randint(1, 9), rng.choice([3, 4, 7, 8])
    above = rng.randint(1, below - 1)
    total = whole * below + above
    mixed = [f"{whole} {above}/{below}", f"{whole}\\frac{{{above}}}{{{below}}}"]
    return Fraction(total, below), [f"{total}/{below}", f"\\dfrac{{{total}}}{{{below}}}", *mixed]


def spellings_of_root(rng):
    factor, square = rng.randint(2, 9), rng.choice([2, 3, 5, 13])
    roots = [f"\\sqrt{{{square}}}", f" \\sqrt {{ {square} }}", f"√{square}", f"√{{{square}}}", f"*sqrt({square})"]
    return factor * math.sqrt(square), [f"\\sqrt{{{factor**2 * square}}}", *(f"{factor}{root}" for root in roots)]


@pytest.mark.parametrize("draw", [spellings_of_decimal, spellings_of_fraction, spellings_of_root])
@pytest.mark.parametrize("seed", range(3))
def test_a_value_scores_1_in_any_spelling_and_sentence_and_its_neighbours_0(draw, seed):
    value, spellings = draw(random.Random(seed))
    for spelling in spellings:
        pieces = {float(piece) for piece in re.findall(r"\d+", spelling)}
        wrong = sorted({float(value) + 0.01, float(value) * 1.000001, -float(value), 31, 47, *pieces} - {float(value)})
        assert score(NUMBER, repr(float(value)), spelling) == 1, spelling
        for reply in (sentence.replace("@", spelling) for sentence in SENTENCES):
            assert NUMBER([reply] * 2, answer=[float(value), wrong]) == [1, 0], reply


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("From 5 it falls to -3", "-3"),
        ("a loss of -$3", -3),
        ("50%", "50 %"),
        ("50%", 50),
        ("about 0.5", "50%"),
        (".5", "1/2"),
        ("I see it.5", 5),
        (r"\boxed{\frac{3}{4}} of 8", 0.75),
        ("1.5 million", 1_500_000),
        ("$1.5M", "1500k"),
        ("3万", 30_000),
        ("1,23,456", 123_456),
        ("10 000", 10_000),
        ("Not 2, but Three.", 3),
        ("There are 4 cells in this one", "four"),
        ("There are 4 cats, and one of them is black.", 4),
        ("sixteen, as someone often said", 16),
        ("two and a half", "2½"),
        ("three quarters", 0.75),
        ("one million, two hundred and five", 1_000_205),
        ("12 m² of H2O", 12),
        ("9.8 m/s^2", 9.8),
        ("0.5cm2", 0.5),
        ("RM1,060.30 (incl. 6% GST)", 1060.3),
        ("It is 12 for the two triangles.", 12),
        ("7 of the 12 bars", 7),
        ("7.25 to 2 decimal places", 7.25),
        ("∛27", 3),
        ("$5/hour", 5),
        ("a 5-year plan", 5),
        ("Total - 5", 5),
        ("有3个", 3),
        ("minus two", -2),
        ("It is 5!", 5),
        ("36π", 36 * math.pi),
        ("2^{10}", "2¹⁰"),
        ("2^10", 1024),
        (r"2(1 + \sqrt{2})", 2 + 2 * math.sqrt(2)),
        (r"\frac{\sqrt{3}}{2}", r"\sin 60^\circ"),
        (r"\boxed{30^{\circ}}", 30),
        (r"\boxed{30^\circ} in 2 steps", 30),
        (r"x = 3\sqrt{2} \approx 4.24", "3√2"),
        (r"x = 3\sqrt{2} \approx 4.24", 4.24),
        ("Answer: 3 red + 4 blue = 7", 7),
        ("The answer is 7, 3 red and 4 blue", 7),
        ("There are **7** balls: 3 red and 4 blue.", 7),
        ("There are 7 (3 + 4).", 7),
        ("The answer is 5. No, the answer is 7.", 7),
        ("In 2019, 7 people came.", 7),
        ("7 bars are higher than 5.", 7),
        ("1/2, or 50%", 0.5),
        ("0.3", 0.1 + 0.2),
        ("2.7", np.float32(2.7)),
        ("12345.67", float(np.float32(12345.67))),
        ("1024.0625", 1024.0625),
        ("60.3", Decimal("60.30")),
        ("3", ["three", "3", None, "many"]),
        ("4", "['3', '4']"),
        ("1234", "So 617 + 617 = 1234.\n#### 1234"),
        ("7", "There are 3 red and 4 blue, so there are 7."),
    ],
)
def test_the_answer_is_found_and_read_whole(text, answer):
    assert score(NUMBER, text, answer) == 1 and score(NUMBER, text, 77) == 0


@pytest.mark.parametrize(
    "text",
    [
        *(
            "3:45",
            "3,5",
            "3, 5",
            "3 5",
            "3-5",
            "3 to 5",
            "3/4/2020",
            "1.234,5",
            "1.2.3",
            "5'3\"",
            "1920x1080",
            "(3, 5)",
        ),
        *("3 or 5", "3 cm or 5 cm", "3, or maybe 5", "The answer is 3 or 5", "between 3 and 5", "3或5", "3 (or 5)"),
        *(r"\boxed{3} or \boxed{5}", r"\boxed{3, 5}", r"\boxed{3 \pm 5}", r"\boxed{5!}", r"\boxed{35", r"\binom{5}{3}"),
        *(
            "5x",
            "2x + 3",
            "x - 5",
            "x^2",
            "x > 5",
            r"x \le 5",
            "not 5",
            "H2O",
            "5M",
            "3 hours 45 minutes",
            "3 +",
            "1/0",
        ),
        *(r"5\sqrt{x}", r"2\pi r", r"\frac{x}{5}", r"\sqrt{-4}", "x = 3 or x = 5"),
    ],
)
def test_no_piece_of_something_else_is_an_answer_or_a_reference(text):
    pieces = [sign * float(piece) for piece in re.findall(r"\d+", text) for sign in (1, -1)]
    assert score(NUMBER, text, pieces) == 0
    with pytest.raises(RowError, match="needs one number"):
        score(NUMBER, "5", text)


@pytest.mark.parametrize(
    "reference",
    [
        *("1234,5", "1.234,50 kg", "1 234.5", "1\u202f234", "1'234", "(3)", "$ (3.00)", "3-", "3.00 CR", "#DIV/0!"),
        *(
            "Rp10.000",
            "5-Jan",
            "Jan 5",
            "2020-01-05",
            "3 PM",
            "more than 5",
            "5+",
            "[1, 2]",
            "3 cats and 4 dogs",
            True,
            [],
        ),
    ],
)
def test_a_reference_that_only_its_author_could_read_is_refused(reference):
    with pytest.raises(RowError, match="written as in -1,234"):
        score(NUMBER, "5", reference)


def test_the_tolerance_is_relative_and_large_numbers_stay_apart():
    assert [score(rewards.number(0.05), text, -200) for text in ("-210", "-190", "-211", "200")] == [1, 1, 0, 0]
    assert [score(NUMBER, "2^{64}", 2**64 + step) for step in (0, 1)] == [1, 0]


def test_plain_numbers_and_expressions_that_could_take_long_never_reach_math_verify(monkeypatch):
    asked = []
    monkeypatch.setattr(math_verify, "parse", lambda latex, *_, **__: asked.append(latex))
    expressions.value_of.cache_clear()
    plain = ["-1,234.5", "1 1/2", "2.5e3", "50%", "RM60.30", "3 + 4 = 7", r"\frac{1}{2} + 1 = 1.5"]
    huge = ["9^9^9^9", "9^{9^{9^9}}", "((9^{999})^{999})^{999}", "1e999999999", "1e999999999 + 1", r"\sin(9^{9999})"]
    huge += [r"\tan(\sqrt[0.000000001]{9})"]
    deep = ["(" * 9 + "1+1" + ")" * 9, "1+" * 50_000 + "1", r"\sqrt{" * 10_000 + "2" + "}" * 10_000]
    assert NUMBER([*plain, *huge, *deep, "2^{3}"], answer=[77] * 18) == [0] * 18
    expressions.value_of.cache_clear()
    assert asked == ["$2^{3}$"]


def test_expressions_are_read_off_the_main_thread():
    with ThreadPoolExecutor(4) as threads:
        scores = threads.map(lambda value: score(NUMBER, f"\\sqrt{{{value**2}}} + 1", value + 1), range(101, 109))
    assert list(scores) == [1] * 8
