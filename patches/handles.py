"""Values that TRL treats as a plain list or string, and that carry what fastmm knows about them."""

from collections.abc import Iterable, Sequence
from typing import Any

from fastmm.prompts.messages import Part
from fastmm.prompts.prompt import Prompt


class PromptIds(list[int]):
    """Token ids that begin with those of `prompt`. TRL's tool loop adds to them, and the handle stays."""

    def __init__(self, ids: Iterable[int], prompt: Prompt) -> None:
        super().__init__(ids)
        self.prompt = prompt

    def __add__(self, more: list[int]) -> "PromptIds":  # type: ignore[override]
        return PromptIds([*self, *more], self.prompt)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # other processes and vLLM get the ids alone


class RenderedPrompt(str):
    """A prompt string, and the media from its row's columns."""

    parts: Sequence[Part] = ()
