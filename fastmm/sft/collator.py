"""Makes batches for supervised training, from rows that are read by the same code as GRPO's."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from fastmm.data.layouts import TRAINED_TURNS, as_messages
from fastmm.data.messages import Conversation, Row
from fastmm.data.parts import given_columns
from fastmm.data.placement import Notes
from fastmm.data.rows import without_media
from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.settings import InputSettings, MediaSettings, record_inputs
from fastmm.sft.examples import Dialogue, EncodedDialogue, Example, Examples, RowCollator
from fastmm.sft.responses import IGNORE_INDEX, MaskOptions, ResponseMasker
from fastmm.unsloth_compat.arguments import COLLATOR, drop_unused
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once

_ROWS_SEARCHED = 200  # the rows that the main process searches for video files
_ANSWER_KEYS = ("completion", "response", "answer")


class VisionDataCollator(RowCollator):
    """`SFTTrainer`'s collator for any mix of images, video, audio and text. Pass one to change its options.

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
        dataset_text_field: str = "text",
        **media: Any,
    ) -> None:
        if train_on_responses_only not in (True, False, None):  # in Unsloth, ignore_index stands in this place
            raise TypeError(f"train_on_responses_only={train_on_responses_only!r}. Give ignore_index by its name.")
        drop_unused(media, COLLATOR)
        known = [field.name for field in fields(MediaSettings)]
        for name in media:
            if name not in known:
                raise TypeError(f"The collator has no argument {name!r}. Its media settings are {', '.join(known)}.")
        self._mask_options = MaskOptions(instruction_part, response_part, last_response_only, mask_out_tokens)
        self._response_masker = ResponseMasker(processor, self._mask_options) if train_on_responses_only else None
        self._ignore_index = ignore_index
        self._text_field = dataset_text_field
        self._formatting_func = formatting_func
        self._completion_only_loss = completion_only_loss
        super().__init__(
            model,
            processor,
            pad_to_multiple_of,
            max_seq_length=max_seq_length,
            chat_template_kwargs=chat_template_kwargs,
            resize=None if resize == "max" else resize,
            resize_dimension=resize_dimension,
            **media,
        )

    def train_on_responses_only(self, options: MaskOptions) -> None:
        """Mask all but the responses from now on. Options that are not set keep the collator's own values."""
        given = {name: value for name, value in vars(options).items() if value}
        self._response_masker = ResponseMasker(self.processor, replace(self._mask_options, **given))

    def read(self, row: Row, notes: Notes) -> Dialogue:
        if self._formatting_func:
            row = self._formatting_func(row)
        for key in ("messages", "conversations"):
            if row.get(key):
                turns = as_messages(row[key])
                return Dialogue(row, self.reader.messages({**row, "prompt": turns}, notes), turns[:-1])
        answers = [row[key] for key in _ANSWER_KEYS if row.get(key) is not None]
        if row.get("prompt") and answers:
            return self._answered(row, row["prompt"], answers[0], notes)
        if row.get(self._text_field) and isinstance(row[self._text_field], str):
            return Dialogue(row, self.reader.messages({**row, "prompt": row[self._text_field]}, notes), "")
        raise RowError(
            f"A row needs `messages`, or a `prompt` with one of {', '.join(_ANSWER_KEYS)}. "
            f"Its columns with a value are {given_columns(row)}."
        )

    def encode(self, dialogue: Dialogue) -> EncodedDialogue:
        if self._response_masker is None and self._mask_options != MaskOptions():
            given = [name for name, value in vars(self._mask_options).items() if value]
            warn_once(f"Without train_on_responses_only=True, the collator does not use {', '.join(given)}.")
        whole = self._process(dialogue)
        (answer,) = self._answer_ids(dialogue) if dialogue.answers else (None,)
        if answer is not None and isinstance(dialogue.conversation, str):
            whole = whole.continued(answer.tolist())

        trained = ~torch.isin(whole.ids, self._media_token_ids)
        if self._response_masker is not None:
            trained &= torch.tensor(self._response_masker.mask(whole.ids.tolist()))
        if answer is not None and self._completion_only_loss:
            answers = self._earlier_answers(whole, dialogue.question, dialogue.row.get(TRAINED_TURNS) or ())
            answers[len(whole) - len(answer) :] = True
            trained &= answers
        if not trained[1:].any():
            message = f"A row has no token to train on: {self._tokenizer.decode(whole.ids[-60:])!r}."
            if self._response_masker is not None:
                message += f" Does response_part={self._response_masker.response_part!r} suit the chat template?"
            raise RowError(message)
        return EncodedDialogue(dialogue, [Example(replace(whole, is_scored=True), whole.ids[:0], trained)])

    def examples(self, rows: Sequence[EncodedDialogue]) -> Examples:
        return {"": [row.examples[0] for row in rows]}

    def tokens(self, rows: Sequence[EncodedDialogue]) -> dict[str, Any]:
        batch = self._padded(self.examples(rows))
        batch["labels"] = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, self._ignore_index)
        return batch

    def _earlier_answers(self, example: Prompt, question: Conversation | str, turns: Sequence[int]) -> Tensor:
        """Return a mask of the tokens of the assistant's turns in `question` whose indices are in `turns`."""
        marked = torch.zeros(len(example), dtype=torch.bool)
        if not turns or isinstance(question, str):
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


def record_sft_inputs(trainer: Trainer, processor: Processor) -> None:
    """Store the input settings of a run off the engine. With another collator, only `max_seq_length` is known."""
    if isinstance(collator := trainer.data_collator, RowCollator):
        collator.reader.record()
        if trainer.args.dataloader_num_workers:  # workers record into their own copies of the processor
            for row in islice(without_media(trainer.train_dataset), _ROWS_SEARCHED):
                with suppress(Exception):  # a formatting_func may need decoded media, and a fault shows in training
                    collator.reader.record_media(collator.read(dict(row), {}).conversation)
    elif hasattr(tokenizer_of(processor), "init_kwargs"):
        base = ModelStructure(trainer.model).base
        record_inputs(processor, InputSettings(max_seq_length=getattr(base, "max_seq_length", None)))
