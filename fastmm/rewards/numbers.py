"""Which of a text's quantities is its answer, and whether two numbers agree."""

import re
from fractions import Fraction
from functools import lru_cache

from fastmm.rewards.answers import SENTENCE_END, declarations, first_sentence, marked_answer
from fastmm.rewards.expressions import DIGITS_KEPT
from fastmm.rewards.quantities import Number, quantities_in, respelled

_ROUNDING_ERROR = Fraction(1, 10**13)  # of a float, or of an expression's value
_APPROXIMATION = 0.01  # the relative difference up to which both sides of ≈ count as the answer
_CONTEXT = 40  # characters on each side of a quantity

_ABOUT = r"(?:(?:about|approximately|approx\.|around|roughly|exactly|simply|just|equal to|clearly|therefore|[约約]) ?)*"
# What may precede a declared number, as in "about" or "x =".
_LEAD_IN = re.compile(rf"[\W_]*{_ABOUT}(?:[\w\\{{}}∠ ]{{1,12}}[=≈])?[\W_]*", re.IGNORECASE)
# An aside is a quantity that cannot be the answer, as in "not 5", "at least 5", "step 5" or "5 decimal places".
_ASIDE_BEFORE = re.compile(
    r"(?:(?:\b(?:not|never|than|below|above|nor|instead of|out of|at least|at most|step|figure|fig\.|table|image|angle)"
    rf"|n't|not (?:be|equal to)|n't be|\d of(?: the)?) |不是|不等于|[图第∠]|\\angle ){_ABOUT}\Z",
    re.IGNORECASE,
)
_PRECISION = re.compile(r"[ -]?(?:decimal|significant|sig\b|d\.p|位小数)", re.IGNORECASE)
_ASIDE_AFTER = re.compile(
    rf"{_PRECISION.pattern}| ?(?:is (?:wrong|incorrect|not)\b|or (?:more|less|fewer)\b)", re.IGNORECASE
)
_UNIT = r"(?: ?[^\W\d]{1,12}(?:/[^\W\d]{1,4})?)?"
_DOUBT = r"(?:(?:maybe|perhaps|possibly|probably|even|about|it is|it's|it could be) )*"
# What stands between two quantities that are alternatives, the ends of a range, or parts of one measure.
_JOINED = re.compile(
    rf"{_UNIT},? ?\(?(?:\b(?:or|to|and|vs\.?|and/or)\b ?{_DOUBT}|(?<=, )(?=[mp]){_DOUBT}"
    r"|\. Or |[-—/|\n、或至到和] ?|或者)(?:[a-z] ?= ?)?"
    r"|(?: ?(?:h|hrs?|hours?|min|minutes?|ft|feet|foot|lbs?|pounds?|dollars?|years?|['\":x\\]|小时|分))? ?",
    re.IGNORECASE,
)
_EQUALS = re.compile(rf"{_UNIT} ?[=≈] ?")
_CONCLUSION = re.compile(r"(?:=|≈|\b(?:so|therefore|thus|hence|then|total)\b|所以|因此)[^\d]*\Z", re.IGNORECASE)
_MONTH = r"(?:(?:jan|feb)(?:r?uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|(?:sep|oct|nov|dec)(?:\w*ber)?)"
# Ambiguous references from spreadsheets: 1 234, (3) or 3 CR for -3, #DIV/0!, times and dates.
_AMBIGUOUS = re.compile(
    rf"\d \d{{3}}(?!\d| ?/)|^\(? ?\([\d., ]+\)[^\d]*$|\d ?[CD]R$|^#[a-z]|\d!|\d ?[ap]\.?m\b"
    rf"|\b{_MONTH}\b[-. ]{{0,3}}\d|\d(?:st|nd|rd|th)?[-. ]{{0,3}}{_MONTH}\b",
    re.IGNORECASE,
)
_DOTTED_THOUSANDS = re.compile(r"(?:Rp|IDR|EUR|€)\.? ?[1-9]\d{0,2}\.\d{3}\b|\b[1-9]\d{0,2}\.\d{3} ?(?:€|EUR)")


def of_reply(reply: str) -> list[Number]:
    """Return the number that a reply declares, or else its last. `1/3 ≈ 0.33` gives two, and `3 or 4` none."""
    answer = marked_answer(re.sub(r"(?<=\d)!(?=[}$])", r"\\factorial", reply))  # elsewhere, `5!` exclaims
    for passage in [*map(first_sentence, declarations(answer)), *_highlighted(answer)]:
        if (numbers := _Passage(passage).declared()) is not None:
            return numbers
    return _Passage(answer).last()


@lru_cache(maxsize=1024)  # each completion of a group has the same one
def of_reference(reference: str) -> Number | None:
    """Return a reference's only number, or the one that it declares or concludes with, if that is beyond doubt."""
    answer = marked_answer(reference)
    if _DOTTED_THOUSANDS.search(answer):
        return None
    passage = _Passage(first_sentence(next(declarations(answer), "")) or answer)
    quantities = passage.quantities
    if not quantities or passage.is_aside(len(quantities) - 1) or _AMBIGUOUS.search(passage.text):
        return None
    if len(quantities) > 1 and not _CONCLUSION.search(passage.text, quantities[-2].end, quantities[-1].start):
        return None
    return next(iter(passage.numbers_at(len(quantities) - 1)), None)


