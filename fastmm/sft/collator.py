"""Makes batches for supervised training, from rows that are read by the same code as GRPO's."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import groupby, islice, takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from fastmm.data.layouts import TRAINED_TURNS, as_messages
from fastmm.data.literals import stored_turns, whole_as_int
from fastmm.data.messages import Conversation, Row, check_conversation, is_message, text_only, with_parts
from fastmm.data.placement import Notes, warn_notes
from fastmm.data.rows import with_pictures, without_media
from fastmm.models.structure import ModelStructure
from fastmm.prompts.batching import batched
from fastmm.prompts.processors import media_kinds, render
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import Messages, RowReader
from fastmm.prompts.settings import InputSettings, MediaSettings, record_inputs, recorded_inputs
from fastmm.sft.responses import IGNORE_INDEX, MaskOptions, ResponseMasker
from fastmm.unsloth_compat.arguments import COLLATOR, drop_unused
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once

_ROWS_SEARCHED = 200  # the rows that the main process searches for video files
_ANSWER_KEYS = ("completion", "response", "answer")


class VisionDataCollator:
    """For `SFTTrainer(data_collator=...)`, with any mix of images, video, audio and text.

    A row is a whole conversation in `messages`, or a GRPO row whose `prompt` has a `completion`, `response` or
    `answer`. Then only that is trained on, unless `completion_only_loss=False`. Media tokens never are.
    The arguments about responses are those of `train_on_responses_only`. `media` takes `video_fps`,
    `video_max_frames`, `video_max_pixels` and `use_audio_in_video`.
    """

    def __init__(
        self,
        model: nn.Module,
        processor: Processor,
        max_seq_length: int | None = None,
        formatting_func: Callable[[Row], Row] | None = None,
        resize: int | tuple[int, int] | str = "max",
        train_on_responses_only: bool = False,
        instruction_part: str | None = None,
        response_part: str | None = None,
        completion_only_loss: bool = True,
        *,
        last_response_only: bool = False,
        mask_out_tokens: Sequence[str] | str | None = None,
        force_match: bool = True,
        ignore_index: int = IGNORE_INDEX,
        pad_to_multiple_of: int | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        resize_dimension: int | str = 0,
        **media: Any,
    ) -> None:
        if train_on_responses_only not in (True, False, None):  # in Unsloth, ignore_index stands in this place
            raise TypeError(f"train_on_responses_only={train_on_responses_only!r}. Give ignore_index by its name.")
        if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
            raise ValueError(f"pad_to_multiple_of={pad_to_multiple_of} must be at least 1, or None.")
        drop_unused(media, COLLATOR)
        known = [field.name for field in fields(MediaSettings)]
        for name in media:
            if name not in known:
                raise TypeError(f"The collator has no argument {name!r}. Its media settings are {', '.join(known)}.")
        self.processor = processor
        self._mask_options = MaskOptions(instruction_part, response_part, last_response_only, mask_out_tokens)
        self._response_masker = ResponseMasker(processor, self._mask_options) if train_on_responses_only else None
        self._ignore_index = ignore_index
        self._length_unit = pad_to_multiple_of or 1
        self._tokenizer = tokenizer_of(processor)
        self._formatting_func = formatting_func
        self._completion_only_loss = completion_only_loss

        # The model is not kept, because each of the data loader's workers gets a copy of this object.
        structure = ModelStructure(model)
        settings = recorded_inputs(processor).inherited()
        settings = settings.overridden(
            max_seq_length=max_seq_length or getattr(structure.base, "max_seq_length", None),
            max_completion_length=0,
            chat_template_kwargs=chat_template_kwargs,
            resize=None if resize == "max" else resize,
            resize_dimension=resize_dimension,
            **media,
        )
        self.reader = RowReader(structure.base.config, processor, settings)
        self._media_token_ids = torch.tensor(structure.never_sampled, dtype=torch.long)
        self._dtype = structure.base.dtype

    def train_on_responses_only(self, options: MaskOptions) -> None:
        """Mask all but the responses from now on. Options that are not set keep the collator's own values."""
        given = {name: value for name, value in vars(options).items() if value}
        self._response_masker = ResponseMasker(self.processor, replace(self._mask_options, **given))

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Process each row alone, and join their inputs into one batch."""
        if self._response_masker is None and self._mask_options != MaskOptions():
            given = [name for name, value in vars(self._mask_options).items() if value]
            warn_once(f"Without train_on_responses_only=True, the collator does not use {', '.join(given)}.")
        inputs = []
        padding = {"input_ids": self._tokenizer.pad_token_id, "attention_mask": 0, "labels": self._ignore_index}
        for row in rows:
            example, labels = self._example(with_pictures(row))
            padding.update(dict.fromkeys(example.per_token_inputs, 0))
            inputs.append({**example.inputs(torch.device("cpu"), self._dtype), "labels": labels[None]})
        return batched(inputs, padding, self._length_unit)

    def read(self, row: Row, notes: Notes) -> tuple[Row, Conversation, Messages]:
        """Return the formatted row, its question's turns, and the whole conversation with its media in place."""
        if self._formatting_func:
            row = self._formatting_func(row)
        question, answer = _split(row)
        conversation = self.reader.messages({**row, "prompt": [*question, *answer]}, notes)
        self.reader.record_media(conversation)
        return row, question, conversation

    def _example(self, row: Row) -> tuple[Prompt, Tensor]:
        """Return one row's tokens and media, and its labels."""
        notes: Notes = {}
        row, question, conversation = self.read(row, notes)
        example = self.reader.encode(conversation, row, add_generation_prompt=False)
        warn_notes({**notes, **example.notes})

        trained = ~torch.isin(example.ids, self._media_token_ids)
        if self._response_masker is not None:
            trained &= torch.tensor(self._response_masker.mask(example.ids.tolist()))
        if len(conversation) > len(question) and self._completion_only_loss:
            assert not isinstance(conversation, str)
            answers = self._earlier_answers(example, question, row.get(TRAINED_TURNS) or ())
            answers[len(example) - self._answer_length(conversation, len(question), row) :] = True
            trained &= answers
        if not trained[1:].any():
            message = f"A row has no token to train on: {self._tokenizer.decode(example.ids[-60:])!r}."
            if self._response_masker is not None:
                message += f" Does response_part={self._response_masker.response_part!r} suit the chat template?"
            raise RowError(message)
        return example, example.ids.masked_fill(~trained, self._ignore_index)

    def _earlier_answers(self, example: Prompt, question: Conversation, turns: Sequence[int]) -> Tensor:
        """Return a mask of the tokens of the assistant's turns in `question` whose indices are in `turns`."""
        marked = torch.zeros(len(example), dtype=torch.bool)
        if not turns:
            return marked
        mask = ResponseMasker(self.processor).mask(example.ids.tolist())
        spans = [list(places) for is_answer, places in groupby(range(len(mask)), mask.__getitem__) if is_answer]
        answers = [place for place, turn in enumerate(question) if turn["role"] == "assistant"]
        if len(spans) != len(answers) + 1:
            raise RowError(
                f"A chat has {len(answers) + 1} turns of the assistant's, and its tokens show {len(spans)}. Check that "
                "the user's and the assistant's turns alternate, and that none is empty."
            )
        for place, span in zip(answers, spans, strict=False):
            marked[span] = place in turns
        return marked

    def _answer_length(self, conversation: Conversation, question_turns: int, row: Row) -> int:
        """Count the answer's tokens. An answer is text, so the media need not be processed again."""
        options = self.reader.template_options(row)
        conversation = with_parts(conversation) if media_kinds(self.processor) else text_only(conversation)
        question = render(self.processor, conversation[:question_turns], **options, add_generation_prompt=True)
        whole = render(self.processor, conversation, **options, add_generation_prompt=False)
        question_ids, whole_ids = self._tokenizer([question, whole], add_special_tokens=False)["input_ids"]
        shared_prefix = list(takewhile(bool, map(eq, question_ids, whole_ids)))
        return len(whole_ids) - len(shared_prefix)


