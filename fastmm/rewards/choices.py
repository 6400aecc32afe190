"""Reading which option of a multiple-choice question a text picks.

A text's candidate letters are found first. The words before and after each then say whether it is picked or rejected.
"""

import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastmm.data.choices import OPTION_COLUMNS, option_entries
from fastmm.data.literals import unpacked
from fastmm.data.parts import without_none
from fastmm.rewards import numbers
from fastmm.rewards.answers import (
    SENTENCE_END,
    declarations,
    first_sentence,
    marked_answer,
    tagged_answer,
    without_text_commands,
)
from fastmm.rewards.comparison import as_text
from fastmm.rewards.texts import UNSPACED_SCRIPTS, plain_text, plain_typography

_DECIMALS = 24  # values are rounded to this, so that a fraction equals the value of its LaTeX form
_CONTEXT = 48  # characters on each side of a letter
_HEDGE = ""  # in place of a letter: the text picks several options, so it picks none

_WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPTS}\uac00-\ud7af]"  # a word character, except of a script without spaces
# A letter that stands alone: "(b)", "B" or "b.". Not one in a word, an abbreviation or a formula such as "B = 3".
_LETTER = re.compile(
    rf"""(?<!{_WORD_CHARACTER})(?<![\\^'∠△°])(?<!\w[-.])(?<![^\WA-Z]/)(?:
        \((?P<bracketed>[A-Za-z])\)
      | (?P<capital>[A-Z])(?!{_WORD_CHARACTER}|['-]\w|\.[A-Za-z]\.|\ ?[=+^])
      | (?P<small>[a-z])(?=\.?[^\S\n]*$|[.):,]\ |\ or\ [a-z]\b)
    )""",
    re.VERBOSE | re.MULTILINE,
)
# What follows a letter, as in "A is" or "A because", and never the article "A" or the pronoun "I".
_AFTER_A_LETTER = re.compile(
    r"(?! [a-z])| (?:is|or|and|as|because|since|for|which|with|but|not|given|due|based|here|seems|looks|appears|fits"
    r"|matches|shows|describes|has|does|best|would be|must be|should be)\b"
)
# "angle B", "vitamin C" or "5 A", where the letter is no option.
_NOUN_BEFORE = re.compile(
    r"(?:\b(?:angle|point|vertex|triangle|circle|line|side|vitamin|figure|plan|type)s? |\d ?|[点角圆⊙])\Z",
    re.IGNORECASE,
)
_OPTION_WORD = r"(?:option|choice|letter|选项)"
# Words that may stand between "the answer is" and its letter.
_FILLER = re.compile(
    rf"(?:[\W_]|{_OPTION_WORD}|the|most|likely|probably|clearly|definitely|therefore|thus|indeed|I think|I believe)*",
    re.IGNORECASE,
)
# "The correct option is B" or "I choose B".
_PICKED_BEFORE = re.compile(
    rf"""(?:\b(?:(?:correct|right|best|closest|final|my|the|likely|appropriate)\ {_OPTION_WORD}(?:\ letter)?
            (?:\ (?:for|to)\ [^.\n]{{1,24}})?\ ?(?:is|would\ be|should\ be|:)
          | choose|pick|select|go\ with|(?:corresponds?\ to|matches)\ {_OPTION_WORD})
        | (?<!不)(?:选择|选(?!项))|正确的?(?:选项)?[是为:])
        [\W_]{{0,4}}(?:{_OPTION_WORD}\ ?)?\Z""",
    re.VERBOSE | re.IGNORECASE,
)
# "B is correct" or "B. a dog is the answer".
_PICKED_AFTER = re.compile(
    r"(?:[.):]? [^.\n,]{1,24}?)??[.)]? (?:is|seems) (?:the )?"
    r"(?:correct|right\b(?! [a-z])|best|answer|right (?:answer|option|one))"
    r"|(?:选项|项)?是?(?:正确|对的)",
    re.IGNORECASE,
)
# "not B", "rule out B" or "the wrong answer is B".
_REJECTED_BEFORE = re.compile(
    r"(?:(?:\b(?:can)?not|n't|all but|\bneither|\bnor|\bnever"
    r"|rather than|instead of|rules? out|eliminates?|excludes?|except)"
    rf"(?: (?:be|choose|pick|select))? "
    rf"|\b(?:incorrect|wrong) (?:answer|{_OPTION_WORD}) is |不是|不选|排除)(?:{_OPTION_WORD} ?)?\Z",
    re.IGNORECASE,
)
# "B is wrong", "B and C are not" or "B. a dog: no".
_REJECTED_AFTER = re.compile(
    r"[.):]? (?:(?:is|are)(?:n't| not| wrong| incorrect| false)|cannot|can't|does(?: not|n't))\b"
    r"| and [A-Z] are (?:not|wrong|incorrect)\b|[.):] (?:wrong|incorrect)\b(?! [a-z])"
    r"|[.):] [^\n:]{1,24}: (?:no|wrong|incorrect)\b"
    r"|(?:选项|项)?是?(?:错|不正确|不对)",
    re.IGNORECASE,
)
# What joins the two letters of "A or B", "A/B" or "A. cat or maybe B".
_BETWEEN_ALTERNATIVES = re.compile(
    rf"\)?(?: ?[/,、&+] ?|(?:[.:]? [^\s.,]{{1,16}})?,? \(?(?:or|and)(?: maybe| perhaps| possibly)? "
    rf"|或者?|和| )(?:{_OPTION_WORD} )?",
    re.IGNORECASE,
)
_MARKUP = re.compile(r"[*`$]|\\[()\[\]]|(?<![^\W_])_+|(?<!_)_+(?![\w{])")  # of Markdown and LaTeX, but no subscript
_CONCLUDING_WORD = re.compile(r"\b(?:so|therefore|thus|hence|leaves)\b|所以|因此|故", re.IGNORECASE)


