"""`Prompt`, the tokens and media of one conversation, and `Continuation`, a prompt with later turns after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastmm.data.parts import Part


@dataclass(frozen=True, eq=False)
class Prompt:
    """The processor's output for one conversation. All samples of a group share the same object.

    Every family packs its media differently, so `media` is never sliced, padded or batched with another prompt's.
    """

    ids: Tensor  # (tokens,)
    media: Mapping[str, Any] = field(default_factory=dict)  # pixel_values, image_grid_thw, ...
    per_token_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # (tokens, ...) inputs such as token_type_ids
    per_token_fill: Mapping[str, Tensor] = field(default_factory=dict)  # each one's value for a sampled token
    parts: tuple[Any, ...] = ()  # the decoded media that it was made from
    tokens: Mapping[str, int] = field(default_factory=dict)  # the number of tokens of each medium, and of "text"
    wanted_tokens: Mapping[str, int] | None = None  # those numbers before a video was made smaller to fit
    notes: Mapping[str, str] = field(default_factory=dict)  # warnings for the user, by topic
    media_in_completion: bool = False  # `media` includes images that a tool returned in the completion
    is_scored: bool = False  # its own tokens have a loss, as in SFT, so its prefill keeps the state of each
    encoded: dict[Any, Any] = field(default_factory=dict, repr=False)  # the encoder cache's entries for it

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def summary(self) -> str:
        """Its length by medium, such as "53 tokens (32 image, 21 text)"."""
        counts = [f"{count} {kind}" for kind, count in self.tokens.items()]
        return f"{len(self)} tokens ({', '.join(counts)})"

    def continued(self, ids: Sequence[int]) -> "Prompt":
        """Return a prompt with the same media, and `ids` after its own tokens."""
        return replace(self, ids=torch.cat([self.ids, self.ids.new_tensor(ids)]))

    def without_last(self, count: int) -> "Prompt":
        """Return a prompt with the same media, and without its last `count` tokens, which are text."""
        kept = slice(len(self) - count)
        inputs = {name: values[kept] for name, values in self.per_token_inputs.items()}
        tokens = {**self.tokens, "text": self.tokens["text"] - count}
        return replace(self, ids=self.ids[kept], per_token_inputs=inputs, tokens=tokens)

    def media_span(self, media_tokens: Sequence[int]) -> range:
        """Return the indices from the first token that is not plain text to the last. For text, that is empty."""
        indices = torch.isin(self.ids, self.ids.new_tensor(media_tokens)).nonzero()[:, 0].tolist()
        for name, values in self.per_token_inputs.items():
            indices += (values != self.per_token_fill[name]).nonzero()[:, 0].tolist()
        if indices:
            return range(min(indices), max(indices) + 1)
        return range(len(self) if self.media else 0)

    def split(self, index: int, media_tokens: Sequence[int]) -> tuple["Prompt", "Prompt"]:
        """Return the tokens before `index`, and the rest. Cut outside `media_span`, so the media stay whole."""
        has_media_first = index > self.media_span(media_tokens).start
        return self._part(slice(index), has_media_first), self._part(slice(index, None), not has_media_first)

    def _part(self, span: slice, has_media: bool) -> "Prompt":
        inputs = {name: values[span] for name, values in self.per_token_inputs.items()}
        text = Prompt(self.ids[span], {}, inputs, self.per_token_fill, is_scored=self.is_scored)
        return replace(text, media=self.media, encoded=self.encoded) if has_media else text

    def inputs(self, device: torch.device, dtype: torch.dtype, completion: Tensor | None = None) -> dict[str, Any]:
        """Return the model's arguments for one row: this prompt, and then `completion`."""
        ids = self.ids.to(device)
        if completion is not None:
            ids = torch.cat([ids, completion.to(device)])
        inputs: dict[str, Any] = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        for name, values in self.per_token_inputs.items():
            missing = max(0, len(ids) - len(values))
            rest = self.per_token_fill[name].expand(missing, *values.shape[1:])
            inputs[name] = torch.cat([values[: len(ids)], rest])[None].to(device)
        for name, value in self.media.items():
            is_signal = name.startswith(("pixel_values", "input_features"))  # sizes and times keep their precision
            inputs[name] = _moved(value, device, dtype if is_signal else None)
        return inputs


def _moved(value: object, device: torch.device, dtype: torch.dtype | None) -> object:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if isinstance(value, list):
        return [_moved(item, device, dtype) for item in value]
    return value


Adopt = Callable[[Sequence[int], Sequence[Part]], Prompt]  # `PromptBuilder.adopt`: token ids and media -> prompt


def _text_alone(ids: Sequence[int], parts: Sequence[Part]) -> Prompt:
    return Prompt(torch.tensor(ids))


@dataclass(frozen=True, eq=False)
class Continuation:
    """A group's prompt, followed by one sequence's earlier turns and tool replies.

    Media are processed only on demand, since the engine usually has all but the last reply in its prefix cache.
    """

    prompt: Prompt
    tokens: Sequence[int] = ()
    images: Sequence[object] = ()  # that the tools returned, whose placeholders are in `tokens`
    adopt: Adopt = _text_alone
    max_new_tokens: int | None = None  # what is left of the row's budget

    @classmethod
    def of(cls, row: "Prompt | Continuation") -> "Continuation":
        """Return `row` as a continuation. A `Prompt` becomes one with no further tokens."""
        return row if isinstance(row, Continuation) else cls(row)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @cached_property
    def ids(self) -> Tensor:
        """The prompt's token ids, followed by `tokens`."""
        return self.prompt.continued(self.tokens).ids if self.tokens else self.prompt.ids

    def segment(self, known_tokens: int = 0, known_images: int = 0) -> Prompt:
        """Return `tokens` and `images` as a prompt, without the leading ones that the engine already has."""
        return self.adopt(self.tokens[known_tokens:], _as_parts(self.images[known_images:]))

    @cached_property
    def whole(self) -> Prompt:
        """The prompt and the later turns as one `Prompt`, for a model that cannot extend its KV cache."""
        if self.images:
            return self.adopt(self.ids.tolist(), [*self.prompt.parts, *_as_parts(self.images)])
        return self.prompt.continued(self.tokens) if self.tokens else self.prompt


def _as_parts(images: Sequence[object]) -> list[Part]:
    return [{"type": "image", "image": image} for image in images]
