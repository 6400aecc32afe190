"""Makes batches for supervised training, from rows that are read by the same code as GRPO's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastmm.data.layouts import as_message
from fastmm.data.rows import with_pictures
from fastmm.errors import RowError
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.media_loader import MediaSettings
from fastmm.prompts.messages import Conversation, Row, check_conversation, column_media, place_media, text_only
from fastmm.prompts.processors import media_kinds, render, tokenizer_of
from fastmm.prompts.prompt import Prompt
from fastmm.sft.responses import IGNORE_INDEX, ResponseMasker
from fastmm.stack import Processor

_ANSWER_KEYS = ("completion", "response", "answer")


class VisionDataCollator:
    """For `SFTTrainer(data_collator=...)`, with any mix of images, video, audio and text.

    A row is a whole conversation in `messages`, or a GRPO row whose `prompt` has a `completion`, `response` or
    `answer`. Then only that is trained on, unless `completion_only_loss=False`. Media tokens never are.
    `media` takes `video_fps`, `video_max_frames`, `video_max_pixels` and `use_audio_in_video`.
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
        **media: Any,
    ) -> None:
        if resize != "max":
            warn_once(f"resize={resize!r} is not applied: the processor sizes images, exactly as it will in GRPO.")
        self.processor = processor
        self.response_masker: ResponseMasker | None = None
        if train_on_responses_only:
            self.response_masker = ResponseMasker(processor, instruction_part, response_part)
        self._tokenizer = tokenizer_of(processor)
        self._formatting_func = formatting_func
        self._completion_only_loss = completion_only_loss

        # The model is not kept, because each of the data loader's workers gets a copy of this object.
        structure = ModelStructure(model)
        budget = Budget(max_seq_length=max_seq_length or getattr(structure.base, "max_seq_length", None))
        self._builder = PromptBuilder.for_model(structure.base.config, processor, MediaSettings(**media), budget)
        self._media_token_ids = torch.tensor(structure.never_sampled, dtype=torch.long)
        self._dtype = structure.base.dtype

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Process each row alone, and join their inputs into one batch."""
        columns = defaultdict(list)
        for row in rows:
            for name, value in self._inputs(with_pictures(row)).items():
                columns[name].append(value)
        padding = {"input_ids": self._tokenizer.pad_token_id, "labels": IGNORE_INDEX}
        return {name: _collate(name, values, padding.get(name, 0)) for name, values in columns.items()}

    def _inputs(self, row: Row) -> dict[str, Any]:
        """Return the model's arguments for one row, with its labels."""
        if self._formatting_func:
            row = self._formatting_func(row)
        question, answer = _split(row)
        conversation = place_media([*question, *answer], column_media(row))
        example = self._builder.encode(conversation, add_generation_prompt=False)
        for topic, note in example.notes.items():
            warn_once(note, topic)

        trained = ~torch.isin(example.ids, self._media_token_ids)
        if self.response_masker is not None:
            trained &= torch.tensor(self.response_masker.mask(example.ids.tolist()))
        if answer and self._completion_only_loss:
            trained[: len(example) - self._answer_length(conversation, len(question))] = False
        if not trained[1:].any():
            raise self._nothing_to_train_on(example)
        labels = example.ids.masked_fill(~trained, IGNORE_INDEX)
        return {**example.inputs(torch.device("cpu"), self._dtype), "labels": labels[None]}

    def _answer_length(self, conversation: Conversation, question_turns: int) -> int:
        """Count the answer's tokens. An answer is text, so the media need not be processed again."""
        if not media_kinds(self.processor):
            conversation = text_only(conversation)
        question = render(self.processor, conversation[:question_turns], add_generation_prompt=True)
        whole = render(self.processor, conversation, add_generation_prompt=False)
        question_ids, whole_ids = self._tokenizer([question, whole], add_special_tokens=False)["input_ids"]
        shared = 0
        for left, right in zip(question_ids, whole_ids, strict=False):
            if left != right:
                break
            shared += 1
        return len(whole_ids) - shared

    def _nothing_to_train_on(self, example: Prompt) -> RowError:
        message = f"A row has no token to train on: {self._tokenizer.decode(example.ids[-60:])!r}."
        if self.response_masker is not None:
            message += f" Does response_part={self.response_masker.response_part!r} suit the chat template?"
        return RowError(message)


def _split(row: Row) -> tuple[Conversation, Conversation]:
    """Return the turns that are given, and those that answer them if the row holds them apart."""
    for key in ("messages", "conversations"):
        if row.get(key):
            return list(map(as_message, row[key])), []
    question = row.get("prompt")
    answers = [row[key] for key in _ANSWER_KEYS if row.get(key) is not None]
    if not question or not answers:
        raise RowError(
            f"A row needs `messages`, or a `prompt` with one of {', '.join(_ANSWER_KEYS)}. Its columns are {list(row)}."
        )
    if isinstance(question, str):
        question = [{"role": "user", "content": question}]
    answer = answers[0]
    if not isinstance(answer, list) or not all(isinstance(turn, Mapping) for turn in answer):
        answer = [{"role": "assistant", "content": str(answer)}]
    check_conversation([*question, *answer], row)
    return list(question), answer


def _collate(name: str, values: Sequence[Any], padding: int) -> object:
    """Join the rows' values of one input, in the way that each family's processor makes a batch."""
    first = values[0]
    if isinstance(first, list):
        return list(chain.from_iterable(values))
    if isinstance(first, Tensor) and first.ndim:
        return _pad_and_concatenate(values, padding)
    if any(value != first for value in values):
        raise RowError(f"The rows of a batch differ in `{name}`. Give them one value, or use a batch size of 1.")
    return first


def _pad_and_concatenate(tensors: Sequence[Tensor], padding: int) -> Tensor:
    """Concatenate along the first axis, with every other axis padded on the right."""
    largest = torch.tensor([tensor.shape for tensor in tensors]).amax(0).tolist()
    padded = []
    for tensor in tensors:
        widths = []
        for axis in range(tensor.ndim - 1, 0, -1):  # `pad` starts at the last axis
            widths += [0, largest[axis] - tensor.shape[axis]]
        padded.append(pad(tensor, widths, value=padding))
    return torch.cat(padded)
