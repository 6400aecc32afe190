"""`generate`: the model's replies to the rows that the trainer takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from typing import Any

from torch import Tensor, nn

from fastmm.data.rows import Rows
from fastmm.prompts.settings import recorded_inputs
from fastmm.training.policy import Policy
from fastmm.training.types import DEFAULT_MAX_NEW_TOKENS, EncodedRow, GenerationSettings, ProgressBar, Reply
from fastmm.utils.errors import RowError
from fastmm.utils.hf_compat import Processor

# Rows go to the policy in chunks, which end at whichever of these comes first.
CHUNK_COMPLETIONS = 1024  # enough to refill the largest decoding batch a few times
CHUNK_BYTES = 1 << 29  # of processed media
FIRST_CHUNKS = (16, 64, 256)  # completions, where the first replies should come soon and a kill should lose few


@dataclass(frozen=True)
class RowOutput(EncodedRow):
    """A row with its replies."""

    replies: list[Reply]


def generate(
    model: nn.Module,
    processor: Processor,
    rows: Rows,
    n: int = 1,
    max_new_tokens: int | None = DEFAULT_MAX_NEW_TOKENS,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    *,
    progress: bool = True,
    **others: Any,
) -> list[list[Reply]]:
    """Return `n` replies for each row. `rows` is anything that the trainer takes, or a data file's path.

    Temperature 0 is greedy. With `max_new_tokens=None`, only the context ends a reply. `others` are the remaining
    `GenerationSettings`, and the `inputs` of `Policy`.
    """
    others |= {"n": n, "max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    policy, settings = policy_and_settings(model, processor, stop=stop, seed=seed, **others)
    chunks = generate_in_chunks(policy, policy.dataset(rows), settings, progress)
    with policy.gathered():
        return [output.replies for chunk in chunks for output in chunk]


def policy_and_settings(model: nn.Module, processor: Processor, **given: Any) -> tuple[Policy, GenerationSettings]:
    """Divide the arguments of `generate` between the policy, which builds the prompts, and the sampling."""
    settings = GenerationSettings.taken_from(given)
    if recorded_inputs(processor).max_completion_length is None:  # otherwise a prompt has the room that it trained with
        given.setdefault("max_completion_length", settings.max_new_tokens or 1)
    policy = Policy(model, processor, keep_reference=False, **given)
    if policy.structure.frames:
        raise ValueError("This model speaks. Use fastmm.speech.speak and fastmm.speech.evaluate.")
    return policy, settings


def generate_in_chunks(
    policy: Policy,
    dataset: Rows,
    settings: GenerationSettings,
    progress: bool,
    start: int = 0,
    on_bad_row: Callable[[int, RowError], object] | None = None,
    starts_small: bool = False,
    blocks: Sequence[range] | None = None,
) -> Iterator[list[RowOutput]]:
    """Yield the rows with their replies a chunk at a time, so that only one chunk's media are held.

    `start` and `on_bad_row` are those of `Policy.read`. `starts_small` is for a caller that saves each chunk.
    `blocks` are the numbers of the only rows to answer.
    """
    each = settings.distinct_replies
    total = (len(dataset) - start) * each if hasattr(dataset, "__len__") else None
    rows: Iterable[EncodedRow] = policy.read(dataset, start, on_bad_row)
    if blocks is not None:
        rows = (row for block in blocks for row in islice(policy.read(dataset, block.start), len(block)))
        start, total = blocks[0].start if blocks else 0, sum(map(len, blocks)) * each
    limits = chain(FIRST_CHUNKS, repeat(FIRST_CHUNKS[-1])) if starts_small else repeat(CHUNK_COMPLETIONS)
    if start and settings.seed is not None:  # the rows before have drawn the seed's own numbers
        settings = replace(settings, seed=hash((settings.seed, start)))
    with ProgressBar(total, progress) as bar:
        for chunk in _in_chunks(rows, each, limits):
            groups = policy.replies([row.prompt for row in chunk], settings, bar)
            yield [RowOutput(**vars(row), replies=group) for row, group in zip(chunk, groups, strict=True)]
            if settings.seed is not None:  # the next chunk must draw other numbers
                settings = replace(settings, seed=hash((settings.seed,)))


def _in_chunks(rows: Iterable[EncodedRow], each: int, limits: Iterator[int]) -> Iterator[list[EncodedRow]]:
    """Cut the rows into chunks. A row has `each` completions, and `limits` has the most for each chunk in turn."""
    chunk, size, limit = [], 0, next(limits)
    for row in rows:
        chunk.append(row)
        size += sum(value.nbytes for value in row.prompt.media.values() if isinstance(value, Tensor))
        if size >= CHUNK_BYTES or len(chunk) * each >= limit:
            yield chunk
            chunk, size, limit = [], 0, next(limits)
    if chunk:
        yield chunk
