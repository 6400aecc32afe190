"""Scoring TRL's micro-batch with the policy, without the rows that cannot change the update."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastmm.patches.online import lookahead, zero_advantage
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
    if run.is_rescoring and run.trl.is_training and not run.has_dropout:
        return _rescored(run, samples, batch)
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
        known = zero_advantage.from_sampling(batch, skipped, _as_sampled(run, samples, batch))
        known = known or policy.score_no_grad(zero_advantage.without(batch, set(range(len(batch))) - set(skipped)))
        logprobs, entropy = logprobs + known.logprobs, entropy + known.entropy
    logprobs = zero_advantage.with_zero_gradients(run, computed, logprobs)
    if not logprobs.requires_grad:  # no trainable weight was used, and the backward pass has nothing to do
        logprobs.requires_grad_()
    if run.diagnosis is not None:
        _show_to_diagnosis(run, _as_sampled(run, samples, computed), logprobs)
    return Scores(logprobs, entropy, scores.aux_loss)


def _rescored(run: RunState, samples: Sequence[Sample], batch: ScoringBatch) -> Scores:
    """Score a rollout under the weights that sampled it. Sampling's own values serve where no rounding would show."""
    trl = run.trl
    is_on_policy = trl.args.gradient_accumulation_steps % trl.microbatches_per_rollout == 0
    if run.policy.precision == torch.float32 or (is_on_policy and not trl.has_reference):
        rows = [row for row, length in enumerate(batch.lengths) if length]
        if (known := zero_advantage.from_sampling(batch, rows, _as_sampled(run, samples, batch))) is not None:
            return known
    return run.policy.rescore(batch)


def _microbatch_of(run: RunState, samples: list[Sample]) -> Microbatch | None:
    """Return the micro-batch that is being trained on, or None if a subclass scores other rows."""
    if run.microbatch is not None and run.microbatch.samples is samples:
        return run.microbatch
    return None


def _as_sampled(run: RunState, samples: Sequence[Sample], batch: ScoringBatch) -> list[Completion | None]:
    """Return each row's sampled `Completion`, or None if its log-probs are for other tokens or other weights."""
    found: list[Completion | None] = []
    for sample, tokens, length in zip(samples, batch.tokens.tolist(), batch.lengths, strict=True):
        completion = sample.completion
        is_current = sample.weights_version == run.policy.weights_version
        is_whole = completion.tokens == tokens[:length] and len(completion.logprobs or ()) == length
        found.append(completion if is_current and is_whole else None)
    return found


def _show_to_diagnosis(run: RunState, as_sampled: Sequence[Completion | None], logprobs: Tensor) -> None:
    """Compare the policy pass with sampling, for the rows that were sampled under the same weights."""
    assert run.diagnosis is not None
    pairs = []
    for completion, scored_row in zip(as_sampled, logprobs.tolist(), strict=True):
        if completion is None:
            continue
        for sampled, scored in zip(completion.logprobs or (), scored_row, strict=False):
            if sampled is not None:  # vLLM gives None for a token that it could not score
                pairs.append((sampled, scored))
    run.diagnosis.on_logprobs(pairs, run.policy.precision)