@dataclass(frozen=True)
class _Mention:
    """A letter that may name an option."""

    letter: str
    index: int  # among the text's mentions
    start: int
    end: int
    before: str  # the text that leads up to it
    is_word: bool  # it may be the article "A", or a small letter that is not set off


def _options_of(row: Mapping[str, Any]) -> dict[str, str]:
    """The text of each of the row's options by its letter, without a leading label such as "B. "."""
    for column in OPTION_COLUMNS:
        cell = unpacked(row.get(column))
        options = option_entries(cell) or (list(without_none(cell).values()) if isinstance(cell, Mapping) else [])
        if options:
            lettered = zip(string.ascii_uppercase, options, strict=False)
            return {letter: re.sub(rf"^\(?{letter}[.):] +", "", as_text(text).strip()) for letter, text in lettered}
    return {}


def of_reference(reference: str, row: Mapping[str, Any]) -> str | None:
    """Return the letter of the option that a reference gives as a letter, as its text, or in a sentence."""
    answer, options = marked_answer(reference), _options_of(row)
    by_text = _option_with_text(answer, options)
    letter = re.fullmatch(r"\W*([A-Za-z])\W*", answer)
    if letter and (letter[1].upper() in options or not options) and not (by_text and letter[1].islower()):
        return letter[1].upper()
    return by_text or _Reply(answer, options).declared()


def of_reply(reply: str, row: Mapping[str, Any]) -> str | None:
    """Return the letter of the option that a reply picks, or None if it picks none or several."""
    answer, options = marked_answer(reply), _options_of(row)
    marked = _Reply(answer, options)
    letter = marked.picked()
    if letter is None and not marked.has_letters and answer != tagged_answer(reply):  # `\boxed{}` holds a value
        return _Reply(tagged_answer(reply), options).declared()
    return letter


def _option_with_text(text: str, options: Mapping[str, str]) -> str | None:
    """The letter of the one option that equals `text`: exactly, or else but for case and punctuation, or in value."""
    forms = (str.strip, plain_text, _value) if len(text) < _CONTEXT else (str.strip, plain_text)
    for form in forms if options else ():
        wanted = form(text)
        same = {option: letter for letter, option in reversed([*options.items()]) if wanted and form(option) == wanted}
        if same:
            return same.popitem()[1] if len(same) == 1 else None
    return None


