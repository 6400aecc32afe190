"""Token ids that TRL treats as plain lists, and that carry a handle to what they came from."""

from collections.abc import Iterable

from fastmm.prompts.prompt import Prompt
from fastmm.training.types import Completion


class _TokenIds(list[int]):
    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return list, (list(self),)  # other processes and vLLM get the ids alone


class PromptIds(_TokenIds):
    """Token ids that begin with those of `prompt`. TRL's tool loop adds to them, and the handle stays."""

    def __init__(self, ids: Iterable[int], prompt: Prompt) -> None:
        super().__init__(ids)
        self.prompt = prompt

    def __add__(self, more: list[int]) -> "PromptIds":  # type: ignore[override]
        return PromptIds([*self, *more], self.prompt)


class CompletionIds(_TokenIds):
    """The tokens of `completion`. A list that is cut from these, or goes on after them, is a plain one."""

    def __init__(self, completion: Completion) -> None:
        super().__init__(completion.tokens)
        self.completion = completion

    def __radd__(self, earlier: list[int]) -> "CompletionIds":
        """TRL's tool loop puts the earlier turns before the last one, whose finish reason is then the row's."""
        return CompletionIds(Completion([*earlier, *self], None, finish_reason=self.completion.finish_reason))


def ids_for_trl(prompt: Prompt) -> PromptIds:
    """TRL decodes these for its logs. A speech prompt has negative ids where it has no code, and those would fail."""
    return PromptIds(prompt.ids.clamp(min=0).tolist(), prompt)


def prompt_of(ids: list[int]) -> Prompt | None:
    """None for ids that vLLM or a `rollout_func` made."""
    return ids.prompt if isinstance(ids, PromptIds) else None


def completion_of(ids: list[int], logprobs: list[float] | None) -> Completion:
    """All that the engine found while it sampled these tokens. For another sampler's tokens, its `logprobs`."""
    if isinstance(ids, CompletionIds) and ids == ids.completion.tokens:
        return ids.completion
    return Completion(list(ids), logprobs)
