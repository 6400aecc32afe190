"""`Example`, a conversation with a loss mask, and what every collator does to make and batch those."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.data.layouts import as_messages
from fastmm.data.literals import stored_turns
from fastmm.data.messages import Conversation, Row, check_conversation, is_message, is_rendered, text_only, with_parts
from fastmm.data.parts import is_missing
from fastmm.data.placement import Notes, warn_notes
from fastmm.data.rows import with_pictures
from fastmm.data.templates import as_text
from fastmm.models.structure import ModelStructure
from fastmm.prompts.batching import batched
from fastmm.prompts.processors import Options, media_kinds, render
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import Messages, RowReader
from fastmm.prompts.settings import InputSettings, recorded_inputs
from fastmm.prompts.special_tokens import check_spells_no_token
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor, tokenizer_of

# A batch's examples, under the prefix of their entries in it. That is "", and in KTO also "KL_".
Examples = Mapping[str, Sequence["Example"]]


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a batch."""

    prompt: Prompt  # with all the media. It may be the whole row
    completion: Tensor  # the text after it
    trained: Tensor  # for each token of both, whether it has a loss

    def __len__(self) -> int:
        return len(self.trained)

    @property
    def ids(self) -> Tensor:
        return torch.cat([self.prompt.ids, self.completion])

    @classmethod
    def answering(cls, prompt: Prompt, completion: Tensor) -> "Example":
        """Return the example whose completion alone has a loss."""
        return cls(prompt, completion, torch.arange(len(prompt) + len(completion)) >= len(prompt))


@dataclass(frozen=True)
class Dialogue:
    """A dataset's row as messages, with its media in place."""

    row: Row
    conversation: Messages  # what is processed: all the turns, or a prompt that is rendered already
    question: Messages  # the turns before the answer, as the row has them
    answers: Sequence[Messages] = ()  # each as a whole conversation, or as the text after a rendered prompt


@dataclass(frozen=True, eq=False)
class EncodedDialogue:
    """A dataset's row as tokens."""

    dialogue: Dialogue
    examples: Sequence[Example]
    number: int | None = None  # in its dataset


