"""Completions as reward functions get them: TRL's string or messages, with a `FinalTurn` attached."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from fastmm.data.parts import text_of
from fastmm.media.sizes import BoxCoordinates, Size

if TYPE_CHECKING:  # the rewards are imported without transformers' models
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

    from fastmm.prompts.prompt import Prompt
    from fastmm.utils.hf_compat import Processor

OPEN, CLOSE = "<think>", "</think>"
_THINKING_TOKENS = {OPEN: OPEN, CLOSE: CLOSE, "[THINK]": OPEN, "[/THINK]": CLOSE}  # some tokenizers call them special
_THINKING_FIELDS = ("reasoning_content", "thinking")  # of a parsed message
_OPENING = re.compile(rf"{OPEN}\s*\Z")
_PROMPT_TAIL = 16  # the last tokens of a prompt, which are searched for an opening <think>


@dataclass(frozen=True)
class FinalTurn:
    """The model's last turn, as fastmm's own rewards read it."""

    text: str  # with its thinking between tags, even if the template opened those or a parser removed them
    coordinates: BoxCoordinates | None = None  # the system in which the model writes boxes, or None for pixels


class _Text(str):
    final_turn: FinalTurn


class _Message(dict[str, Any]):
    final_turn: FinalTurn


def final_turn(completion: Any, prompt: object = None) -> FinalTurn:
    """Return the `FinalTurn` attached to a completion, or else build one from the completion and its prompt."""
    turn = completion if isinstance(completion, str) else _last_turn(completion)
    if isinstance(turn, (_Text, _Message)):
        return turn.final_turn
    opening = _opening(prompt) if isinstance(prompt, str) else ""
    return FinalTurn(opening + (turn if isinstance(turn, str) else _with_thinking(turn)))


@dataclass(frozen=True)
class CompletionReader:
    """Converts one model's completions to the form that reward functions get, in training and in evaluation."""

    config: PretrainedConfig
    processor: Processor

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        from fastmm.utils.hf_compat import tokenizer_of

        return tokenizer_of(self.processor)

    def from_text(self, text: str, ids: Sequence[int], prompt: Prompt, row: Mapping[str, Any]) -> Any:
        """Return the completion of a reply that was sampled outside a trainer."""
        completion = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
        return self.from_trl(completion, ids, prompt)

    def from_trl(self, completion: Any, ids: Sequence[int], prompt: Prompt) -> Any:
        """Return a copy of a completion that is parsed where the tokenizer can do so, and carries its `FinalTurn`."""
        opening = _opening(self._decoded(prompt.ids[-_PROMPT_TAIL:].tolist()))
        decoded = opening + self._decoded(ids)
        coordinates = BoxCoordinates.of(self.config, self._seen_size(prompt))
        if isinstance(completion, str):
            text = _Text(completion)
            text.final_turn = FinalTurn(_whole_turn({"content": completion}, decoded, opening), coordinates)
            return text

        turns = list(completion)
        if len(turns) == 1 and turns[0].keys() == {"role", "content"}:  # some releases of TRL parse for few models
            turns = [self._parsed(ids, prompt) or turns[0]]
        last = _last_turn(turns)
        if len(turns) > 1:  # only the last think block can be this turn's
            is_cut = decoded.rfind(OPEN) > decoded.rfind(CLOSE)
            decoded = decoded[decoded.rfind(OPEN) :] if is_cut or _thinking(last) else ""
            opening = ""
        message = _Message(last)
        message.final_turn = FinalTurn(_whole_turn(last, decoded, opening), coordinates)
        return [message if turn is last else turn for turn in turns]

    def _parsed(self, ids: Sequence[int], prompt: Prompt) -> dict[str, Any] | None:
        """The message that TRL's parser makes, where both it and the tokenizer's schema exist."""
        if not any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema")):
            return None
        try:
            from trl.chat_template_utils import parse_response
        except ImportError:
            return None
        options = {"prefix": prompt.ids.tolist()} if "prefix" in inspect.signature(parse_response).parameters else {}
        return parse_response(self.tokenizer, list(ids), **options)

    def _decoded(self, ids: Sequence[int]) -> str:
        """The text without special tokens, other than those that open and close a think block."""
        tokenizer, tags = self.tokenizer, {}
        for token, tag in _THINKING_TOKENS.items():
            token_id = tokenizer.convert_tokens_to_ids(token)
            if token_id not in (None, tokenizer.unk_token_id):
                tags[token_id] = tag
        pieces = groupby(ids, tags.get)
        return "".join(tag or tokenizer.decode(list(piece), skip_special_tokens=True) for tag, piece in pieces)

    def _seen_size(self, prompt: Prompt) -> Size | None:
        """The size of the first picture in the model's input, for a processor that reports a grid of patches."""
        grids = prompt.media.get("image_grid_thw")
        if grids is None or not len(grids):
            return None
        _, rows, columns = grids[0].tolist()
        patch = getattr(self.processor.image_processor, "patch_size", None)
        return (columns * patch, rows * patch) if patch else None


def _whole_turn(turn: Mapping[str, Any], decoded: str, opening: str) -> str:
    """The turn with its thinking. `decoded` is its tokens' text, after the template's `opening`."""
    content = text_of(turn.get("content"))
    if OPEN in content or CLOSE in content:  # no parser has taken them out
        return opening + content
    if (OPEN in decoded or CLOSE in decoded) and not turn.get("tool_calls"):
        return decoded
    return _with_thinking(turn)


def _with_thinking(turn: Mapping[str, Any]) -> str:
    """The turn's text with its parsed thinking in tags. If nothing follows, the thinking was cut, and stays open."""
    content = text_of(turn.get("content"))
    if not _thinking(turn):
        return content
    closing = CLOSE if content or turn.get("tool_calls") else ""
    return OPEN + _thinking(turn) + closing + content


def _last_turn(turns: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    return next((turn for turn in reversed(turns) if turn.get("role", "assistant") == "assistant"), {})


def _thinking(turn: Mapping[str, Any]) -> str:
    return next((turn[name] for name in _THINKING_FIELDS if turn.get(name)), "")


def _opening(prompt: str) -> str:
    """The opening of a think block with which a rendered prompt ends, or nothing."""
    opening = _OPENING.search(prompt)
    return opening[0] if opening else ""
