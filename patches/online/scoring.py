"""Scoring TRL's micro-batch with the policy, without the rows that cannot change the update."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from fastmm.patches.grpo import zero_advantage
from fastmm.patches.online import diagnosis, lookahead
from fastmm.patches.online.state import Microbatch, RunState
from fastmm.training.policy import Policy
from fastmm.training.scoring import batch_of_samples
from fastmm.training.types import Completion, Sample, Scores, ScoringBatch


def scoring_batch(
    run: RunState, policy: Policy, samples: Sequence[Sample], tokens: Tensor, lengths: Sequence[int]
) -> ScoringBatch:
    """The batch that scores these samples under the trainer's settings."""
    batch = batch_of_samples(policy.structure, samples, tokens, lengths)
    head_in_fp32 = getattr(run.trl.args, "cast_lm_head_to_fp32", False)
    return replace(batch, temperature=run.trl.temperature, head_in_fp32=head_in_fp32)


def score(run: RunState, policy: Policy, samples: list[Sample], batch: ScoringBatch, chunk_size: int) -> Scores:
    if not torch.is_grad_enabled() or policy is not run.policy:
        return policy.score(batch, chunk_size)

    microbatch = _microbatch_of(run, samples)
    skipped = zero_advantage.rows_to_skip(run.trl, microbatch, batch) if microbatch else []
    computed = zero_advantage.without(batch, skipped)
    scores = None
    if microbatch and not batch.with_aux_loss and chunk_size >= len(batch):
        scores = lookahead.score(run, microbatch, batch)
    scores = scores or policy.score(computed, chunk_size, microbatch.upcoming_prompts if microbatch else ())

    logprobs, entropy = scores.logprobs, scores.entropy
    if skipped:
        known = zero_advantage.scores_for_metrics(policy, batch, skipped, _as_sampled(run, samples, batch))
        logprobs, entropy = logprobs + known.logprobs, entropy + known.entropy
    logprobs = zero_advantage.with_zero_gradients(run, computed, logprobs)
    if not logprobs.requires_grad:  # no trainable weight was used, and the backward pass has nothing to do
        logprobs.requires_grad_()
    if run.diagnosis is not None:
        diagnosis.observe_logprobs(run, _as_sampled(run, samples, computed), logprobs)
    return Scores(logprobs, entropy, scores.aux_loss)


def _microbatch_of(run: RunState, samples: list[Sample]) -> Microbatch | None:
    """None if a subclass scores other rows than those of the micro-batch that is being trained on."""
    if run.microbatch is not None and run.microbatch.samples is samples:
        return run.microbatch
    return None


def _as_sampled(run: RunState, samples: Sequence[Sample], batch: ScoringBatch) -> list[Completion | None]:
    """For each row, what sampling found, if that was for these very tokens under the current weights."""
    found: list[Completion | None] = []
    for sample, tokens, length in zip(samples, batch.tokens.tolist(), batch.lengths, strict=True):
        completion = sample.completion
        is_current = sample.weights_version == run.policy.weights_version
        is_whole = completion.tokens == tokens[:length] and len(completion.logprobs or ()) == length
        found.append(completion if is_current and is_whole else None)
    return found


def leave_checkpointing_on(switch_off: Callable[..., object], *args: object) -> AbstractContextManager[None]:
    """Nothing is checkpointed without gradients anyway, and each switch back on leaves a hook on the model."""
    return nullcontext()
