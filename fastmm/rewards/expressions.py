"""The value of a LaTeX expression, by math-verify.

Its own time limit is a signal, which works only in the main thread and cannot stop a long multiplication. So it runs
without one, and is given only expressions that are small enough to be quick.
"""

import logging
import math
import re
import threading
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

from fastmm.utils.scoped import override_attr

MAX_LENGTH, MAX_DEPTH, MAX_DIGITS = 120, 4, 20
MAX_POWER = 20_000  # the product of all exponents, which bounds a power of a power
DIGITS_KEPT = 30
_TRIGONOMETRY = {"sin", "cos", "tan"}
COMMANDS = {"frac", "sqrt", "pi", "times", "cdot", "div", "ln", "log", *_TRIGONOMETRY}
_EXPONENT = re.compile(r"\^\{[-+]?(?:\\frac\{(\d+)\}\{\d+\}|(\d+)(?:[./]\d+)?)\}")
_PARSER = threading.Lock()  # its caches are shared, and not safe for threads


@lru_cache(maxsize=4096)
def value_of(latex: str) -> Fraction | None:
    """Return the real number that all of `latex` stands for, or None. It has `DIGITS_KEPT` digits."""
    if len(latex) > 2 * MAX_LENGTH or re.search(r"\d [\d.]", latex):  # the parser would add 2 to 3 in `2 3`
        return None
    latex = _explicit(latex)
    if not _is_quick(latex):
        return None

    import math_verify
    import sympy

    normalisation = math_verify.LatexNormalizationConfig(malformed_operators=True, boxed="none")
    whole = [math_verify.LatexExtractionConfig(normalization_config=normalisation)]
    with _PARSER, override_attr(logging.getLogger("math_verify.parser"), "disabled", True):  # it asks for a time limit
        parsed = math_verify.parse(f"${latex}$", whole, "no_fallback", "first_match", parsing_timeout=0)
    if not parsed or not isinstance(parsed[0], sympy.Expr):
        return None
    try:
        value = parsed[0].evalf(DIGITS_KEPT)
        fits_a_float = value.is_Number and math.isfinite(value) and (value == 0 or float(value))
        return Fraction(str(value)) if fits_a_float else None
    except (ArithmeticError, TypeError, ValueError):  # as in a division by 0
        return None


def _explicit(latex: str) -> str:
    """Write out what the parser reads otherwise than people do: `2^10`, `\\sqrt 12`, `2(3)`, `1,000` and degrees."""
    latex = re.sub(r"(?<![a-z]) | (?![\de])", "", latex)
    latex = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", latex)
    latex = re.sub(r"(\^|\\sqrt) ?(?:(-?[\d.]+)|\(([^()]*)\))", lambda m: f"{m[1]}{{{m[2] or m[3]}}}", latex)
    latex = re.sub(r"(_\{?\d+\}?)\(|(?<=[\d)}])\(", lambda m: m[0] if m[1] else r"\cdot(", latex)
    latex = re.sub(r"(?<=\))(?=\d)", r"\\cdot ", latex)
    if _TRIGONOMETRY & set(re.findall(r"[a-z]+", latex)):
        return re.sub(r"([\d.]+)°", r"(\\frac{\1\\pi}{180})", latex)
    return latex.replace("°", "")


def _is_quick(latex: str) -> bool:
    """Whether the expression has only known commands, and is small enough to evaluate without a time limit."""
    names = set(re.findall(r"[a-z]+", latex)) - {"e"}
    depths = list(accumulate((char in "({[") - (char in ")}]") for char in latex))
    exponents = [int(numerator or whole) + 1 for numerator, whole in _EXPONENT.findall(latex)]
    return (
        0 < len(latex) <= MAX_LENGTH
        and names <= COMMANDS
        and not re.search(rf"[^\w\\ .+\-*/^(){{}}\[\]]|[\d.]{{{MAX_DIGITS + 1}}}|\de-?\d", latex)
        and max(depths) <= MAX_DEPTH
        and min(depths) == depths[-1] == 0
        and len(exponents) == latex.count("^")
        and not re.search(_EXPONENT.pattern + r"\^", latex)
        and not re.search(r"\[(?![1-9]\d?\])", latex)  # a root's index is an exponent too
        and math.prod(exponents) <= (1 if names & _TRIGONOMETRY else MAX_POWER)
    )
