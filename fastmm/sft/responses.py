"""Finds the assistant's responses in a row of tokens, so that they alone are trained on."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest

from fastmm.data.parts import without_spaces
from fastmm.prompts.processors import render, text_message
from fastmm.utils.hf_compat import Processor, tokenizer_of

IGNORE_INDEX = -100  # the label of a token that has no loss

_PROBE_TURNS = {"FIRST": "user", "SECOND": "assistant", "THIRD": "user", "FOURTH": "assistant", "FIFTH": "user"}


@dataclass(frozen=True)
class MaskOptions:
    """Which tokens count as responses."""

    instruction_part: str | None = None  # the text that opens a user's turn. By default, the chat template's own
    response_part: str | None = None  # the same for an assistant's turn
    last_response_only: bool = False
    mask_out_tokens: Sequence[str] | str | None = None  # texts that are left out of a response, such as "</think>"


_DEFAULTS = MaskOptions()


class ResponseMasker:
    """Finds responses by the texts that open a user's turn and an assistant's."""

    def __init__(self, processor: Processor, options: MaskOptions = _DEFAULTS) -> None:
        left_out = options.mask_out_tokens or ()
        if isinstance(left_out, str):
            left_out = [left_out]
        self._left_out = list(map(without_spaces, left_out))
        if not all(self._left_out):
            raise ValueError(f"Each of mask_out_tokens={left_out!r} must hold more than white space.")
        self._last_response_only = options.last_response_only
        instruction_part, response_part = options.instruction_part, options.response_part
        if instruction_part is None or response_part is None:
            own_instruction, own_response = _markers_of_template(processor)
            instruction_part = instruction_part or own_instruction
            response_part = response_part or own_response
        if not instruction_part.strip() or not response_part.strip():
            raise ValueError("instruction_part and response_part must each hold more than white space.")
        self.response_part = response_part
        self._tokenizer = tokenizer_of(processor)
        response, instruction = re.escape(without_spaces(response_part)), re.escape(without_spaces(instruction_part))
        self._marker = re.compile(f"(?P<response>{response})|{instruction}")
        self._token_texts: dict[int, str] = {}

    def mask(self, ids: Sequence[int]) -> list[bool]:
        """Return whether each token belongs to a response, its end token included.

        Markers are matched as text without white space, because their tokens depend on the text around them.
        """
        pieces = list(map(self._token_text, ids))
        bare_pieces = list(map(without_spaces, pieces))
        ends = list(accumulate(map(len, bare_pieces)))
        text = "".join(bare_pieces)
        markers = list(self._marker.finditer(text))
        responses = []
        for marker, following in zip_longest(markers, markers[1:]):
            if marker["response"] is None:
                continue
            stop = bisect_left(ends, following.start() + 1) if following else len(ids)
            start = self._past_marker_spaces(pieces, bisect_left(ends, marker.end()) + 1, stop)
            responses.append((start, self._end_of_turn(ids, bare_pieces, start, stop)))
        if self._last_response_only:
            responses = responses[-1:]

        mask = [False] * len(ids)
        for start, stop in responses:
            mask[start:stop] = [True] * (stop - start)
        for left_out in self._left_out:
            for found in re.finditer(re.escape(left_out), text):
                start, stop = bisect_left(ends, found.start() + 1), bisect_left(ends, found.end()) + 1
                mask[start:stop] = [False] * (stop - start)
        return mask

    def _end_of_turn(self, ids: Sequence[int], bare_pieces: Sequence[str], start: int, stop: int) -> int:
        """Return the index after the end token and its white space. A tool's turn may lie between that and `stop`."""
        if self._tokenizer.eos_token_id not in ids[start:stop]:
            return stop
        end = ids.index(self._tokenizer.eos_token_id, start) + 1
        while end < stop and not bare_pieces[end]:
            end += 1
        return end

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


def _trailing_spaces(text: str) -> str:
    return text[len(text.rstrip()) :]
