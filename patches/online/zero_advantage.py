"""Skipping the rows that cannot change the update: with no KL term in the loss, those whose advantage is 0."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastmm.models.lora.targets import is_audio
from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.online.state import Microbatch, RunState
from fastmm.training.types import Completion, Scores, ScoringBatch


def rows_to_skip(trl: TrlAdapter, microbatch: Microbatch, batch: ScoringBatch) -> list[int]:
    """Return the rows whose advantage is 0. Each adds 0 to TRL's loss, and still counts in its normalisation."""
    if trl.has_kl_loss or trl.batch_dependent_term or trl.has_own_loss:
        return []
    has_advantage = microbatch.advantages.reshape(len(batch.prompts), -1).any(1).tolist()
    return [row for row, length in enumerate(batch.lengths) if length and not has_advantage[row]]


def without(batch: ScoringBatch, rows: Collection[int]) -> ScoringBatch:
    """The same batch, with these rows masked out."""
    lengths = list(batch.lengths)
    for row in rows:
        lengths[row] = 0
    return replace(batch, lengths=lengths)


def from_sampling(batch: ScoringBatch, rows: Sequence[int], as_sampled: Sequence[Completion | None]) -> Scores | None:
    """Return the scores that sampling found for these rows, with 0 for the others, or None if it lacks any."""
    values = torch.zeros(2, *batch.tokens.shape)
    for row in rows:
        completion = as_sampled[row]
        if completion is None or completion.entropies is None:
            return None
        values[:, row, : batch.lengths[row]] = torch.tensor([completion.logprobs, completion.entropies])
    logprobs, entropy = values.to(batch.tokens.device)
    return Scores(logprobs, entropy)


def with_zero_gradients(run: RunState, computed: ScoringBatch, logprobs: Tensor) -> Tensor:
    """In a step's last micro-batch, give a gradient of 0 to the weights that its skipped rows would have used.

    A gradient of 0 is not the same as none: Adam still moves with its momentum, and DDP waits for every gradient.
    """
    for row, (prompt, length) in enumerate(zip(computed.prompts, computed.lengths, strict=True)):
        if not length:
            run.skipped_inputs.update(["text", *prompt.tokens, *computed.segments.get(row, prompt).tokens])
    if not run.skipped_inputs or not run.trl.accelerator.sync_gradients:
        return logprobs

    weights = _weights_that_read(run.policy.structure, run.skipped_inputs)
    run.skipped_inputs.clear()
    if not weights or run.sharding.count_as_used(weights):
        return logprobs
    first_entries = [weight.reshape(-1)[0].float().to(logprobs.device) for weight in weights]
    return logprobs + 0 * torch.stack(first_entries).sum()


def _weights_that_read(structure: ModelStructure, inputs: set[str]) -> list[Tensor]:
    """The trainable weights, without those of encoders that none of these kinds of input reaches."""
    unused: set[Tensor] = set()
    if not structure.frames:
        for name, encoder in structure.media_modules.items():
            accepted = {"audio"} if is_audio(name) else {"image", "video"}
            if not inputs & accepted:
                unused.update(encoder.parameters())
    return [weight for weight in structure.model.parameters() if weight.requires_grad and weight not in unused]
