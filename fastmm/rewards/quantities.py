"""Finding the numbers and expressions in a text, and parsing each completely or not at all.

`respelled` first normalizes the notation. `quantities_in` then finds each run of digits, operators and brackets.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from num2words import num2words

from fastmm.rewards import expressions
from fastmm.rewards.answers import without_text_commands
from fastmm.rewards.texts import plain_typography

_WORD_VALUES = {num2words(value): value for value in (*range(20), *range(20, 100, 10))}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "bn": 10**9, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8}
_MONEY_SCALES = {"k": "thousand", "m": "million", "b": "billion"}
_DENOMINATORS = {"half": 2, "halves": 2, "quarter": 4}
_DENOMINATORS |= {num2words(value, to="ordinal"): value for value in range(3, 11)}

_ONES, _TENS = ("|".join(num2words(value) for value in values) for values in (range(1, 10), range(20, 100, 10)))
_BELOW_100 = rf"(?:(?:{_TENS})[ -](?:{_ONES})|{'|'.join(_WORD_VALUES)})\b"
_SCALE = rf"(?:{'|'.join(_SCALES)})(?![a-z])"
# "two hundred and five", "three point one" or "one and a half".
_NUMBER_IN_WORDS = re.compile(
    rf"""(?<![\w-])(?=[a-z])
    (?P<whole>(?:{_BELOW_100}|a(?=\ {_SCALE}))(?:\ {_SCALE}(?:(?:,|\ and)?\ {_BELOW_100})?)*)
    (?: \ point(?P<decimals>(?:\ (?:zero|{_ONES})\b)+)
      | (?:\ and\ (?P<count>a|{_ONES}))?[\ -](?P<part>{"|".join(_DENOMINATORS)})s?\b(?!\ (?:place|grade|floor))
    )?(?!-(?:first|second))""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# A number word that counts nothing, as in "this one", "one of" or "the two lines".
_PRONOUN = re.compile(
    r"\b(?:this|that|the|each|every|which|any|no|other|another|first|second|last"
    r"|\w+est|\w+er(?<!answer)(?<!number)) one\b"
    r"|(?<=\d(?:st|nd|rd|th) )one\b|\bone(?= (?:of|another|can|could|must|might)\b)"
    rf"|\b(?:the|these|those) (?:{_ONES})(?= [a-z])",
    re.IGNORECASE,
)

_CURRENCIES = "RM|Rs|Rp|kr|US|USD|EUR|GBP|JPY|CNY|RMB|INR|MYR|SGD|AUD|CAD|CHF|HKD|IDR|KRW|THB|PHP|VND|BRL|RUB|ZAR|AED"
_CURRENCY = rf"(?:(?<![A-Za-z])(?:(?:{_CURRENCIES})\.?|[A-Z]{{1,3}}(?=\$|\d+\.\d\d\b))\$?|[$¢-¥₠-₿฿])"
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"
_VARIABLES = "xyznabrt\u03b1-\u03b8"
_NAME_WITH_DIGITS = (  # H2O, x_1, COVID-19
    r"(?<![\\A-Za-z\d])(?!is-)[A-Za-z]+(?:_\{?\d+\}?|(?:(?<=[A-Za-z]{2})-)?\d+(?:\.\d+)?)[A-Za-z\d]*"
)
_LIST_MARK = r" ?(?:[-*+•>] |\d{1,2}[.)] (?=[A-Za-z\u4e00-\u9fff]))"

