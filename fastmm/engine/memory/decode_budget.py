"""How many rows decode at once: as many as fit at the length that they have reached.

Nothing is set aside for a row's limit. The slots start short and grow with the longest row, and when they no longer
all fit, there are fewer of them.
"""

from dataclasses import dataclass, replace

from fastmm.engine.generation.batch_shape import BatchShape, rounded_up
from fastmm.engine.memory.state_size import StateSize

FIRST_LENGTH = 512  # tokens, that a slot is first planned for
DOUBLING_UP_TO = 4096  # tokens. From there a slot grows by a quarter at most. On a GPU, each growth costs new graphs
BYTES_PER_LOGIT = 32  # are budgeted, since the sampler's filters may hold several copies of each row's logits


@dataclass(frozen=True)
class DecodeBudget:
    """The memory of one running batch. The scheduler and the memory plan both size a batch with it."""

    size: StateSize
    nbytes: float
    keepable: float  # the most that a batch may hold and still outlive its call
    state_copies: int = 1  # capturing a GPU's graphs takes a second copy of each row's states

    def first_shape(self, wanted: BatchShape) -> BatchShape:
        """Cut a shape to the groups that fit at first, and at least one. Its prompts leave the rows room to grow."""
        shape = replace(wanted, completion_length=min(wanted.completion_length, FIRST_LENGTH))
        per_row = self._row_bytes(shape.completion_length)
        growth = self._row_bytes(wanted.completion_length) - per_row
        room = self.nbytes - max(growth, min(shape.slots * growth, self.nbytes / 2))
        if self.prompt_bytes(shape) + shape.slots * per_row <= room:
            return shape
        per_prompt = 1 + self.prompt_bytes(shape) / len(shape.prompt_lengths)
        room -= self.size.per_token * shape.prompt_lengths[0] - per_prompt  # the longest must fit in any case
        # A group's last rows hold their prompt while the next group takes the other slots, so each counts twice.
        groups = max(1, int(room / (2 * per_prompt + shape.group_size * per_row)))
        slots = min(shape.slots, groups * shape.group_size)
        prompts = max(groups, int((room - slots * per_row) / per_prompt))
        return replace(shape, slots=slots).with_prompts(min(prompts, slots))

    def shape_at(self, first: BatchShape, tokens: int, limit: int, rows: int) -> BatchShape:
        """Return the shape that holds rows of this many tokens, when `rows` have yet to end."""
        length = 1 << (tokens - 1).bit_length() if tokens <= DOUBLING_UP_TO else rounded_up(tokens)
        if tokens <= limit:
            length = min(length, limit)
        if length <= first.completion_length:
            return first
        fitting = (self.nbytes - self.prompt_bytes(first)) // self._row_bytes(length)
        shape = replace(first, slots=int(max(1, min(first.slots, fitting))), completion_length=length)
        if self.bytes_of(shape) <= self.keepable:  # then its idle slots will serve the next call
            return shape
        return replace(shape, slots=min(shape.slots, rows))

    def bytes_of(self, shape: BatchShape) -> float:
        """Return what the cache of this shape holds."""
        return self.prompt_bytes(shape) + shape.slots * (
            self.size.per_row + self.size.own_keys(shape.completion_length)
        )

    def prompt_bytes(self, shape: BatchShape) -> float:
        """Return what its prompts' keys and values take."""
        return self.size.per_token * sum(count * length for count, length in shape.buffers)

    def _row_bytes(self, length: int) -> float:
        """What is budgeted for a row: its cache, and its share of a step's temporaries."""
        return self.state_copies * (self.size.per_row + BYTES_PER_LOGIT * self.size.vocabulary) + self.size.own_keys(
            length
        )