def record_sft_inputs(trainer: Trainer, processor: Processor) -> None:
    """Store an SFT run's input settings in the processor. With another collator, only `max_seq_length` is known."""
    if isinstance(trainer.data_collator, VisionDataCollator):
        trainer.data_collator.reader.record()
        if trainer.args.dataloader_num_workers:  # workers record into their own copies of the processor
            for row in islice(without_media(trainer.train_dataset), _ROWS_SEARCHED):
                with suppress(Exception):  # a formatting_func may need decoded media, and a fault shows in training
                    trainer.data_collator.read(dict(row), {})
    elif hasattr(tokenizer_of(processor), "init_kwargs"):
        base = ModelStructure(trainer.model).base
        record_inputs(processor, InputSettings(max_seq_length=getattr(base, "max_seq_length", None)))


def _split(row: Row) -> tuple[Conversation, Conversation]:
    """Return the question's turns and the answer's. A whole conversation in `messages` has no separate answer."""
    for key in ("messages", "conversations"):
        if row.get(key):
            return as_messages(row[key]), []
    question = row.get("prompt")
    answers = [row[key] for key in _ANSWER_KEYS if row.get(key) is not None]
    if not question or not answers:
        raise RowError(
            f"A row needs `messages`, or a `prompt` with one of {', '.join(_ANSWER_KEYS)}. Its columns are {list(row)}."
        )
    if isinstance(question, str):
        question = as_messages(question) if stored_turns(question) else [{"role": "user", "content": question}]
    answer = answers[0]
    if not (isinstance(answer, list) and answer and is_message(answer[0])):
        answer = [{"role": "assistant", "content": _as_text(answer)}]
    check_conversation([*question, *answer], row)
    return list(question), answer


def _as_text(answer: Any) -> str:
    """Return an answer as the text to train on. Of a list of accepted answers, that is the most common one."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(answer, (list, tuple)) and answer and all(isinstance(item, str) for item in answer):
        return Counter(answer).most_common(1)[0][0]
    if isinstance(answer, (Mapping, list, tuple)):
        return json.dumps(answer, ensure_ascii=False, default=lambda value: getattr(value, "tolist", value.__str__)())
    return str(whole_as_int(answer))
