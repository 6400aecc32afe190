"""`RowReader`, the one way from a row to a `Prompt`: for the trainers, `generate`, `evaluate` and `check`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PretrainedConfig

from fastmm.data.columns import same
from fastmm.data.grounding import Grounding
from fastmm.data.literals import unpacked
from fastmm.data.messages import Conversation, RenderedPrompt, Row, ends_in_answer, media_parts, text_only, with_parts
from fastmm.data.options import OPTIONS
from fastmm.data.parts import without_none
from fastmm.data.placement import Notes, prompt_with_media
from fastmm.data.rows import NUMBER, with_pictures
from fastmm.media.sizes import BoxCoordinates, Size
from fastmm.media.video import is_frames
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.image_parts import Resize
from fastmm.prompts.image_sizing import sizing_of
from fastmm.prompts.processors import Options, media_kinds, sanitizes
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.settings import InputSettings, record_inputs, recorded_inputs
from fastmm.prompts.special_tokens import check_opens_no_turn, control_tokens
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor

Messages = Conversation | str  # what TRL calls a prompt

_REWARD_ARGUMENTS = ("prompts", "completions")  # TRL passes these, and each column by its name
_NOT_FOR_THE_TEMPLATE = {"add_generation_prompt", *(name for names in OPTIONS.values() for name in names)}


class RowReader:
    """Reads rows for one model under one set of settings. Threads may share it."""

    def __init__(self, config: PretrainedConfig, processor: Processor, settings: InputSettings) -> None:
        self.config, self.processor, self.settings = config, processor, settings
        budget = Budget(None, settings.max_completion_length or 0, settings.max_prompt_length, settings.max_seq_length)
        self.builder = PromptBuilder.for_model(config, processor, settings, budget)
        self.resize = Resize(settings.resize, settings.resize_dimension)
        self.control_tokens = control_tokens(processor)  # the special tokens that open and close turns

    def record(self) -> None:
        """Store these settings in the processor, so that they are saved with the model that is about to be trained."""
        settings = self.settings
        record_inputs(self.processor, settings)
        if settings.video_tokens or settings.video_fps or settings.video_max_frames or settings.video_max_pixels:
            self._record_video()

    def record_media(self, messages: Messages) -> None:
        """Store the video budget too if these messages have a video file. An export samples video within it."""
        has_file = any(part["type"] == "video" and not is_frames(part.get("video")) for part in media_parts(messages))
        if has_file and recorded_inputs(self.processor).video_tokens is None:
            self._record_video()

    def read(self, fetched: Mapping[str, Any], notes: Notes) -> tuple[Row, Prompt]:
        """Return a row of `each_row` as a reward function gets it, with its media in its prompt, and its `Prompt`."""
        row = with_pictures(fetched)
        row.pop(NUMBER, None)
        row["prompt"] = self.decode(self.messages(row, notes))
        prompt = self.encode(row["prompt"], row)
        notes.update(prompt.notes)
        return row, prompt

    def messages(self, row: Mapping[str, Any], notes: Notes) -> Messages:
        """Return the row's `prompt` with its media in place, as rewards get it. A text prompt keeps its form."""
        for name in _REWARD_ARGUMENTS:
            if name in row:
                raise RowError(f"The column `{name}` has the name of an argument of the reward functions. Rename it.")
        kinds = [] if self.settings.use_vision is False else media_kinds(self.processor)
        messages = prompt_with_media(row, kinds, notes)
        has_media = bool(media_parts(messages))
        if has_media and self.settings.use_vision is False:
            notes["use_vision"] = "use_vision=False: the rows hold media, and the model is given their text alone."
            messages = str(messages) if isinstance(messages, str) else text_only(messages)
            has_media = False
        elif has_media and not kinds:
            raise RowError(
                f"The row holds media, but the processor is a {type(self.processor).__name__}, which reads "
                "only text. Pass the model's processor, or set use_vision=False to use the text alone."
            )
        if isinstance(messages, str):
            return messages

        options = self.template_options(row)
        if not sanitizes(self.processor, options):
            check_opens_no_turn(messages, self.control_tokens)
        if has_media:
            return self.resize.apply(Grounding(row).rescaled(messages, self._in_model_coordinates))
        if not (self.processor.chat_template or options.get("chat_template")) and len(messages) == 1:
            return text_only(messages)[0]["content"]  # a base model is given the question as it is
        return row["prompt"] if same(with_parts(messages), with_parts(row["prompt"])) else text_only(messages)

    def decode(self, messages: Messages) -> Messages:
        """Return the messages with their media decoded."""
        if not media_parts(messages):
            return messages
        decoded, parts = self.builder.decode(messages)
        return RenderedPrompt.of(messages, parts) if isinstance(messages, str) else decoded

    def encode(self, messages: Messages, row: Mapping[str, Any], **defaults: object) -> Prompt:
        """Return the `Prompt` for the messages of `row`. A final assistant turn is left open, to be continued."""
        options = {**defaults, **self.template_options(row)}
        if ends_in_answer(messages) and "add_generation_prompt" not in defaults:
            options["continue_final_message"] = True
        return self.builder.encode(messages, **options)

    def template_options(self, row: Mapping[str, Any]) -> Options:
        """Return the run's `chat_template_kwargs`, overridden by the row's own."""
        own = unpacked(row.get("chat_template_kwargs"))
        options = {**(self.settings.chat_template_kwargs or {}), **without_none(own if isinstance(own, dict) else {})}
        return {name: value for name, value in options.items() if name not in _NOT_FOR_THE_TEMPLATE}

    def _in_model_coordinates(self, box: Sequence[float], size: Size) -> Sequence[float]:
        """Convert a box from the pixels of an image of this `size` to the coordinates that the model writes."""
        coordinates = BoxCoordinates.of(self.config, sizing_of(self.processor).seen(self.resize.of(size)))
        return box if coordinates is None else list(map(round, coordinates.from_pixels(box, size)))

    def _record_video(self) -> None:
        recorded = recorded_inputs(self.processor)
        record_inputs(self.processor, replace(recorded, video_tokens=self.builder.budget.video_tokens))
