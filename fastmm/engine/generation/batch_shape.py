"""The shape of a running batch: as many slots as fit in memory, in sizes that recur so that CUDA graphs are reused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch

from fastmm.engine.types import Prefix
from fastmm.prompts.prompt import Prompt
from fastmm.utils import gpu, memory

MAX_SLOTS = 256
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, MAX_SLOTS)  # the batch sizes that get a CUDA graph
FREE_PADDING = 2048  # tokens in a prompt buffer. Saving fewer would not repay the launches of another buffer.
SHORT_LIMIT = 64  # a limit on new tokens up to this is rounded to it, and not to a multiple of 256
_BYTES_PER_LOGIT = 32  # the sampler holds a few copies of each row's logits


@dataclass(frozen=True)
class BatchShape:
    """How much a batch can hold at once."""

    slots: int  # sequences
    group_size: int  # sequences of one prompt
    prompt_lengths: tuple[int, ...]  # one for each prompt, the longest first
    completion_length: int  # budgeted for each sequence. The cache allocates it only as they grow.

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
        slots = min(slots, sum(groups.values()))
        lengths = sorted(map(len, groups), reverse=True)
        limit = limit or lengths[0]
        if gpu.is_gpu(device):
            lengths = list(map(_rounded_up, lengths))
            limit = SHORT_LIMIT if limit <= SHORT_LIMIT and not may_continue else _rounded_up(limit)
        return cls(slots, min(slots, max(groups.values())), tuple(lengths), limit)._with_prompts(slots)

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

    def within_memory(self, prefix: Prefix, device: torch.device) -> "BatchShape":
        """Cut the shape to the groups that fit at full length, and at least one. `prefix` gives the sizes of states."""
        per_token = 0.0
        per_row = float(_BYTES_PER_LOGIT * prefix.logits.numel())
        copies = 2 if gpu.is_gpu(device) else 1  # a GPU needs as much again for graph capture
        for record in prefix.layers.values():
            for tensor in record.values():
                if "keys" in record:
                    per_token += tensor.nbytes / tensor.shape[2]
                else:
                    per_row += tensor.nbytes
        per_row = copies * per_row + per_token * self.completion_length

        def prompt_bytes(shape: BatchShape) -> float:
            return per_token * sum(count * length for count, length in shape.buffers)

        budget = memory.decode_budget(device)
        if prompt_bytes(self) + self.slots * per_row <= budget:
            return self
        prompts = len(self.prompt_lengths)
        per_prompt = 1 + prompt_bytes(self) / prompts
        budget -= per_token * self.prompt_lengths[0] - per_prompt  # the longest must fit in any case
        # A group's last rows hold their prompt while the next group takes the other slots, so each counts twice.
        groups = max(1, int(budget / (2 * per_prompt + self.group_size * per_row)))
        slots = min(self.slots, groups * self.group_size)
        fitting = max(groups, int((budget - slots * per_row) / per_prompt))
        return replace(self, slots=slots)._with_prompts(min(fitting, slots))

    def _with_prompts(self, count: int) -> "BatchShape":
        """Keep at most this many prompts: the longest, and then an even spread of the lengths."""
        total = len(self.prompt_lengths)
        count = min(count, total)
        kept = tuple(self.prompt_lengths[index * total // count] for index in range(count))
        return replace(self, prompt_lengths=kept)


def _rounded_up(length: int) -> int:
    """Round up to a multiple of 256, with four sizes to each doubling."""
    step = max(256, 1 << max(0, length.bit_length() - 3))
    return -(-length // step) * step
