"""A prompt, processed alone and kept whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Prompt:
    """What the processor made of one conversation. The rows of a group all hold the same object.

    Every family packs its media differently, so `media` is never sliced, padded or batched with another prompt's.
    """

    ids: Tensor  # (tokens,)
    media: Mapping[str, Any] = field(default_factory=dict)  # pixel_values, image_grid_thw, ...
    per_token_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # (tokens, ...) inputs such as token_type_ids
    per_token_fill: Mapping[str, Tensor] = field(default_factory=dict)  # each mark's value for a sampled token
    parts: tuple[Any, ...] = ()  # the decoded media that it was made from
    tokens: Mapping[str, int] = field(default_factory=dict)  # by medium, and "text"
    wanted_tokens: Mapping[str, int] | None = None  # the same before its video was lowered to fit, if it was
    notes: Mapping[str, str] = field(default_factory=dict)  # what its user should be told, by topic
    media_in_completion: bool = False  # a tool returned an image: `media` and `marks` then cover the whole row
    encoded: dict[Any, Any] = field(default_factory=dict, repr=False)  # a frozen tower's output, kept by the engine

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def summary(self) -> str:
        return f"{len(self)} tokens ({', '.join(f'{count} {kind}' for kind, count in self.tokens.items())})"

    def continued(self, ids: Sequence[int]) -> "Prompt":
        """The same media, with more text after them."""
        return replace(self, ids=torch.cat([self.ids, self.ids.new_tensor(ids)]))

    def inputs(self, device: torch.device, dtype: torch.dtype, completion: Tensor | None = None) -> dict[str, Any]:
        """The model's arguments for one row: this prompt, and then `completion`."""
        ids = self.ids.to(device)
        if completion is not None:
            ids = torch.cat([ids, completion.to(device)])
        inputs = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        for name, mark in self.per_token_inputs.items():
            rest = self.per_token_fill[name].expand(max(0, len(ids) - len(mark)), *mark.shape[1:])
            inputs[name] = torch.cat([mark[: len(ids)], rest])[None].to(device)
        for name, value in self.media.items():
            is_signal = name.startswith(("pixel_values", "input_features"))
            inputs[name] = _moved(value, device, dtype if is_signal else None)
        return inputs


def runs(prompts: Sequence[Prompt]) -> list[tuple[Prompt, int]]:
    """Each stretch of rows that hold the same prompt, as the prompt and the number of rows."""
    return [(prompt, len(list(rows))) for prompt, rows in groupby(prompts)]


def _moved(value: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else None)
    if isinstance(value, list):
        return [_moved(item, device, dtype) for item in value]
    return value
