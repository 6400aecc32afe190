"""Scoring several short micro-batches in one pass, on a GPU, where Python's overhead dominates a short pass.

TRL still takes a loss and a backward pass for each. All but the last stop at the log-probs, and the last carries their
sum through the model, so the update is the same.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence

from fastmm.patches.online import zero_advantage
from fastmm.patches.online.adapter import SAMPLES
from fastmm.patches.online.state import Microbatch, RunState, ScoredAhead
from fastmm.patches.trainer.adapter import Batch
from fastmm.training.types import DeferredBackward, Scores, ScoringBatch
from fastmm.utils import gpu

MAX_TOKENS = 1024  # in one pass. That is about a prompt's length, so it needs no more memory than a prefill.


def score(run: RunState, microbatch: Microbatch, batch: ScoringBatch) -> Scores | None:
    """Return a micro-batch's share of a joint pass, or None if it is to be scored alone."""
    if run.scored_ahead is None:
        run.scored_ahead = _score_with_later_ones(run, microbatch, batch)
    ahead = run.scored_ahead
    if ahead is None:
        return None
    start = ahead.samples.index(microbatch.samples[0])
    rows = slice(start, start + len(microbatch.samples))
    is_last = rows.stop == len(ahead.samples) or not microbatch.upcoming
    if is_last:
        run.scored_ahead = None
    logprobs, entropy = ahead.scores.release() if is_last else ahead.scores.borrow()
    columns = slice(batch.tokens.shape[1])  # TRL may have cut a micro-batch's padding
    if ahead.rows.lengths[rows] == batch.lengths and torch.equal(ahead.rows.tokens[rows, columns], batch.tokens):
        return Scores(logprobs[rows, columns], entropy[rows, columns])
    own = run.policy.score(batch, len(batch), microbatch.upcoming_prompts)  # a subclass changed the rows
    return replace(own, logprobs=own.logprobs + 0 * logprobs.sum())  # which still passes the others' gradient on


def _score_with_later_ones(run: RunState, first: Microbatch, batch: ScoringBatch) -> ScoredAhead | None:
    trl = run.trl
    is_plain = batch.candidates is None and batch.frames is None and not trl.has_own_loss
    if not (is_plain and gpu.is_gpu(batch.tokens.device) and trl.sharding is None):
        return None
    later = _as_many_as_fit(first, sum(batch.lengths))
    if not later:
        return None

    samples = [*first.samples, *(sample for each in later for sample in each[SAMPLES])]
    advantages = torch.cat([first.advantages, *(each["advantages"] for each in later)])
    joint = Microbatch(samples, advantages, first.upcoming[len(later) :])
    tokens = pad_sequence([*batch.tokens, *(row for each in later for row in each["completion_ids"])], batch_first=True)
    lengths = [*batch.lengths, *torch.cat([each["completion_mask"].sum(1) for each in later]).tolist()]
    segments = {row: sample.segment for row, sample in enumerate(samples) if sample.segment is not None}
    rows = replace(
        batch, prompts=[sample.prompt for sample in samples], tokens=tokens, lengths=lengths, segments=segments
    )

    computed = zero_advantage.without(rows, zero_advantage.rows_to_skip(trl, joint, rows))
    scores = run.policy.score(computed, len(computed), joint.upcoming_prompts)
    return ScoredAhead(samples, rows, DeferredBackward([scores.logprobs, scores.entropy]))


def _as_many_as_fit(first: Microbatch, tokens: int) -> Sequence[Batch]:
    """Return the next micro-batches that may join. A prompt that they add counts too, as its graph is then held."""
    prompts = {sample.prompt for sample in first.samples}
    seen = {first.samples[0]}
    for count, batch in enumerate(first.upcoming):
        new_prompts = {sample.prompt for sample in batch[SAMPLES]} - prompts
        tokens += sum(map(len, new_prompts)) + sum(len(sample.completion.tokens) for sample in batch[SAMPLES])
        if tokens > MAX_TOKENS or batch[SAMPLES][0] in seen:  # with `num_iterations`, a step may take it twice
            return first.upcoming[:count]
        prompts |= new_prompts
        seen.add(batch[SAMPLES][0])
    return first.upcoming