def _value(text: str) -> object:
    """The number in a text such as `70°`, or None if the text has words other than a short unit."""
    words = re.findall(r"(?<![\\A-Za-z])[A-Za-z]{3,}", text)
    number = None if words else numbers.of_reference(text)
    return number and (round(number.value, _DECIMALS), number.is_percent)


class _Reply:
    """A text and its candidate letters. A private finder returns a letter, `_HEDGE`, or None to try the next finder."""

    def __init__(self, text: str, options: Mapping[str, str]) -> None:
        text = plain_typography(unicodedata.normalize("NFKC", without_text_commands(text)))
        self._text = _MARKUP.sub("", text).strip()
        self._options = options
        self._mentions = self._find_mentions()
        self.has_letters = any(not mention.is_word for mention in self._mentions)

    def declared(self) -> str | None:
        """The option that the text declares, or that it opens with."""
        letter = self._declaration()
        return (self._opening() if letter is None else letter) or None

    def picked(self) -> str | None:
        """The option that the most explicit evidence points to, or else the only one that is not rejected."""
        for find in (self._declaration, self._conclusion, self._opening, self._by_text):
            if (letter := find()) is not None:
                return letter or None
        return self._not_rejected(self._mentions) or None

    def _find_mentions(self) -> list[_Mention]:
        mentions: list[_Mention] = []
        for match in _LETTER.finditer(self._text):
            letter = match[match.lastgroup or 0].upper()
            before = self._text[max(0, match.start() - _CONTEXT) : match.start()]
            may_be_word = match["capital"] and not _AFTER_A_LETTER.match(self._text, match.end())
            if (self._options and letter not in self._options) or (letter == "I" and may_be_word):
                continue
            if not match["bracketed"] and _NOUN_BEFORE.search(before):
                continue
            opens_sentence = re.search(r"(?:\A|[.!?:\n\"])[ \-\"]*\Z", before)
            has_its_text = self._text.startswith(f" {self._options.get(letter)}", match.end())
            is_word = match["small"] or (letter == "A" and may_be_word and opens_sentence and not has_its_text)
            mentions.append(_Mention(letter, len(mentions), *match.span(), before, bool(is_word)))
        return mentions

    def _declaration(self) -> str | None:
        """The last of "the answer is B", "I choose B" and "B is correct"."""
        found: list[tuple[int, str]] = []
        for rest in declarations(self._text):
            start = len(self._text) - len(rest)
            if (letter := self._stated(start, first_sentence(rest))) is not None:
                found.append((start, letter))
                break
        for mention in self._mentions:
            is_right = not mention.is_word and self._is_called_right(mention)
            if (is_right or _PICKED_BEFORE.search(mention.before)) and not self._is_rejected(mention):
                found.append((mention.start, self._unless_hedged(mention)))
        return max(found)[1] if found else None

    def _stated(self, start: int, sentence: str) -> str | None:
        """The option in the sentence that follows "the answer is" at `start`."""
        end = self._text.index(sentence, start) + len(sentence)
        inside = [mention for mention in self._mentions if start <= mention.start < end]
        is_leading = inside and _FILLER.fullmatch(self._text[start : inside[0].start][:_CONTEXT])
        leading = inside[0] if is_leading and not self._is_rejected(inside[0]) else None
        if leading and not leading.is_word:
            return self._unless_hedged(leading)
        letter = _option_with_text(sentence, self._options) or self._not_rejected(inside)
        return self._unless_hedged(leading) if leading and letter is None else letter

    def _conclusion(self) -> str | None:
        """The option of a last sentence that begins with "so", or that is nothing else."""
        ends = [end.end() for end in SENTENCE_END.finditer(self._text) if not self._ends_a_label(end.start())]
        start = ends[-1] if ends else 0
        inside = [mention for mention in self._mentions if mention.start >= start]
        if re.fullmatch(r"\W*[A-Z]\W*", self._text[start:]):
            is_list = len(self._mentions) > 1 and not re.search(r"[^\W\d]{2}", self._text)
            return self._not_rejected(self._mentions if is_list else inside)
        conclusions = list(_CONCLUDING_WORD.finditer(self._text, start))
        if not conclusions:
            return None
        return self._not_rejected([mention for mention in inside if mention.start >= conclusions[-1].end()])

    def _opening(self) -> str | None:
        """The option of "B. a cat", unless that is the first entry of a list of the options."""
        if not self._mentions:
            return None
        first, *others = self._mentions
        is_set_off = self._text[first.end - 1] == ")" or re.match(r"[.):\],]|\s*(?:\n|\Z|- )", self._text[first.end :])
        if not is_set_off or not re.fullmatch(rf"\W*(?i:{_OPTION_WORD} ?)?", self._text[: first.start]):
            return None
        is_alone = re.match(r"[.)]?[^\S\n]*\n", self._text[first.end :])
        listed = [other.letter for other in others if self._is_label(other)]
        if self._is_rejected(first) or not (is_alone or not listed or first.letter in listed):
            return None
        return self._unless_hedged(first)

    def _by_text(self) -> str | None:
        """The option whose text is the reply, or opens it as in "Yes, ...", or ends it as in "... is a cat"."""
        ending = re.split(r"\b(?:is|are|be)\b:?|[=是为]", self._text[-4 * _CONTEXT :])[-1]
        opening = re.split(r"[,.] |\n", self._text, maxsplit=1)[0]
        texts = (self._text, opening, ending, re.sub(r"^ (?:an?|the) ", "", ending))
        return next(filter(None, (_option_with_text(text, self._options) for text in texts)), None)

    def _not_rejected(self, mentions: Sequence[_Mention]) -> str | None:
        """The one option among these mentions that is not rejected, or `_HEDGE` if there are several."""
        mentions = [mention for mention in mentions if not mention.is_word]
        rejected = {mention.letter for mention in mentions if self._is_rejected(mention)}
        remaining = {mention.letter for mention in mentions} - rejected
        if len(remaining) == 1:
            return remaining.pop()
        return _HEDGE if remaining else None

    def _unless_hedged(self, mention: _Mention) -> str:
        """The letter of a mention, or `_HEDGE` if a neighbour is offered as an alternative, as in "A or B"."""
        for other in self._mentions[max(0, mention.index - 1) : mention.index + 2]:
            first, second = (other, mention) if other.start < mention.start else (mention, other)
            gap = self._text[first.end : second.start][:_CONTEXT]
            is_option_text = _option_with_text(other.letter, self._options) == mention.letter  # as in "(B) C"
            if other.letter == mention.letter or is_option_text or not _BETWEEN_ALTERNATIVES.fullmatch(gap):
                continue
            if not self._is_rejected(other) and not (other.is_word and other.letter == "A"):
                return _HEDGE
        return mention.letter

    def _is_called_right(self, mention: _Mention) -> bool:
        verdict = _PICKED_AFTER.match(self._text, mention.end)
        following = self._mentions[mention.index + 1 : mention.index + 2]
        return verdict is not None and all(other.start >= verdict.end() for other in following)

    def _is_rejected(self, mention: _Mention) -> bool:
        verdict = _REJECTED_AFTER.match(self._text, mention.end)
        if verdict and len(self._mentions) == 1 and verdict[0][0] in ".:":  # it is the text of the option
            verdict = None
        return bool(verdict or _REJECTED_BEFORE.search(mention.before))

    def _is_label(self, mention: _Mention) -> bool:
        """Whether the letter heads an entry of a list of options."""
        around_its_end = self._text[mention.end - 1 : mention.end + 3]
        return not mention.is_word and bool(re.match(r"(?:\w[.):]|\)) \S", around_its_end))

    def _ends_a_label(self, position: int) -> bool:
        """Whether the full stop at `position` is that of "B. a cat"."""
        return bool(re.fullmatch(r"\W[A-Z]\. ", self._text[max(0, position - 2) : position + 2]))
