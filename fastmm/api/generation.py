"""`generate`: the model's replies to the rows that the trainer takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fastmm.data.rows import Rows
from fastmm.prompts.settings import recorded_inputs
from fastmm.training.policy import Policy
from fastmm.training.types import DEFAULT_MAX_NEW_TOKENS, EncodedRow, GenerationSettings, ProgressBar, Reply
from fastmm.utils.hf_compat import Processor

# Rows go to the policy in chunks, which end at whichever of these comes first.
CHUNK_COMPLETIONS = 1024  # enough to refill the largest decoding batch a few times
CHUNK_BYTES = 1 << 29  # of processed media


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
    policy: Policy, dataset: Rows, settings: GenerationSettings, progress: bool
) -> Iterator[list[RowOutput]]:
    """Yield the rows with their replies a chunk at a time, so that only one chunk's media are held."""
    total = len(dataset) * settings.distinct_replies if hasattr(dataset, "__len__") else None
    with ProgressBar(total, progress) as bar:
        for chunk in _in_chunks(policy.read(dataset), settings.distinct_replies):
            groups = policy.replies([row.prompt for row in chunk], settings, bar)
            yield [RowOutput(**vars(row), replies=group) for row, group in zip(chunk, groups, strict=True)]
            if settings.seed is not None:  # the next chunk must draw other numbers
                settings = replace(settings, seed=hash((settings.seed,)))


def _in_chunks(rows: Iterable[EncodedRow], completions_per_row: int) -> Iterator[list[EncodedRow]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(value.nbytes for value in row.prompt.media.values() if isinstance(value, Tensor))
        if size >= CHUNK_BYTES or len(chunk) * completions_per_row >= CHUNK_COMPLETIONS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