def agree(found: Number, right: Number, tolerance: float = 0.0) -> bool:
    """Return whether the numbers are equal within `tolerance`. If only one is a percentage, 50% equals 50 and 0.5."""
    readings = [found.value]
    if found.is_percent != right.is_percent:
        readings.append(found.value / 100 if found.is_percent else found.value * 100)
    are_whole = found.value.denominator == right.value.denominator == 1 and abs(right.value) < 10**DIGITS_KEPT
    allowed = max(Fraction(str(tolerance)), 0 if are_whole else _ROUNDING_ERROR) * abs(right.value)
    return any(abs(value - right.value) <= allowed for value in readings)


def _highlighted(answer: str) -> list[str]:
    """A number that is alone on the first line, before an explanation, or that is the only one in bold."""
    first, *rest = answer.split("\n", 1)
    bold = {text for text in re.findall(r"\*\*([^*\n]{1,40})\*\*(?!:)", answer) if re.search(r"\d", text)}
    passages = [first] if rest and re.match(r"\s*[^\W\d]", rest[0].lstrip("*#\n(")) else []
    passages += bold if len(bold) == 1 else []
    return [text for text in passages if _Passage(text).is_one_quantity()]


class _Passage:
    """A text and its quantities."""

    def __init__(self, text: str) -> None:
        self.text = respelled(text)
        self.quantities = quantities_in(self.text)

    def is_one_quantity(self) -> bool:
        if len(self.quantities) != 1:
            return False
        (quantity,) = self.quantities
        return not self.text[: quantity.start].strip() and bool(re.fullmatch(rf"{_UNIT}\.?", self.text[quantity.end :]))

    def declared(self) -> list[Number] | None:
        """The number that opens the text, or its result if it opens an equation, or else `last`. None without any."""
        if not self.quantities:
            return None
        if not _LEAD_IN.fullmatch(self.text[: self.quantities[0].start][:80]) or self.is_aside(0):
            return self.last()
        index = 0
        while index + 1 < len(self.quantities) and self._continues_equation(index):
            index += 1
        return self.numbers_at(index)

    def last(self) -> list[Number]:
        """The last number that is no aside. One in brackets yields to an earlier one in the same sentence."""
        index = self._previous(len(self.quantities))
        if index is None:
            return []
        while self._is_in_brackets(index) and (earlier := self._previous(index)) is not None:
            between = self.text[self.quantities[earlier].end : self.quantities[index].start]
            if SENTENCE_END.search(between.rpartition("(")[0] or between):
                break
            index = earlier
        return self.numbers_at(index)

    def numbers_at(self, index: int) -> list[Number]:
        """A quantity's value, after the exact one if it follows ≈. Empty if it is part of a range or a hedge."""
        number = self.quantities[index].number
        if number is None:
            return []
        for first, other in ((index - 1, index - 1), (index, index + 1)):
            if 0 <= other < len(self.quantities) and self._are_joined(first):
                neighbour = self.quantities[other].number
                if neighbour is None or not agree(neighbour, number, _APPROXIMATION / 100) or self._gap(first) == ", ":
                    return []
        exact = self.quantities[index - 1].number if index and self._gap(index - 1).strip() == "≈" else None
        return [exact, number] if exact and agree(number, exact, _APPROXIMATION) else [number]

    def is_aside(self, index: int) -> bool:
        quantity = self.quantities[index]
        before = self.text[max(0, quantity.start - _CONTEXT) : quantity.start]
        return bool(_ASIDE_BEFORE.search(before) or _ASIDE_AFTER.match(self.text, quantity.end))

    def _previous(self, index: int) -> int | None:
        return next((earlier for earlier in reversed(range(index)) if not self.is_aside(earlier)), None)

    def _gap(self, index: int) -> str:
        """The text between a quantity and the next."""
        return self.text[self.quantities[index].end : self.quantities[index + 1].start]

    def _continues_equation(self, index: int) -> bool:
        """Whether the next quantity is a further term or side of the same equation."""
        following = self.text[self.quantities[index + 1].start :][:8]
        is_term = re.match(r"[-+*/]|\\times|\\cdot|\\div", following) and re.fullmatch(f"{_UNIT} ?", self._gap(index))
        return bool(is_term or _EQUALS.fullmatch(self._gap(index)))

    def _are_joined(self, index: int) -> bool:
        """Whether a quantity and the next belong together. A comma may open a clause, as in `In 2019, 5 came`."""
        gap, following = self._gap(index), self.quantities[index + 1]
        if _PRECISION.match(self.text, following.end):
            return False
        if gap in (", ", "; "):
            return not re.match(r" ?[^\W\d]{3}| is| of| [=≈]", self.text[following.end :][:8]) or (
                index > 0 and self._gap(index - 1) == gap
            )
        if self._is_in_brackets(index + 1) and "or" not in gap:
            return False
        return len(gap) < _CONTEXT and bool(_JOINED.fullmatch(gap))

    def _is_in_brackets(self, index: int) -> bool:
        start = self.quantities[index].start
        before = self.text[max(0, start - 2 * _CONTEXT) : start + 1]
        is_open = before.rfind("(") > before.rfind(")") or before.rfind("[") > before.rfind("]")
        return is_open and not re.search(r"[=≈] ?.\Z", before.rpartition("(")[0] + "(")
