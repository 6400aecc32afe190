"""Finding the answer that a reply declares: after its thinking, in tags, in a box, or after "The answer is"."""

import re
from collections.abc import Iterator

from fastmm.rewards.completions import CLOSE, OPEN

_TAGS = (("<answer>", "</answer>"), ("<|begin_of_box|>", "<|end_of_box|>"))  # the second is GLM's
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BETWEEN_ALTERNATIVES = re.compile(r"(?:[\s$,]|\\[()\[\]]|\\q?quad|\\text\{|\}|\bor\b|\band\b|或|和){1,24}")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
# "The answer is", "Final result:" and the like, in several languages.
_DECLARATION = re.compile(
    r"""
    \b(?:answer|final\ (?:value|result)|antwort|réponse|respuesta|resposta|ответ)\b
    (?:\ (?:to|for)\ [^\n.:]{1,60}?(?=\ is\b)|\ here)?[*_"\ ]{0,4}
    (?: [:=\N{FULLWIDTH COLON}] | \n
      | \b(?:is|(?:would|will|should|must)\ be|ist|est|es)\b
        (?!\ (?:correct|incorrect|right\W\W|wrong|based|because))[*_\ ]{0,3}:? )
  | (?:答案(?:选项)?|答え|정답)[*】\ ]{0,3}(?:应该?|就)?
    (?:[是为為は은][:\N{FULLWIDTH COLON}]?|[:\N{FULLWIDTH COLON}]|(?<=】))
  | ^\#{4}(?=[^\n]{1,40}\s*\Z)  # as in GSM8K
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_DECLARATIONS_TRIED = 8
_NO_WORDS = re.compile(r"(?:[\s*_]|```\w*\n|\$\$|\\\[)*")
SENTENCE_END = re.compile(r"\n|[.!?;](?<!\bRs\.)(?<!\bapprox\.)[*_\"]{0,3}\s|\N{IDEOGRAPHIC FULL STOP}")


def without_thinking(text: str) -> str:
    """Return what follows the think block. One that a length limit has left open takes the rest of the text."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0].strip()


def tagged_answer(text: str) -> str:
    """Return what the last `<answer>` tag holds, or else all the text after the thinking."""
    text = without_thinking(text)
    for opening, closing in _TAGS:
        if opening in text:  # a stop string may have taken the closing tag
            text = text.rpartition(opening)[2].partition(closing)[0]
    return text.strip()


def marked_answer(text: str) -> str:
    """Return what the last `\\boxed{}` of the tagged answer holds, or else all of that answer.

    A box that is never closed counts as empty. Two different boxes that stand side by side are joined by "or".
    """
    text = tagged_answer(text)
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return text
    answer = _inside_braces(text, boxes[-1].end())
    if len(boxes) > 1 and (other := _inside_braces(text, boxes[-2].end())) not in ("", answer):
        between = text[boxes[-2].end() + len(other) + 1 : boxes[-1].start()]
        if _BETWEEN_ALTERNATIVES.fullmatch(between):
            answer = f"{other} or {answer}"
    return without_text_commands(answer).strip()


def without_text_commands(text: str) -> str:
    """Return the text with `\\text{cat}` and the like as `cat`."""
    return _TEXT_COMMAND.sub(r"\1", text)


def declarations(text: str) -> Iterator[str]:
    """Yield all that follows each "Answer:" or "the answer is", from the last of those to the first."""
    for match in list(_DECLARATION.finditer(text))[::-1][:_DECLARATIONS_TRIED]:
        yield text[match.end() :]


def first_sentence(text: str) -> str:
    """Return the first sentence or line that holds anything."""
    blank = _NO_WORDS.match(text)
    end = SENTENCE_END.search(text, blank.end() if blank else 0)
    return text[: end.end() if end else None].strip()


def bracket_end(text: str, start: int, opening: str = "{", closing: str = "}") -> int | None:
    """Return the index after the bracket that closes the one at `start`, or None if it is never closed."""
    depth = 0
    for bracket in re.compile(f"[{re.escape(opening + closing)}]").finditer(text, start):
        depth += 1 if bracket[0] in opening else -1
        if depth == 0:
            return bracket.end()
    return None


def _inside_braces(text: str, start: int) -> str:
    end = bracket_end(text, start - 1)
    return text[start : end - 1] if end else ""
