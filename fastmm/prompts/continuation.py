"""The `Continuation`: a row that goes on after its prompt, as it does when a tool has replied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fastmm.data.parts import Part
from fastmm.prompts.prompt import Prompt

Adopt = Callable[[Sequence[int], Sequence[Part]], Prompt]  # makes a prompt of tokens and of the media they stand for


def _text_alone(ids: Sequence[int], parts: Sequence[Part]) -> Prompt:
    return Prompt(torch.tensor(ids))


@dataclass(frozen=True, eq=False)
class Continuation:
    """A group's prompt, and what one row has had since: its earlier turns, and the replies of its tools.

    Nothing is processed until it is asked for, since the engine has usually read all but the last reply.
    """

    prompt: Prompt
    tokens: Sequence[int] = ()
    images: Sequence[object] = ()  # among `tokens`, as the tools returned them
    adopt: Adopt = _text_alone
    max_new_tokens: int | None = None  # what is left of the row's budget

    @classmethod
    def of(cls, row: "Prompt | Continuation") -> "Continuation":
        """A first turn is a continuation with no tokens."""
        return row if isinstance(row, Continuation) else cls(row)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @cached_property
    def ids(self) -> Tensor:
        """The prompt's tokens, and the row's own."""
        return self.prompt.continued(self.tokens).ids if self.tokens else self.prompt.ids

    def segment(self, known_tokens: int = 0, known_images: int = 0) -> Prompt:
        """Return the row's own tokens and images as a prompt, without the first ones."""
        return self.adopt(self.tokens[known_tokens:], _as_parts(self.images[known_images:]))

    @cached_property
    def whole(self) -> Prompt:
        """All of it as one prompt, for a model that cannot go on from what it has read."""
        if self.images:
            return self.adopt(self.ids.tolist(), [*self.prompt.parts, *_as_parts(self.images)])
        return self.prompt.continued(self.tokens) if self.tokens else self.prompt


def _as_parts(images: Sequence[object]) -> list[Part]:
    return [{"type": "image", "image": image} for image in images]
