"""Finds the assistant's responses in a row of tokens, so that they alone are trained on."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, zip_longest

from fastmm.prompts.processors import render, text_message, tokenizer_of
from fastmm.stack import Processor

IGNORE_INDEX = -100  # the label of a token that has no loss

_PROBE_TURNS = {"FIRST": "user", "SECOND": "assistant", "THIRD": "user", "FOURTH": "assistant", "FIFTH": "user"}


class ResponseMasker:
    """Finds responses by the texts that open a user's turn and an assistant's, which default to the template's own."""

    def __init__(
        self, processor: Processor, instruction_part: str | None = None, response_part: str | None = None
    ) -> None:
        if instruction_part is None or response_part is None:
            own_instruction, own_response = _markers_of_template(processor)
            instruction_part = instruction_part or own_instruction
            response_part = response_part or own_response
        if not instruction_part.strip() or not response_part.strip():
            raise ValueError("instruction_part and response_part must each hold more than white space.")
        self.response_part = response_part
        self._tokenizer = tokenizer_of(processor)
        response, instruction = re.escape(_no_spaces(response_part)), re.escape(_no_spaces(instruction_part))
        self._marker = re.compile(f"(?P<response>{response})|{instruction}")
        self._token_texts: dict[int, str] = {}

    def mask(self, ids: Sequence[int]) -> list[bool]:
        """Return whether each token belongs to a response, its end token included.

        Texts are compared, without white space, because the same words are other tokens beside other neighbours.
        """
        pieces = list(map(self._token_text, ids))
        bare_pieces = list(map(_no_spaces, pieces))
        ends = list(accumulate(map(len, bare_pieces)))
        markers = list(self._marker.finditer("".join(bare_pieces)))
        mask = [False] * len(ids)
        for marker, following in zip_longest(markers, markers[1:]):
            if marker["response"] is None:
                continue
            stop = len(ids)
            if following is not None:
                stop = bisect_left(ends, following.start() + 1)
            start = self._past_marker_spaces(pieces, bisect_left(ends, marker.end()) + 1, stop)
            mask[start:stop] = [True] * (stop - start)
        return mask

    def _past_marker_spaces(self, pieces: Sequence[str], start: int, stop: int) -> int:
        """Move `start` past the tokens that are only the white space at the end of `response_part`."""
        spaces = len(_trailing_spaces(self.response_part)) - len(_trailing_spaces(pieces[start - 1]))
        while start < stop and not pieces[start].strip() and len(pieces[start]) <= spaces:
            spaces -= len(pieces[start])
            start += 1
        return start

    def _token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return self._token_texts[token]


def _markers_of_template(processor: Processor) -> tuple[str, str]:
    """Return the texts that open a user's turn and an assistant's, from the rendering of a made-up conversation."""
    messages = [text_message(processor, role, word) for word, role in _PROBE_TURNS.items()]
    between = re.split("|".join(_PROBE_TURNS), render(processor, messages))
    if len(between) == len(messages) + 1:
        closing = between[-1].strip()  # of a user's turn, and nearly always of an assistant's too
        response_part = _after_closing(between[1], closing)
        instruction_part = _after_closing(between[2], closing)
        if response_part.strip() and instruction_part.strip() and between[2].strip().startswith(closing):
            return instruction_part, response_part
    raise ValueError(
        "The chat template's turn markers could not be worked out. Give instruction_part and response_part, "
        "such as '<|im_start|>user\\n' and '<|im_start|>assistant\\n'."
    )


def _after_closing(text: str, closing: str) -> str:
    """Return what stands between the end of one turn and the words of the next."""
    return text.strip().removeprefix(closing).lstrip() + _trailing_spaces(text)


def _no_spaces(text: str) -> str:
    return "".join(text.split())


def _trailing_spaces(text: str) -> str:
    return text[len(text.rstrip()) :]
