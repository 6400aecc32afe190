"""Building the batches that a `Policy` scores, and scoring them as one forward of a DDP model."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from fastmm.models.structure import ModelStructure
from fastmm.prompts.prompt import Prompt
from fastmm.sft.examples import Example
from fastmm.training.types import Completion, Reply, Sample, ScoringBatch
from fastmm.utils.scoped import override_attr

Groups = Sequence[Sequence[Reply | Sequence[int] | Tensor]]  # `groups[row][sample]` is a reply or its token ids
Outputs = TypeVar("Outputs", bound=tuple[Tensor | None, ...])

# A pass without gradients keeps no activations, so it may take more rows at once than a micro-batch has.
NO_GRAD_TOKENS = 8192
FRAMES_LOST = (
    "A speech model's completion is scored by the frames that were sampled, and these are missing or begin with other "
    "codes. Pass on the replies, or a trainer's completion_ids, as they are."
)


def batch_of_samples(
    structure: ModelStructure, samples: Sequence[Sample], tokens: Tensor, lengths: Sequence[int]
) -> ScoringBatch:
    """The batch that scores `tokens`, `(rows, columns)`, of which each row counts up to its length."""
    prompts = [sample.prompt for sample in samples]
    if structure.frames:
        frames = _padded_frames([sample.completion for sample in samples], tokens, lengths)
        return ScoringBatch(prompts, tokens, lengths, frames=frames)
    segments = {row: sample.segment for row, sample in enumerate(samples) if sample.segment is not None}
    return ScoringBatch(prompts, tokens, lengths, segments=segments)


def batch_of_groups(structure: ModelStructure, prompts: Sequence[Prompt], groups: Groups) -> ScoringBatch:
    """The batch of a user's completions, with a row for each."""
    require_prompts(prompts)
    if len(prompts) != len(groups):
        raise ValueError(f"There are {len(prompts)} prompts and {len(groups)} groups. Give one group for each prompt.")
    samples = []
    for row, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        if isinstance(group, Reply):
            raise TypeError(f"groups[{row}] is one reply. Give a list of replies for each prompt.")
        for number, given in enumerate(group):
            samples.append(Sample(prompt, _completion(structure, given, f"groups[{row}][{number}]"), None))
    rows = [torch.tensor(sample.completion.tokens, dtype=torch.long) for sample in samples]
    tokens = pad_sequence(rows, batch_first=True) if rows else torch.zeros(0, 0, dtype=torch.long)
    return batch_of_samples(structure, samples, tokens.to(structure.placement.input), list(map(len, rows)))


def batch_of_examples(
    structure: ModelStructure, examples: Sequence[Example], prompts: Sequence[Prompt], columns: int = 0
) -> ScoringBatch:
    """The batch that scores whole rows, each on top of a prompt that it begins with. It has at least `columns`."""
    lengths = [len(example) - 1 for example in examples]  # a row's first token is never predicted
    tokens = torch.zeros(len(examples), max(columns, *lengths), dtype=torch.long)
    loss_mask = torch.zeros_like(tokens, dtype=torch.bool)
    for row, (example, length) in enumerate(zip(examples, lengths, strict=True)):
        tokens[row, :length], loss_mask[row, :length] = example.ids[1:], example.trained[1:]
    return ScoringBatch(prompts, tokens.to(structure.placement.input), lengths, loss_mask=loss_mask)


def require_prompts(prompts: Sequence[object]) -> None:
    if not isinstance(prompts, Sequence) or not all(isinstance(prompt, Prompt) for prompt in prompts):
        raise TypeError("prompts must be a list of the prompts that policy.encode(rows) returns.")


def no_grad_chunk_size(batch: ScoringBatch) -> int:
    """How many rows a pass without gradients scores at once."""
    longest_prompt = max(map(len, batch.prompts), default=1) if batch.loss_mask is None else 1
    longest_row = longest_prompt + batch.tokens.shape[1]
    return max(1, NO_GRAD_TOKENS // longest_row)


def as_forward_of(model: nn.Module, compute: Callable[[], Outputs], example: Tensor) -> Outputs:
    """Run `compute`, as the model's forward if that is DDP's. DDP reduces gradients only after a forward of its own."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel) or not torch.is_grad_enabled():
        return compute()
    inner = model.module
    own_forward = inner.forward

    def forward(_: Tensor) -> Outputs:
        with override_attr(inner, "forward", own_forward):
            return compute()

    with override_attr(inner, "forward", forward):
        return model(example)


def _completion(structure: ModelStructure, given: Reply | Sequence[int] | Tensor, place: str) -> Completion:
    if isinstance(given, Reply):
        return Completion(given.token_ids, None, frames=given.frames)
    try:
        tokens = list(map(operator.index, given.tolist() if isinstance(given, Tensor) else given))
    except TypeError:
        raise TypeError(f"{place} is {given!r:.60}. Give a reply from generate, or a list of token ids.") from None
    vocab_size = len(structure.embedding_weight)
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise ValueError(f"{place} holds the token id {token}. Give ids from 0 to {vocab_size - 1}, unpadded.")
        if token in structure.placeholder_ids.values():
            raise ValueError(f"{place} holds the token id {token}, which stands for a medium. Put media in the prompt.")
    return Completion(tokens, None)


def _padded_frames(completions: Sequence[Completion], tokens: Tensor, lengths: Sequence[int]) -> Tensor:
    """The `(rows, columns, codes)` frames whose first codes are `tokens`."""
    rows = []
    for completion, row_tokens, length in zip(completions, tokens.tolist(), lengths, strict=True):
        if not completion.frames or completion.tokens[:length] != row_tokens[:length]:
            raise RuntimeError(FRAMES_LOST)
        frames = torch.full((tokens.shape[1], len(completion.frames[0])), -1)
        frames[:length] = torch.tensor(completion.frames)[:length]
        rows.append(frames)
    return torch.stack(rows).to(tokens.device)
