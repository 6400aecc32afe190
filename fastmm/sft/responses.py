"""Training on the assistant's turns alone."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

IGNORED = -100


class Turns:
    """Finds the responses in a row of tokens, by the texts that open a user's turn and an assistant's."""

    def __init__(self, processor: Any, instruction_part: str | None = None, response_part: str | None = None) -> None:
        if instruction_part is None or response_part is None:
            found = _from_template(processor)
            instruction_part, response_part = instruction_part or found[0], response_part or found[1]
        if not instruction_part.strip() or not response_part.strip():
            raise ValueError("instruction_part and response_part must each hold more than white space.")
        self.response_part = response_part
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._opening = re.compile(
            "|".join(f"({re.escape(_bare(part))})" for part in (response_part, instruction_part))
        )
        self._texts: dict[int, str] = {}

    def responses(self, ids: Sequence[int]) -> list[bool]:
        """Which tokens belong to a response, its end token included.

        Texts are compared, without white space: the same words are other tokens beside other neighbours.
        """
        pieces = [self._text(token) for token in ids]
        ends = list(accumulate(len(_bare(piece)) for piece in pieces))
        openings = list(self._opening.finditer(_bare("".join(pieces))))
        inside = [False] * len(ids)
        for opening, following in zip(openings, [*openings[1:], None], strict=False):
            if opening[1] is None:
                continue
            start = bisect_left(ends, opening.end()) + 1
            stop = len(ids) if following is None else bisect_left(ends, following.start() + 1)
            spaces = len(self.response_part) - len(self.response_part.rstrip())
            spaces -= len(pieces[start - 1]) - len(pieces[start - 1].rstrip())
            while start < stop and not pieces[start].strip() and len(pieces[start]) <= spaces:
                spaces, start = spaces - len(pieces[start]), start + 1
            inside[start:stop] = [True] * (stop - start)
        return inside

    def _text(self, token: int) -> str:
        if token not in self._texts:
            self._texts[token] = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return self._texts[token]


def _bare(text: str) -> str:
    return "".join(text.split())


def _from_template(processor: Any) -> tuple[str, str]:
    """Render a made-up conversation, and take what stands before each turn's words."""
    words = ["FIRST", "SECOND", "THIRD", "FOURTH", "FIFTH"]
    messages = [
        {
            "role": "assistant" if turn % 2 else "user",
            "content": [{"type": "text", "text": word}] if hasattr(processor, "tokenizer") else word,
        }
        for turn, word in enumerate(words)
    ]
    between = re.split("|".join(words), processor.apply_chat_template(messages, tokenize=False))
    if len(between) == len(words) + 1:
        closing = between[-1].strip()  # of a user's turn, and nearly always of an assistant's too
        parts = [text.strip().removeprefix(closing).lstrip() + text[len(text.rstrip()) :] for text in between[1:3]]
        if all(part.strip() for part in parts) and between[2].strip().startswith(closing):
            return parts[1], parts[0]
    raise ValueError(
        "The chat template's turn markers could not be worked out. Give instruction_part and response_part, "
        "such as '<|im_start|>user\\n' and '<|im_start|>assistant\\n'."
    )
