"""Loading a batch: each row becomes a `Prompt`, or is refused or skipped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from threading import Lock
from typing import Any

from accelerate.utils import gather_object

from fastmm.data import messages
from fastmm.data.columns import column_media, same
from fastmm.data.placement import warn_notes
from fastmm.data.rows import MIXED_FORMS, has_raw_prompts
from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import Batch, Tools, TrlAdapter
from fastmm.patches.trainer.failures import failing_together
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.decoded import LargeImage
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.reader import Messages, RowReader
from fastmm.prompts.settings import InputSettings, MediaSettings, recorded_inputs
from fastmm.rewards.comparison import check_reference
from fastmm.training.prefetch import PENDING, PendingRow, Prefetched
from fastmm.utils.errors import RowError
from fastmm.utils.logging import logger, warn_once

MAX_SKIPS_IN_A_ROW = 100
MAX_SKIPS_NAMED = 10
_IMAGE_COLUMNS = "fastmm_image_columns"
_SETTINGS = (*(field.name for field in fields(MediaSettings)), "use_vision", "max_prompt_length")


@dataclass(frozen=True, eq=False)
class LoadedRow:
    """A dataset's row, which all the rows of its group share."""

    fields: Batch  # its "prompt" has the decoded media in place
    prompt: Prompt | None  # None when a rollout_func or an environment makes the final prompt
    number: int | None  # in its dataset


class RowLoader:
    """Turns rows into prompts under the trainer's settings, and applies `on_bad_row`."""

    def __init__(self, trl: TrlAdapter) -> None:
        self.trl = trl
        self._skipped = 0
        self._last_good: LoadedRow | None = None
        self._processing = Lock()  # a tokenizer may not change its padding while another thread uses it
        self.inherit_settings(recorded_inputs(trl.processor))

    @property
    def builder(self) -> PromptBuilder:
        return self.reader.builder

    def inherit_settings(self, earlier: InputSettings) -> None:
        """Read rows by the trainer's settings, and by those of the `earlier` training where it gives none."""
        trl, model = self.trl, ModelStructure(self.trl.model).base
        settings = earlier.inherited().overridden(
            **{name: getattr(trl.args, name) for name in _SETTINGS},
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
        large = [part for part in messages.media_parts(conversation or "") if isinstance(part, LargeImage)]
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

    def load(self, rows: Sequence[Batch]) -> list[LoadedRow]:
        """Load each distinct row once. If one process finds a bad row, all raise, so that all take part in saving."""
        loaded: list[LoadedRow] = []
        with failing_together(RowError):
            for position, row in enumerate(rows):
                if position > 0 and _same_row(row, rows[position - 1]):
                    loaded.append(loaded[-1])
                else:
                    loaded.append(self._load_or_skip(row))
        if self.trl.args.on_bad_row == "skip":
            self.trl.metrics["skipped_rows"] = [max(gather_object([self._skipped]))]
        return loaded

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

    def _load_or_skip(self, row: Batch) -> LoadedRow:
        for candidate in _with_substitutes(row):
            try:
                self._last_good = self._load(candidate)
            except RowError as error:
                fault = _naming_the_row(candidate, error)
                if self.trl.args.on_bad_row != "skip":
                    raise RowError(f"{fault} To pass over such rows, set on_bad_row='skip'.") from error
                self._skipped += 1
                if self._skipped <= MAX_SKIPS_NAMED:
                    logger.warning(f"{fault} It is skipped; the metric skipped_rows counts all such rows.")
            else:
                return self._last_good

        is_streamed = PENDING not in row or not row[PENDING].dataset.is_indexable
        if is_streamed and self._last_good is not None:  # a stream has no next row to give
            return self._last_good
        raise RowError(f"No readable row was found to take a skipped row's place. {fault}")

    def _load(self, row: Batch) -> LoadedRow:
        row = dict(row)
        pending = row.pop(PENDING, None)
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


def _same_row(row: Batch, other: Batch) -> bool:
    if PENDING in row:
        return row[PENDING] is other[PENDING]
    return same(row, other)


def _own_message(message: dict[str, Any]) -> dict[str, Any]:
    """Copy a message and its list of parts. The media are shared."""
    message = dict(message)
    if isinstance(message.get("content"), list):
        message["content"] = list(message["content"])
    return message


def _with_substitutes(row: Batch) -> Iterator[Batch]:
    """The row, and then those that follow it in its dataset."""
    yield row
    pending: PendingRow | None = row.get(PENDING)
    if pending is None or pending.number is None or not pending.dataset.is_indexable:
        return
    for distance in range(1, min(len(pending.dataset), MAX_SKIPS_IN_A_ROW)):
        yield pending.dataset.row_after(pending.number, distance)


def _naming_the_row(row: Batch, error: RowError) -> str:
    if PENDING in row and row[PENDING].number is not None:
        return f"Row {row[PENDING].number}: {error}"
    return str(error)
