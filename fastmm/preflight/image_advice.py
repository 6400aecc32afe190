"""Suggesting a `max_pixels`, by processing the costly rows again at smaller sizes."""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from fastmm.data.messages import Conversation
from fastmm.preflight.findings import Findings
from fastmm.prompts.budget import Budget
from fastmm.prompts.builder import PromptBuilder
from fastmm.prompts.image_sizing import set_image_size, sizing_of
from fastmm.prompts.processors import media_kinds
from fastmm.prompts.prompt import Prompt
from fastmm.utils.hf_compat import Processor

COSTLY_TOKENS = 512  # for one image
_SIDES = (4096, 3072, 2048, 1536, 1280, 1024, 896, 768, 640, 512, 448, 384, 336, 256, 224, 168, 128, 84, 64, 56, 32)


def with_image_size(processor: Processor, min_pixels: int | None, max_pixels: int | None) -> Processor:
    """Return a copy of the processor with these bounds. The original may be the user's own."""
    if hasattr(processor, "image_processor"):
        processor = copy.copy(processor)
        processor.image_processor = copy.deepcopy(processor.image_processor)
    set_image_size(processor, min_pixels, max_pixels)
    return processor


class ImageAdvice:
    """A search, over all rows, for the largest `max_pixels` that fits the budget or that makes the images cheap."""

    def __init__(self, builder: PromptBuilder, min_pixels: int | None) -> None:
        self._builder = builder
        self._areas: list[int] = []  # the values that may be suggested, from the largest down
        if "image" in media_kinds(builder.processor):
            sizing = sizing_of(builder.processor)
            least = max(sizing.least_pixels, min_pixels or 1)
            if "max_pixels" in sizing.native_bounds and least < sizing.most_pixels:
                self._areas = [side**2 for side in _SIDES if side**2 > least] + [math.ceil(least)]
        self._fitting: int | None = None  # the index in `_areas` at which all rows fit; None while they fit as they are
        self._costliest: tuple[int, Conversation | str] = (0, "")  # the most tokens per image, and that row's messages

    def add_row(self, source: Conversation | str, prompt: Prompt) -> None:
        """Account for one row: its messages, and their prompt at the current image size."""
        if not self._areas or "image" not in prompt.tokens:
            return
        if _tokens_per_image(prompt) > self._costliest[0]:
            self._costliest = (_tokens_per_image(prompt), source)
        target = self._builder.budget.target
        if sum((prompt.wanted_tokens or prompt.tokens).values()) > target:
            self._fitting = self._first_area(source, lambda smaller: len(smaller) <= target, self._fitting or 0)

    def add_to(self, findings: Findings) -> None:
        """Add the suggestion, if there is one."""
        if self._fitting is not None and self._fitting < len(self._areas):
            findings.image_settings = {"max_pixels": self._areas[self._fitting]}
        tokens, source = self._costliest
        if findings.image_settings or tokens <= COSTLY_TOKENS:
            return
        index = self._first_area(source, lambda smaller: _tokens_per_image(smaller) <= COSTLY_TOKENS, 0)
        if index < len(self._areas):
            fewer = _tokens_per_image(self._encode(source, index))
            findings.remarks.append(
                f"An image takes up to {tokens} tokens, and those are most of a step's time and memory. With "
                f"max_pixels={self._areas[index]} in from_pretrained, that image would take {fewer}."
            )

    def _first_area(self, source: Conversation | str, is_enough: Callable[[Prompt], bool], start: int) -> int:
        """Return the index of the largest area from `start` on that is small enough, or the number of areas."""

        def is_small_enough(index: int) -> bool:
            return is_enough(self._encode(source, index))

        if start == len(self._areas) or is_small_enough(start):  # as for most rows after the first
            return start
        return bisect_left(range(len(self._areas)), True, lo=start + 1, key=is_small_enough)

    def _encode(self, source: Conversation | str, index: int) -> Prompt:
        processor = with_image_size(self._builder.processor, None, self._areas[index])
        return replace(self._builder, processor=processor, budget=Budget()).encode(source)


def _tokens_per_image(prompt: Prompt) -> int:
    return prompt.tokens["image"] // sum(part["type"] == "image" for part in prompt.parts)
