"""The rows of a distillation with a hint: each has a second prompt, which only the teacher sees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fastmm.data.columns import TEACHER_IMAGES, sources_in
from fastmm.data.messages import RenderedPrompt, as_parts, media_parts, with_parts
from fastmm.data.templates import filled
from fastmm.patches.online.adapter import Tools
from fastmm.patches.online.rows import LoadedRow, Messages, RowLoader
from fastmm.patches.trainer.adapter import Batch
from fastmm.prompts.processors import sanitizes
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.special_tokens import check_opens_no_turn
from fastmm.training.prefetch import PendingRow
from fastmm.utils.errors import RowError


class HintedRowLoader(RowLoader):
    """Adds `teacher_hint` and a row's `teacher_images` to the end of its last user turn."""

    def for_teacher(self, rows: Sequence[LoadedRow], conversations: Sequence[Messages]) -> list[Prompt]:
        """Return the teacher's prompts. An environment may have changed the `conversations` since they were loaded."""
        tools = self.trl.tools_of_rows(len(rows))
        return [
            row.hinted or self._encode_with_hint(conversation, own_tools, row.fields)
            for row, conversation, own_tools in zip(rows, conversations, tools, strict=True)
        ]

    def _load(self, row: Batch, pending: PendingRow | None) -> LoadedRow:
        loaded = super()._load(row, pending)
        if loaded.prompt is None:
            return loaded
        return replace(loaded, hinted=self._encode_with_hint(loaded.fields["prompt"], self.trl.tools, loaded.fields))

    def _encode_with_hint(self, conversation: Messages, tools: Tools, row: Mapping[str, Any]) -> Prompt:
        text = filled(self.trl.args.teacher_hint or "", row)
        pictures = as_parts("image", sources_in("image", row.get(TEACHER_IMAGES)))
        if self.reader.settings.use_vision is False:
            pictures = []
        if isinstance(conversation, str):
            if pictures:
                raise RowError(f"`{TEACHER_IMAGES}` need a user's turn to stand in. Give the prompt as messages.")
            hinted = f"{text}\n\n{conversation}" if text else conversation  # it must end where the reply begins
            return self.encode(RenderedPrompt.of(hinted, media_parts(conversation)), tools, row)

        messages = with_parts(conversation)
        turn = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if turn is None:
            raise RowError("The teacher's hint needs a user's turn to stand in, and the prompt has none. Add one.")
        hint = [*pictures, *([{"type": "text", "text": f"\n\n{text}"}] if text else [])]
        if not sanitizes(self.trl.processor, self.reader.template_options(row)):
            check_opens_no_turn([{"role": "user", "content": hint}], self.reader.control_tokens)
        turn["content"] += hint
        return self.encode(messages, tools, row)
