"""The first thing that happens to a batch: each row becomes a `Prompt`, or is refused, or is skipped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from accelerate.utils import gather_object

from fastmm.errors import RowError
from fastmm.models.structure import ModelStructure, context_length
from fastmm.notices import logger, warn_once
from fastmm.patches.grpo.dataloader import TICKET, Ticket
from fastmm.patches.grpo.failures import failing_together
from fastmm.prompts import messages
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.media_loader import MediaSettings
from fastmm.prompts.messages import RenderedPrompt
from fastmm.prompts.prompt import Prompt

MAX_SKIPS_IN_A_ROW = 100
MAX_SKIPS_NAMED = 10


@dataclass(frozen=True, eq=False)
class Taken:
    row: dict[str, Any]  # its prompt has the decoded media in place
    prompt: Prompt | None  # None when a rollout_func or an environment has the last word on it


class Intake:
    def __init__(self, trainer: Any) -> None:
        self._trainer, args, structure = trainer, trainer.args, ModelStructure(trainer.model)
        settings = MediaSettings(**{field.name: getattr(args, field.name) for field in fields(MediaSettings)})
        self.template_options = dict(trainer.chat_template_kwargs)
        for spelling in ("use_audio_in_video", "load_audio_from_video"):
            if self.template_options.pop(spelling, False):
                settings = replace(settings, use_audio_in_video=True)
        wish = getattr(structure.base, "max_seq_length", None)
        budget = Budget(
            context_length(structure.base.config), args.max_completion_length or 1, args.max_prompt_length, wish
        )
        self.encoder = PromptBuilder(
            trainer.processing_class, structure.placeholder_ids, settings, _leaving_room(budget)
        )
        self.taken: list[Taken] = []  # the batch that is being generated for
        self.skipped = 0
        self._last_good: Taken | None = None

    def prepare(self, row: Mapping[str, Any]) -> Any:
        """The row's prompt with its media in place and decoded. This runs in a background thread."""
        if "prompt" not in row and self._trainer.environment_factories is not None:  # the environment writes it
            if not any(messages.column_media(row).values()):
                return None
            row = {**row, "prompt": [{"role": "user", "content": ""}]}
        prompt, decoder = messages.prompt_with_media(row), self.encoder.media_loader
        if not messages.media_parts(prompt):
            for kind in set(messages.idle_tags(prompt)) & set(decoder.kinds):
                warn_once(f"A prompt has the tag <{kind}>, but the data have no `{kind}s` column, so it stays as text.")
            return row["prompt"]
        if self._trainer.args.use_vision is False:
            warn_once("use_vision=False: the dataset holds media, and training uses its text alone.")
            return str(prompt) if isinstance(prompt, str) else messages.text_only(prompt)
        if not decoder.kinds:
            raise RowError(
                f"The row holds media, but processing_class is a {type(decoder.processor).__name__}, which reads "
                "only text. Pass the model's processor, or set use_vision=False to train on the text alone."
            )
        if not isinstance(prompt, str):
            return decoder.conversation(prompt)
        rendered = RenderedPrompt(prompt)
        rendered.parts = decoder.parts(messages.media_parts(prompt))
        return rendered

    def encode(self, prompt: Any, tools: Any) -> Prompt:
        options = {"tools": tools or None, "chat_template": self._trainer.chat_template, **self.template_options}
        if self._trainer.fastmm.before_trl_1 and messages.ends_in_answer(prompt):  # as TRL before 1 does
            options["continue_final_message"] = True
        encoded = self.encoder.encode(prompt, **options)
        for topic, note in encoded.notes.items():
            warn_once(note, topic)
        return encoded

    def take(self, rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The rows as TRL should see them. If one process finds a bad row, all raise, so that all can save."""
        self.taken = []
        with failing_together(RowError):
            for at, row in enumerate(rows):
                repeated = at > 0 and (
                    row[TICKET] is rows[at - 1][TICKET] if TICKET in row else messages.same(row, rows[at - 1])
                )
                self.taken.append(self.taken[-1] if repeated else self._take_or_skip(row))
        if self._trainer.args.on_bad_row == "skip":
            mode = "train" if self._trainer.model.training else "eval"
            self._trainer._metrics[mode]["skipped_rows"] = [max(gather_object([self.skipped]))]

        # As in TRL, if any row has media then every content is a list. Each row gets its own list, for tools to extend.
        with_media = any(messages.media_parts(taken.row.get("prompt", "")) for taken in dict.fromkeys(self.taken))
        rows = [dict(taken.row) for taken in self.taken]
        for row in rows:
            if isinstance(row.get("prompt"), list):
                row["prompt"] = messages.with_parts(row["prompt"]) if with_media else list(row["prompt"])
        return rows

    def _take_or_skip(self, row: Mapping[str, Any]) -> Taken:
        for candidate in self._with_substitutes(row):
            try:
                self._last_good = self._take(candidate)
            except RowError as error:
                number = getattr(candidate.get(TICKET), "number", None)
                fault = RowError(str(error) if number is None else f"Row {number}: {error}")
                if self._trainer.args.on_bad_row != "skip":
                    raise RowError(f"{fault} To pass over such rows, set on_bad_row='skip'.") from error
                self.skipped += 1
                if self.skipped <= MAX_SKIPS_NAMED:
                    logger.warning(f"{fault} It is skipped; the metric skipped_rows counts all such rows.")
            else:
                return self._last_good
        feed = getattr(row.get(TICKET), "feed", None)
        if self._last_good is None or (feed is not None and feed.indexable):
            raise RowError(f"No readable row was found to take a skipped row's place. {fault}")
        return self._last_good  # a stream has no next row to give

    def _with_substitutes(self, row: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        yield row
        ticket: Ticket | None = row.get(TICKET)
        if ticket and ticket.feed.indexable and ticket.number is not None:
            for distance in range(1, min(len(ticket.feed), MAX_SKIPS_IN_A_ROW)):
                yield ticket.feed.row_after(ticket.number, distance)

    def _take(self, row: Mapping[str, Any]) -> Taken:
        row, trainer = dict(row), self._trainer
        ticket = row.pop(TICKET, None)
        prompt = self.prepare(row) if ticket is None else ticket.prompt.result()
        if prompt is not None:
            row["prompt"] = prompt
        if trainer.rollout_func is not None or trainer.environment_factories is not None:
            return Taken(row, None)
        if trainer.use_vllm and any(part["type"] != "image" for part in messages.media_parts(prompt)):
            raise RowError("TRL sends vLLM no video or audio, so it would sample without them. Set use_vllm=False.")
        return Taken(row, self.encode(prompt, trainer.tools))


def _leaving_room(budget: Budget) -> Budget:
    """A completion limit as long as the context means no limit. It must not leave every prompt without room."""
    if budget.context is None or budget.completion < budget.context:
        return budget
    warn_once(
        f"max_completion_length={budget.completion} is beyond the model's context of {budget.context}, "
        "so completions end at the context."
    )
    return replace(budget, completion=budget.context // 2)
