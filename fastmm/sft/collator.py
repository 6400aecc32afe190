"""Batches for supervised training, from rows that are read by the same code as GRPO's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastmm.data.layouts import as_message
from fastmm.data.rows import with_pictures
from fastmm.errors import RowError
from fastmm.models.structure import ModelStructure, context_length
from fastmm.notices import warn_once
from fastmm.prompts import messages
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.media_loader import MediaSettings
from fastmm.prompts.messages import Conversation
from fastmm.prompts.prompt import Prompt
from fastmm.sft.responses import IGNORED, Turns

_ANSWERS = ("completion", "response", "answer")


class VisionDataCollator:
    """For `SFTTrainer(data_collator=...)`, with any mix of images, video, audio and text.

    A row is a whole conversation in `messages`, or a GRPO row whose `prompt` has a `completion`, `response` or
    `answer`. Then only that is trained on, unless `completion_only_loss=False`. Media tokens never are.
    `media` takes `video_fps`, `video_max_frames`, `video_max_pixels` and `use_audio_in_video`.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        max_seq_length: int | None = None,
        formatting_func: Any = None,
        resize: int | tuple[int, int] | str = "max",
        train_on_responses_only: bool = False,
        instruction_part: str | None = None,
        response_part: str | None = None,
        completion_only_loss: bool = True,
        **media: Any,
    ) -> None:
        self._structure = ModelStructure(model)
        self.processor, self._format, self._completion_only = processor, formatting_func, completion_only_loss
        self.turns = Turns(processor, instruction_part, response_part) if train_on_responses_only else None
        if resize != "max":
            warn_once(f"resize={resize!r} is not applied: the processor sizes images, exactly as it will in GRPO.")
        base = self._structure.base
        wish = max_seq_length or getattr(base, "max_seq_length", None)
        budget = Budget(context_length(base.config), max_seq_length=wish)
        self._encoder = PromptBuilder(processor, self._structure.placeholder_ids, MediaSettings(**media), budget)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._untrained, self._dtype = torch.tensor(self._structure.never_sampled, dtype=torch.long), base.dtype
        del self._structure  # loader workers get a copy of this object, and must not get one of the model

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        examples = [self._example(with_pictures(row)) for row in rows]
        fill = {"input_ids": self._tokenizer.pad_token_id, "labels": IGNORED}
        names = dict.fromkeys(name for example in examples for name in example)
        return {
            name: _joined(name, [one[name] for one in examples if name in one], fill.get(name, 0)) for name in names
        }

    def _example(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """One row's inputs, made alone."""
        row = self._format(row) if self._format else row
        prompt, answer = _split(row)
        whole = messages.prompt_with_media({**row, "prompt": [*prompt, *answer]})
        encoded = self._encoder.encode(whole, add_generation_prompt=False)
        for topic, note in encoded.notes.items():
            warn_once(note, topic)
        trained = ~torch.isin(encoded.ids, self._untrained)
        if self.turns is not None:
            trained &= torch.tensor(self.turns.responses(encoded.ids.tolist()))
        if answer and self._completion_only:
            trained[: len(encoded) - self._answer_length(whole, len(prompt))] = False
        if not trained[1:].any():
            hint = f" Does response_part={self.turns.response_part!r} suit the chat template?" if self.turns else ""
            raise RowError(f"A row has no token to train on: {self._tail(encoded)!r}.{hint}")
        inputs = encoded.inputs(torch.device("cpu"), self._dtype)
        return {**inputs, "labels": encoded.ids.masked_fill(~trained, IGNORED)[None]}

    def _answer_length(self, whole: Any, turns: int) -> int:
        """In tokens. An answer is text, so the media need not be processed again to count it."""
        whole = whole if hasattr(self.processor, "tokenizer") else messages.text_only(whole)
        texts = [
            self.processor.apply_chat_template(shown, tokenize=False, add_generation_prompt=opened)
            for shown, opened in ((whole[:turns], True), (whole, False))
        ]
        opened, closed = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        differing = (at for at, pair in enumerate(zip(opened, closed, strict=False)) if pair[0] != pair[1])
        return len(closed) - next(differing, len(opened))

    def _tail(self, prompt: Prompt) -> str:
        return self._tokenizer.decode(prompt.ids[-60:])


def _split(row: Mapping[str, Any]) -> tuple[Conversation, Conversation]:
    """The turns that are given, and those that answer them if the row holds them apart."""
    for key in ("messages", "conversations"):
        if row.get(key):
            return [as_message(turn) for turn in row[key]], []
    prompt, answer = row.get("prompt"), next((row[key] for key in _ANSWERS if row.get(key) is not None), None)
    if not prompt or answer is None:
        raise RowError(
            f"A row needs `messages`, or a `prompt` with one of {', '.join(_ANSWERS)}. Its columns are {list(row)}."
        )
    is_chat = isinstance(answer, list) and all(isinstance(turn, Mapping) for turn in answer)
    return (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt),
        answer if is_chat else [{"role": "assistant", "content": str(answer)}],
    )


def _joined(name: str, values: Sequence[Any], fill: int) -> Any:
    """End to end, with every other axis padded on the right. That is how each family's processor makes a batch."""
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if not isinstance(values[0], Tensor) or not values[0].ndim:
        if any(value != values[0] for value in values):
            raise RowError(f"The rows of a batch differ in `{name}`. Give them one value, or use a batch size of 1.")
        return values[0]
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    widths = (
        [side for axis in range(value.ndim - 1, 0, -1) for side in (0, shape[axis] - value.shape[axis])]
        for value in values
    )
    return torch.cat([pad(value, width, value=fill) for value, width in zip(values, widths, strict=True)])
