"""Normalizing texts, and comparing them for `exact_match` and `text_similarity`."""

import re
import unicodedata

from rapidfuzz.distance import Levenshtein

from fastmm.rewards.answers import declarations, first_sentence, marked_answer, tagged_answer

_TYPOGRAPHY = {
    **dict.fromkeys(map(ord, "\u2018\u2019\u201a\u201b\u02bc"), "'"),
    **dict.fromkeys(map(ord, "\u201c\u201d\u201e\u201f\u00ab\u00bb"), '"'),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\N{MINUS SIGN}"), "-"),
    **dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{SOFT HYPHEN}\N{WORD JOINER}")),
}
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"
_SPACE_IN_UNSPACED_SCRIPT = re.compile(rf"(?<=[{UNSPACED_SCRIPTS}]) | (?=[{UNSPACED_SCRIPTS}])")
_CLOSING_PUNCTUATION = ".,;:!?\N{IDEOGRAPHIC FULL STOP}\N{IDEOGRAPHIC COMMA} "
_WRAPPERS = (*(mark * 2 for mark in "*_`\"'$"), "「」", "『』", "《》")
_WRAPPERS_REMOVED = 8


def plain_typography(text: str) -> str:
    """Return the text with ASCII's quotes and hyphens, and without invisible characters."""
    return text.translate(_TYPOGRAPHY)


def spaced_evenly(text: str) -> str:
    """Return the words with one space between them, and none in a script that is written without spaces."""
    words = unicodedata.normalize("NFC", plain_typography(text)).split()
    return _SPACE_IN_UNSPACED_SCRIPT.sub("", " ".join(words))


def plain_text(text: str) -> str:
    """Return the text without case, uneven spacing, closing punctuation, or quotes or emphasis around all of it."""
    even = spaced_evenly(unicodedata.normalize("NFKC", text).casefold())
    plain = even.rstrip(_CLOSING_PUNCTUATION)
    for _ in range(_WRAPPERS_REMOVED):
        if len(plain) > 2 and plain[0] + plain[-1] in _WRAPPERS:
            plain = plain[1:-1].lstrip().rstrip(_CLOSING_PUNCTUATION)
    return plain or even  # an answer may be punctuation itself


def answers(reply: str) -> set[str]:
    """Return the plain text of a reply's whole answer, and that of what it declares last."""
    answer = marked_answer(reply)
    declared = next(declarations(answer), "")
    declared = re.sub(r"^[*_]+\s", "", declared)  # the end of **Answer:**
    sentence = first_sentence(declared)
    if answer.startswith("**") and sentence.count("**") == 1:  # **Answer: cat**
        sentence = sentence.replace("**", "")
    return set(map(plain_text, (answer, declared, sentence))) - {""}


def similarity(reply: str, transcript: str) -> float:
    """Return 1 minus the normalised edit distance. A reply's `\\boxed{}` counts only if the transcript has none."""
    readings = {tagged_answer(reply)}
    if marked_answer(transcript) == transcript:
        readings.add(marked_answer(reply))
    return max(Levenshtein.normalized_similarity(spaced_evenly(reading), transcript) for reading in readings)
