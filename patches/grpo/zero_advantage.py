"""Leaving out the rows that cannot change the update: with no KL term, those whose advantage is 0."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastmm.engine.engine import Engine, Scores, ScoringBatch
from fastmm.models.lora import is_audio
from fastmm.patches.grpo.microbatches import current_batch


def idle_rows(trainer: Any, rows: ScoringBatch) -> list[int]:
    """Such a row adds a term of 0 to each of TRL's losses, and still counts in its normalisation."""
    batch = current_batch(trainer, rows.prompts)
    stock = next(owner for owner in reversed(type(trainer).__mro__) if "_compute_loss" in vars(owner))
    own_loss = any(getattr(type(trainer), name) is not vars(stock)[name] for name in ("compute_loss", "_compute_loss"))
    other_terms = trainer.beta or trainer.entropy_coef or trainer.use_adaptive_entropy or trainer.aux_loss_enabled
    if batch is None or own_loss or other_terms or trainer.top_entropy_quantile < 1:
        return []
    moving = batch["advantages"].reshape(len(rows.prompts), -1).any(1).tolist()
    return [row for row, length in enumerate(rows.lengths) if length and not moving[row]]


def without(rows: ScoringBatch, left_out: Sequence[int]) -> ScoringBatch:
    return replace(rows, lengths=[0 if row in left_out else length for row, length in enumerate(rows.lengths)])


def for_the_metrics(trainer: Any, engine: Engine, rows: ScoringBatch, idle: Sequence[int]) -> Scores:
    """The idle rows' values, and 0 for the others. Sampling found them, unless the weights have changed since."""
    known = trainer.fastmm.watch.as_sampled(rows)
    if any(known[row] is None or known[row].entropies is None for row in idle):
        return engine.peek(without(rows, [row for row in range(len(known)) if row not in idle]))
    values = torch.zeros(2, *rows.tokens.shape)
    for row in idle:
        values[:, row, : rows.lengths[row]] = torch.tensor([known[row].logprobs, known[row].entropies])
    logprobs, entropy = values.to(rows.tokens.device)
    return Scores(logprobs, entropy, ())


def zero_gradients(trainer: Any, engine: Engine, rows: ScoringBatch) -> Tensor | None:
    """In a step's last micro-batch: 0, as a function of the weights that the step's left-out rows would have used.

    A gradient of 0 is not the same as none: Adam still moves with its momentum, and DDP waits for every gradient.
    """
    kinds: set[str] = trainer.fastmm.left_out
    for prompt, length in zip(rows.prompts, rows.lengths, strict=True):
        kinds.update(() if length else ("text", *prompt.tokens))
    if not kinds or not trainer.accelerator.sync_gradients:
        return None
    structure = engine.runner.structure
    unused = (
        module
        for name, module in structure.media_modules.items()
        if not structure.frames and not kinds & ({"audio"} if is_audio(name) else {"image", "video"})
    )
    spared = {weight for module in unused for weight in module.parameters()}
    kinds.clear()
    used = [weight for weight in structure.model.parameters() if weight.requires_grad and weight not in spared]
    return 0 * torch.stack([w.reshape(-1)[0].float().to(rows.tokens.device) for w in used]).sum() if used else None
