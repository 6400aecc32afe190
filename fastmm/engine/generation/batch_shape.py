"""The shape of a running batch, in sizes that recur so that CUDA graphs are reused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch

from fastmm.prompts.prompt import Prompt
from fastmm.utils import gpu

MAX_SLOTS = 256
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, MAX_SLOTS)  # the batch sizes that get a CUDA graph
FREE_PADDING = 2048  # tokens in a prompt buffer. Saving fewer would not repay the launches of another buffer.
SHORT_LIMIT = 64  # a limit on new tokens up to this is rounded to it, and not to a multiple of 256


@dataclass(frozen=True)
class BatchShape:
    """How much a batch can hold at once."""

    slots: int  # sequences
    group_size: int  # sequences of one prompt
    prompt_lengths: tuple[int, ...]  # one for each prompt, the longest first
    completion_length: int  # the most that a slot may grow to

    @classmethod
    def for_all(
        cls,
        groups: Mapping[Prompt, int],
        limit: int | None,
        slots: int,
        device: torch.device,
        may_continue: bool = False,
    ) -> "BatchShape":
        """Return the shape for these prompts and their group sizes, if memory were no limit.

        With `may_continue`, `SHORT_LIMIT` does not apply, since later turns would soon outgrow it.
        """
        lengths, sizes = list(map(len, groups)), list(groups.values())
        return cls.for_lengths(lengths, sizes, limit, slots, gpu.is_gpu(device), may_continue)

    @classmethod
    def for_lengths(
        cls,
        lengths: Sequence[int],
        sizes: Sequence[int],
        limit: int | None,
        slots: int,
        on_gpu: bool,
        may_continue: bool,
    ) -> "BatchShape":
        """The same as `for_all`, from each prompt's length and group size."""
        slots = min(slots, sum(sizes))
        lengths = sorted(lengths, reverse=True)
        limit = limit or lengths[0]
        if on_gpu:
            lengths = list(map(rounded_up, lengths))
            limit = SHORT_LIMIT if limit <= SHORT_LIMIT and not may_continue else rounded_up(limit)
        return cls(slots, min(slots, max(sizes)), tuple(lengths), limit).with_prompts(slots)

    @property
    def buffers(self) -> list[tuple[int, int]]:
        """Each `PromptBuffer`'s number of prompts and padded length. A buffer is at most about half padding."""
        buffers: list[tuple[int, int]] = []
        tokens = 0
        for length in self.prompt_lengths:
            count, padded = buffers[-1] if buffers else (0, 0)
            tokens += length
            if buffers and (count + 1) * padded <= 2 * tokens + FREE_PADDING:
                buffers[-1] = (count + 1, padded)
            else:
                buffers.append((1, length))
                tokens = length
        return buffers

    @property
    def buckets(self) -> list[int]:
        """The batch sizes that a GPU decodes with, the largest first."""
        return [self.slots, *(size for size in reversed(BUCKETS) if size < self.slots)]

    def bucket(self, rows: int) -> int:
        """Return the smallest bucket that holds this many rows."""
        return min(size for size in self.buckets if size >= rows)

    def covers(self, other: "BatchShape") -> bool:
        """Whether every batch that fits `other` also fits this shape."""
        padded = [length for count, length in self.buffers for _ in range(count)]
        pairs = [(self.slots, other.slots), (self.group_size, other.group_size)]
        pairs += [(self.completion_length, other.completion_length)]
        pairs += zip_longest(padded, other.prompt_lengths, fillvalue=0)
        return all(own >= needed for own, needed in pairs)

    def union(self, other: "BatchShape") -> "BatchShape":
        """Return the smallest shape that covers both, so that two kinds of call can share one batch."""
        lengths = tuple(map(max, zip_longest(self.prompt_lengths, other.prompt_lengths, fillvalue=0)))
        completion_length = max(self.completion_length, other.completion_length)
        group_size = max(self.group_size, other.group_size)
        return BatchShape(max(self.slots, other.slots), group_size, lengths, completion_length)

    def with_prompts(self, count: int) -> "BatchShape":
        """Keep at most this many prompts: the longest, and then an even spread of the lengths."""
        total = len(self.prompt_lengths)
        count = min(count, total)
        kept = tuple(self.prompt_lengths[index * total // count] for index in range(count))
        return replace(self, prompt_lengths=kept)


def rounded_up(length: int) -> int:
    """Round up to a multiple of 256, with four sizes to each doubling."""
    step = max(256, 1 << max(0, length.bit_length() - 3))
    return -(-length // step) * step