_Rules = dict[str, str | Callable[[re.Match[str]], str]]
# Tables of pattern -> replacement. They are applied in this order, and each from top to bottom.
_MARKUP_RULES: _Rules = {
    r"(?<=[\d)])\*\*(?=[\d(])|(?<=\d) \*\* (?=\d)": "^",  # 2**3, before ** is taken for bold
    r"\*\*+|__+|`+|\\[()\[\]]|\\(?:left|right|displaystyle|rm|bf)(?![a-z])|\\!|\\(?=[%$])": "",  # bold, code, LaTeX
    r"(?<![\w)}*])\*(?=\S)([^*\n]{1,40})\*(?!\w)|(?<![\w}])_([^_\n]{1,40})_(?!\w)": r"\1\2",  # italics
    r"\{,\}|(?<=\d)\\,(?=\d{3}(?!\d))": ",",  # thousands separators in LaTeX
    r"\\[,;: \\]|\\q?quad|&|[^\S\n]": " ",  # every kind of space
    r"  +": " ",
    r"\^ ?\{? ?\\circ(?:(?<!\^\\circ)(?<!\^ \\circ) ?\})?|\\degree": "°",
    r"[-=]{1,3}>|[→⇒]|\\(?:to|[rR]ightarrow|implies|therefore)(?![a-z])": " so ",
    r"</?[a-z]{1,12}>": " ",  # HTML tags
}
_OPERATOR_RULES: _Rules = {
    r"\\[dtc]frac": r"\\frac",
    r"\\approx|\\sim(?:eq)?|~|≅": "≈",
    r"\\(?:[lg]eq?|[lg]t|neq?)(?![a-z])|[<>!]=|[≤≥≠]": "<",  # every inequality
    r"\\pm(?![a-z])|\+/-": "±",
    r"∛ ?(\d+)": r"\\sqrt[3]{\1}",
    r"[∛∜∫∑⌊⌈]": r"\\unread ",  # no value is read with these
    r"√|(?<![\\A-Za-z])sqrt": r"\\sqrt",
    r"π|(?<![\\A-Za-z])pi(?![a-z])": r"\\pi ",
    r"(?<![\\A-Za-z])(ln|log|sin|cos|tan)(?= ?[\d(_])": r"\\\1",
    r"[\N{MULTIPLICATION SIGN}·⋅]|(?<=\d) ?x ?(?=10 ?\^)|(?<=\d) x (?=\d)": r"\\times ",
    r"÷": r"\\div ",
}
_MONEY_RULES: _Rules = {
    rf"{_CURRENCY} ?(?P<amount>\d[\d,.]*)(?P<scale>[kKmMB])(?![A-Za-z])": lambda match: (
        f"{match['amount']} {_MONEY_SCALES[match['scale'].lower()]}"
    ),
    r"(?<=\d)k(?![A-Za-z])": " thousand",
    rf"(?<=[-(]){_CURRENCY} ?(?=[-.\d\\])": "",  # -$5
    rf"{_CURRENCY}(?= ?-?[.\d])|\$": " ",
}
_WORD_RULES: _Rules = {
    r"(?i:\b(?:minus|negative) (?=[\d.]))|[负負](?=\d)": " -",
    r"(?<![\\A-Za-z])([A-Za-z]{2,}|[ms]) ?\^ ?(?:\{ ?-?\d ?\}|-?\d)": r"\1",  # the power of a unit
    r"(?<=[\d ])([cdkm]?m|ft)[23]\b": r"\1",  # m2, cm3
    _NAME_WITH_DIGITS: "x",
    rf"^{_LIST_MARK}(?=.*\n)|(?<=\n){_LIST_MARK}": "",
    r" {2,}": " ",
}
_RESPELLINGS = [
    (re.compile(pattern, re.MULTILINE | re.ASCII), replacement)
    for rules in (_MARKUP_RULES, _OPERATOR_RULES, _MONEY_RULES, _WORD_RULES)
    for pattern, replacement in rules.items()
]