class RowCollator(ABC):
    """Reads each row alone, with the code that reads GRPO's, and pads the results into a batch."""

    def __init__(self, model: nn.Module, processor: Processor, pad_to_multiple_of: int | None, **settings: Any) -> None:
        if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
            raise ValueError(f"pad_to_multiple_of={pad_to_multiple_of} must be at least 1, or None.")
        # The model is not kept, because each of a data loader's workers gets a copy of this object.
        structure = ModelStructure(model)
        self.processor = processor
        self._tokenizer = tokenizer_of(processor)
        self._config, self._dtype = structure.base.config, structure.base.dtype
        self._media_token_ids = torch.tensor(structure.never_sampled, dtype=torch.long)
        self._length_unit = pad_to_multiple_of or 1
        self._settings = {**settings, "max_completion_length": 0}
        self._settings["max_seq_length"] = settings["max_seq_length"] or getattr(structure.base, "max_seq_length", None)
        self.inherit_settings(recorded_inputs(processor))

    def inherit_settings(self, earlier: InputSettings, **of_the_trainer: Any) -> None:
        """Read rows by the collator's own settings, then by the trainer's, and then by the `earlier` training's."""
        settings = earlier.inherited().overridden(**of_the_trainer).overridden(**self._settings)
        self.reader = RowReader(self._config, self.processor, settings)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Process each row alone, and join their inputs into one batch."""
        encoded = [self.encode(self.decode(with_pictures(row))) for row in rows]
        batch = self.tokens(encoded)
        return batch | self.media(encoded, batch["input_ids"])

    def decode(self, row: Row) -> Dialogue:
        """Read a row, and decode its media. Threads may call this."""
        notes: Notes = {}
        dialogue = self.read({name: None if is_missing(cell) else cell for name, cell in row.items()}, notes)
        warn_notes(notes)
        return replace(dialogue, conversation=self.reader.decode(dialogue.conversation))

    @abstractmethod
    def read(self, row: Row, notes: Notes) -> Dialogue:
        """Return a row as messages, or raise a `RowError`."""

    @abstractmethod
    def encode(self, dialogue: Dialogue) -> EncodedDialogue:
        """Run the processor on a row."""

    @abstractmethod
    def tokens(self, rows: Sequence[EncodedDialogue]) -> dict[str, Any]:
        """Return the entries of a batch that the trainer's loss reads."""

    @abstractmethod
    def examples(self, rows: Sequence[EncodedDialogue]) -> Examples:
        """Return the examples of a batch, in its order."""

    def media(self, rows: Sequence[EncodedDialogue], input_ids: Tensor) -> dict[str, Any]:
        """Return the other entries that the model's own forward needs."""
        inputs = []
        for example, ids in zip(self.examples(rows)[""], input_ids, strict=True):
            own = example.prompt.inputs(torch.device("cpu"), self._dtype, ids[len(example.prompt) :])
            inputs.append({name: value for name, value in own.items() if name not in ("input_ids", "attention_mask")})
        return batched(inputs)

    def _padded(self, examples: Examples) -> dict[str, Tensor]:
        """Return `input_ids`, `attention_mask` and `completion_mask` for each prefix. All have one width."""
        width = max(len(example) for own in examples.values() for example in own)
        width += -width % self._length_unit
        padding = self._tokenizer.pad_token_id
        batch: dict[str, Tensor] = {}
        for prefix, own in examples.items():
            ids = torch.full((len(own), width), self._tokenizer.eos_token_id if padding is None else padding)
            attended, trained = torch.zeros_like(ids), torch.zeros_like(ids)
            for row, example in enumerate(own):
                span = slice(len(example))
                ids[row, span], attended[row, span], trained[row, span] = example.ids, 1, example.trained
            batch |= {f"{prefix}input_ids": ids, f"{prefix}attention_mask": attended}
            batch[f"{prefix}completion_mask"] = trained
        return batch

    def _answered(self, row: Row, question: Any, answer: Any, notes: Notes) -> Dialogue:
        """Read a question and one answer, of which each may be messages or text."""
        is_turns = isinstance(answer, list) and answer and is_message(answer[0])
        if isinstance(question, str) and stored_turns(question):
            question = as_messages(question)
        elif isinstance(question, str) and not is_turns and (is_rendered(question) or not self.processor.chat_template):
            text, end = as_text(answer), self._tokenizer.eos_token
            check_spells_no_token(text, self.reader.builder.media_tokens)
            rendered = self.reader.messages({**row, "prompt": question}, notes)
            return Dialogue(row, rendered, question, [text if text.rstrip().endswith(end) else text + end])
        elif isinstance(question, str):
            question = [{"role": "user", "content": question}]
        check_conversation(question, row)
        turns = answer if is_turns else [{"role": "assistant", "content": as_text(answer)}]
        conversation = self.reader.messages({**row, "prompt": [*question, *turns]}, notes)
        return Dialogue(row, conversation, list(question), [conversation])

    def _process(self, dialogue: Dialogue) -> Prompt:
        self.reader.record_media(dialogue.conversation)
        prompt = self.reader.encode(dialogue.conversation, dialogue.row, **_options(dialogue.row))
        warn_notes(prompt.notes)
        return prompt

    def _answer_ids(self, dialogue: Dialogue) -> list[Tensor]:
        """Return the tokens of each answer. They are text, so the media need not be processed again.

        They begin where the first whole conversation parts from the prompt that the model would be given.
        """
        if isinstance(dialogue.conversation, str):
            return list(map(torch.tensor, self._tokenizer(list(dialogue.answers), add_special_tokens=False).input_ids))
        options = {**_options(dialogue.row), **self.reader.template_options(dialogue.row)}
        as_written = with_parts if media_kinds(self.processor) else text_only
        wholes: list[Conversation] = [as_written(answer) for answer in dialogue.answers]  # type: ignore[arg-type]
        question = wholes[0][: len(dialogue.question)]
        texts = [render(self.processor, question, **{**options, "add_generation_prompt": True})]
        texts += [render(self.processor, whole, **options) for whole in wholes]
        question_ids, *whole_ids = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        start = min(len(list(takewhile(bool, map(eq, question_ids, ids)))) for ids in whole_ids)
        return [torch.tensor(ids[start:], dtype=torch.long) for ids in whole_ids]


def _options(row: Row) -> Options:
    """The chat template's options for a finished conversation. As in TRL, a row may list the `tools` that it calls."""
    tools = row.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    except ValueError as error:
        raise RowError(f"The column `tools` is not valid JSON ({error}). Give a list of the tools' schemas.") from None
    return {"add_generation_prompt": False, **({"tools": tools} if tools else {})}
