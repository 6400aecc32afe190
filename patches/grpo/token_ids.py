"""Token ids that TRL treats as a plain list, and that carry a handle to their `Prompt`."""

from collections.abc import Iterable
from typing import Any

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
