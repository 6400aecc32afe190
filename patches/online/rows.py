"""Reading the rows of a rollout: each becomes a `Prompt`, which all the rows of its group share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastmm.data import messages
from fastmm.data.columns import column_media
from fastmm.data.placement import warn_notes
from fastmm.data.rows import MIXED_FORMS, has_raw_prompts
from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import Tools, TrlAdapter
from fastmm.patches.trainer.adapter import Batch
from fastmm.patches.trainer.rows import BatchLoader, input_settings, large_images
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import Messages, RowReader
from fastmm.prompts.settings import InputSettings, recorded_inputs
from fastmm.rewards.comparison import check_reference
from fastmm.training.prefetch import PendingRow
from fastmm.utils.errors import RowError
from fastmm.utils.logging import warn_once

_IMAGE_COLUMNS = "fastmm_image_columns"


@dataclass(frozen=True, eq=False)
class LoadedRow:
    """A dataset's row, which all the rows of its group share."""

    fields: Batch  # its "prompt" has the decoded media in place
    prompt: Prompt | None  # None when a rollout_func or an environment makes the final prompt
    number: int | None  # in its dataset
    hinted: Prompt | None = None  # `prompt` as a teacher with a hint sees it


@dataclass(frozen=True)
class Prefetched:
    """What a background thread has made of a row."""

    messages: Messages | None  # with their media decoded. None if an environment writes them
    prompt: Prompt | None = None


class RowLoader(BatchLoader[LoadedRow]):
    """Turns rows into prompts under the trainer's settings."""

    trl: TrlAdapter

    def __init__(self, trl: TrlAdapter) -> None:
        super().__init__(trl)
        self.inherit_settings(recorded_inputs(trl.processor))

    @property
    def builder(self) -> PromptBuilder:
        return self.reader.builder

    def inherit_settings(self, earlier: InputSettings) -> None:
        trl, model = self.trl, ModelStructure(self.trl.model).base
        settings = earlier.inherited().overridden(
            **input_settings(trl.args),
            max_prompt_length=trl.args.max_prompt_length,
            chat_template_kwargs=trl.chat_template_kwargs or None,
            max_seq_length=getattr(model, "max_seq_length", None),
            max_completion_length=trl.args.max_completion_length or 1,
            raw_prompts=has_raw_prompts(trl.train_dataset),
        )
        self.reader = RowReader(model.config, trl.processor, settings)
        self.reader.record()
        trl.use_template_options(settings.chat_template_kwargs or {})

    def prefetch(self, row: Mapping[str, Any]) -> Prefetched:
        """Decode a row in a background thread. A row with a large image is also processed, to free the full image."""
        conversation = self.decode(row)
        large = large_images(conversation)
        if conversation is not None and large and self._encodes_rows:
            return Prefetched(conversation, self.encode(conversation, self.trl.tools, row))
        for part in large:
            part.release()
        return Prefetched(conversation)

    def decode(self, row: Mapping[str, Any]) -> Messages | None:
        """The row's messages, with its media in place and decoded."""
        if "prompt" not in row and self.trl.environments_write_prompts:
            if not any(column_media(row).values()):
                return None
            row = {**row, "prompt": [{"role": "user", "content": ""}]}
        notes: dict[str, str] = {}
        conversation = self.reader.messages(row, notes)
        warn_notes(notes)
        return self.reader.decode(conversation)

    def encode(self, conversation: Messages, tools: Tools, row: Mapping[str, Any]) -> Prompt:
        """Run the processor on one conversation, which comes from `row`."""
        with self._processing:
            prompt = self.reader.encode(conversation, row, tools=tools or None, chat_template=self.trl.chat_template)
        self.reader.record_media(conversation)
        warn_notes(prompt.notes)
        return prompt

    def for_trl(self, loaded: Sequence[LoadedRow]) -> list[Batch]:
        """Return a copy of each row with messages of its own, which tools and environments may add to.

        The messages already hold the images, so the image columns are hidden from TRL, which would add them again.
        """
        has_media = any(messages.media_parts(row.fields.get("prompt", "")) for row in dict.fromkeys(loaded))
        if len({isinstance(row.fields["prompt"], str) for row in loaded if "prompt" in row.fields}) > 1:
            warn_once(MIXED_FORMS)
        # TRL expects each column in every row, which a stream need not have.
        columns = dict.fromkeys(name for row in loaded for name in row.fields if name != "prompt")
        rows = [{**columns, **row.fields} for row in loaded]
        for row in rows:
            row[_IMAGE_COLUMNS] = {name: row.pop(name) for name in ("image", "images") if name in row}
            conversation = row.get("prompt")
            if not isinstance(conversation, list):
                continue
            if has_media:  # as in TRL, every content is then a list of parts
                conversation = messages.with_parts(conversation)
            conversation = list(map(_own_message, conversation))
            if messages.ends_in_answer(conversation):  # some releases join this turn to the completion, as a string
                conversation[-1:] = messages.text_only(conversation[-1:])
            row["prompt"] = conversation
        return rows

    @property
    def _encodes_rows(self) -> bool:
        """Whether the prompts are final here. A `rollout_func` or an environment may still change them."""
        return not (self.trl.has_rollout_func or self.trl.has_environments)

    def _load(self, row: Batch, pending: PendingRow | None) -> LoadedRow:
        number = None if pending is None else pending.number
        prefetched = self.prefetch(row) if pending is None else pending.prefetched.result()
        conversation = prefetched.messages
        if conversation is None:
            return LoadedRow(row, None, number)
        row["prompt"] = conversation
        if not self._encodes_rows:
            return LoadedRow(row, None, number)
        check_reference(row, self.trl.reward_functions)
        if self.trl.uses_vllm:
            self._refuse_what_vllm_would_miss(conversation)
        return LoadedRow(row, prefetched.prompt or self.encode(conversation, self.trl.tools, row), number)

    def _refuse_what_vllm_would_miss(self, conversation: Messages) -> None:
        kinds = {part["type"] for part in messages.media_parts(conversation)}
        if kinds - {"image"}:
            raise RowError("TRL sends vLLM no video or audio, so it would sample without them. Set use_vllm=False.")
        if kinds and not self.trl.sends_token_ids_to_vllm:
            raise RowError(
                "This release of TRL lets vLLM process images by itself, so fastmm sends it only text. "
                "Set use_vllm=False, or pip install --upgrade trl."
            )


def with_image_columns(row: Batch) -> Batch:
    """Return a row of `RowLoader.for_trl` as a reward function or an environment should see it."""
    row = dict(row)
    return {**row.pop(_IMAGE_COLUMNS, {}), **row}


def _own_message(message: dict[str, Any]) -> dict[str, Any]:
    """Copy a message and its list of parts. The media are shared."""
    message = dict(message)
    if isinstance(message.get("content"), list):
        message["content"] = list(message["content"])
    return message