_NUMERAL = r"(?:\d+|(?<![\w.])(?=\.\d))(?:[.,:']\d+)*(?:[eE][-+]?\d+)?"
_OPERATOR = r"[-+*/^_±<>]|\\(?:times|cdot|div)(?![a-z])"
# An unbroken run of numerals, LaTeX commands, operators and brackets.
_MATH_RUN = re.compile(
    rf"""(?:
        (?:{_NUMERAL}|\\[A-Za-z]+|(?<![A-Za-z])e(?=\^)|[-+*/^_±<>(){{}}\[\]°])
        (?:\ (?!(?<=[\d°]\ )\((?![^()\n]{{0,40}}\\)))?  # a bracket after `7 ` opens a remark, unless it holds LaTeX
    )+""",
    re.VERBOSE,
)
_WESTERN_GROUPS = r"[1-9]\d{0,2}(?:,\d{3})+"  # 1,234,567
_INDIAN_GROUPS = r"[1-9]\d?(?:,\d\d)+,\d{3}"  # 12,34,567
_SPACED_GROUPS = r"[1-9]\d{0,2}(?:[ ]\d{3})+"  # 1 234 567
_DECIMAL = rf"(?:(?:{_WESTERN_GROUPS}|{_INDIAN_GROUPS}|{_SPACED_GROUPS}|\d+)(?:\.\d+)?|\.\d+)"
# A decimal, a fraction or a mixed number, which needs no math-verify.
_PLAIN_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?P<decimal>{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)
      | (?:(?P<whole>\d+)\ )?(?P<numerator>\d+)\ ?/\ ?(?P<denominator>\d+)
    )\ ?°?""",
    re.VERBOSE,
)
_SCALE_AND_PERCENT = re.compile(rf"(?P<scales>(?: ?{_SCALE})*)(?P<percent> ?(?:%|per ?cent\b))?", re.IGNORECASE)
_TRAILING_PUNCTUATION = re.compile(r"(?:[ (\[{*_<>]|(?<= )-)+\Z")
# What makes a number part of something larger, as in "2x", "5K" or "3 quarters".
_SYMBOL_AFTER = re.compile(
    rf"(?:[{_VARIABLES}]|(?<=\d)[KMB])(?![A-Za-z])| ?[xyz](?![\w-])"
    rf"|(?<=[}}i]) [{_VARIABLES}]\b(?! [a-z])| (?:{'|'.join(_DENOMINATORS)})s\b|‰|/[xyzn]\b|\\"
)


@dataclass(frozen=True)
class Number:
    """A value, and whether it had a per cent sign."""

    value: Fraction
    is_percent: bool = False


@dataclass(frozen=True)
class Quantity:
    """A span of text that is one number or expression, or that only looks like one, as a time or a date does."""

    start: int
    end: int  # after its scale word and per cent sign
    spelling: str  # empty if it is part of something larger, such as a formula with variables
    scale: int = 1
    is_percent: bool = False

    @cached_property
    def number(self) -> Number | None:
        """The value, or None if the span cannot be parsed completely."""
        try:
            value = _value_of(self.spelling)
        except (ValueError, ZeroDivisionError):  # Python also refuses thousands of digits
            return None
        return None if value is None else Number(value * self.scale, self.is_percent)


def respelled(text: str) -> str:
    """Return the text with one notation for each operator, digits for number words, and no currency or markup."""
    text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}", without_text_commands(text))
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text).replace("º", "°")
    text = plain_typography(unicodedata.normalize("NFKC", text)).replace("\N{FRACTION SLASH}", "/")
    text = _NUMBER_IN_WORDS.sub(_in_digits, _PRONOUN.sub("it", text))
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()


def quantities_in(text: str) -> list[Quantity]:
    """Return the quantities of a `respelled` text, in order."""
    runs = (run for run in _MATH_RUN.finditer(text) if re.search(r"\d|\\pi|\\infty", run[0]))
    return [_quantity(text, *_trimmed(text, *run.span())) for run in runs]


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """The extent of a run without the brackets and dashes of the sentence around it."""
    if end - start > 4 * expressions.MAX_LENGTH:
        return start, end
    follows_word = re.search(r"[A-Za-z]{3} ?\Z", text[max(0, start - 4) : start])
    if re.match(r"[)\]] -?[\d\\]", text[start:end]) or (follows_word and text.startswith("- ", start)):
        start += 2  # as in `(B) 5` and `Total - 5`, and not in `x - 5` or `is - 5`
    if tail := _TRAILING_PUNCTUATION.search(text, start, end):
        is_formula = re.search("[-*<>({]", tail[0]) and re.match(r"[A-Za-z](?![A-Za-z]| [a-z])", text[end : end + 3])
        end = end if is_formula else tail.start()
    if text[end - 1] in "-/" and re.match("[A-Za-z]{2}|[^\x00-\x7f]", text[end : end + 2]):  # 5-year, 5/hour
        end -= 1
    while text[end - 1] in ")]} " and _depth(text[start:end]) < 0:
        end -= 1
    while text[start] in "([{ " and _depth(text[start:end]) > 0:
        start += 1
    return start, len(text[start:end].rstrip()) + start


def _quantity(text: str, start: int, end: int) -> Quantity:
    spelling, before = text[start:end].strip(), text[max(0, start - 3) : start]
    follows_symbol = re.search(r"(?<![A-Za-z])[A-Za-z] ?\Z", before) and re.match(rf"{_OPERATOR}|\(", spelling)
    follows_article = before.endswith("a ") and re.match(r"[-+]\d", spelling)
    is_attached = re.search(r"[A-Za-z]\Z", before) and not spelling.startswith("-")
    if (follows_symbol and not follows_article) or is_attached or _SYMBOL_AFTER.match(text, end):
        spelling = ""
    suffix = _SCALE_AND_PERCENT.match(text, end)
    assert suffix is not None
    scale = math.prod(_SCALES[word] for word in re.findall(_SCALE, suffix["scales"].lower())[:4])
    return Quantity(start, suffix.end(), spelling, scale, bool(suffix["percent"]))


def _value_of(spelling: str) -> Fraction | None:
    if bracketed := re.fullmatch(r"[(\[{]([^(){}\[\]]*)[)\]}]", spelling):
        spelling = bracketed[1].strip()
    plain = _PLAIN_NUMBER.fullmatch(spelling)
    if plain is None:
        is_division = re.search(r"[(.].*/|/.*[(.]", spelling[: expressions.MAX_LENGTH])
        is_formula = is_division or re.search(r"[\\^*+]", spelling)
        return expressions.value_of(spelling) if is_formula else None  # 3-5 is a range, and 3/4/2020 a date
    if plain["decimal"]:
        value = Fraction(re.sub("[, ]", "", plain["decimal"]))
    else:
        value = int(plain["whole"] or 0) + Fraction(int(plain["numerator"]), int(plain["denominator"]))
    return -value if plain["sign"] == "-" else value


def _depth(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def _in_digits(words: re.Match[str]) -> str:
    whole = _from_words(words["whole"])
    if words["decimals"]:
        return f"{whole}." + "".join(str(_WORD_VALUES[digit]) for digit in words["decimals"].lower().split())
    if words["part"]:
        numerator = f"{whole} {_from_words(words['count'])}" if words["count"] else whole
        return f"{numerator}/{_DENOMINATORS[words['part'].lower()]}"
    return str(whole)


def _from_words(words: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", words.lower())[:64]:
        if word in ("hundred", "dozen"):
            group *= _SCALES[word]
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += 1 if word == "a" else _WORD_VALUES.get(word, 0)  # or it is "and"
    return total + group
