"""Scoring TRL's batch with the engine: in chunks, without the rows that cannot matter, and as one forward for DDP."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastmm.engine.engine import Engine, Scores, ScoringBatch
from fastmm.engine.types import Completion
from fastmm.patches.grpo import zero_advantage
from fastmm.patches.online import diagnosis, lookahead, microbatches, speech
from fastmm.patches.online.state import Microbatch, RunState, Sample, TokenScores
from fastmm.prompts.prompt import Prompt
from fastmm.utils.scoped import override_attr

# A pass without gradients keeps no activations, so it may take more rows at once than a micro-batch has.
NO_GRAD_TOKENS = 8192


def scoring_batch(
    engine: Engine, samples: Sequence[Sample], tokens: Tensor, lengths: list[int], candidates: Tensor | None
) -> ScoringBatch:
    prompts = [sample.prompt for sample in samples]
    if engine.runner.structure.frames:
        frames = speech.padded_frames([sample.completion for sample in samples], tokens, lengths)
        return ScoringBatch(prompts, tokens, lengths, frames=frames)
    segments = {row: sample.segment for row, sample in enumerate(samples) if sample.segment is not None}
    return ScoringBatch(prompts, tokens, lengths, candidates, segments=segments)


def chunk_size(batch_size: int, row_length: int, with_aux_loss: bool) -> int:
    """How many rows to score at once. The auxiliary loss is a mean over chunks, so it needs TRL's own size."""
    if torch.is_grad_enabled() or with_aux_loss:
        return batch_size
    return max(batch_size, NO_GRAD_TOKENS // row_length)


def score_in_chunks(
    run: RunState, engine: Engine, samples: list[Sample], batch: ScoringBatch, size: int, with_aux_loss: bool
) -> TokenScores:
    if torch.is_grad_enabled():
        return _with_gradients(run, engine, samples, batch, size, with_aux_loss)
    chunks = []
    for start in range(0, len(samples), size):
        next_prompt = batch.prompts[start + size : start + size + 1]  # its group may straddle the two chunks
        chunks.append(engine.score(batch[start : start + size], next_prompt, with_aux_loss))
    return _joined(engine, chunks, with_aux_loss)


def _with_gradients(
    run: RunState, engine: Engine, samples: list[Sample], batch: ScoringBatch, size: int, with_aux_loss: bool
) -> TokenScores:
    """The policy pass."""
    is_policy = engine is run.policy
    microbatch = _microbatch_of(run, samples)
    skipped: list[int] = []
    needed_later: list[Prompt] = []
    if microbatch is not None:
        needed_later = microbatches.prompts_to_keep(microbatch, engine)
        if is_policy:
            skipped = zero_advantage.rows_to_skip(run.trl, microbatch, batch)
    computed = zero_advantage.without(batch, skipped)

    may_join = is_policy and not with_aux_loss and size >= len(samples)
    if microbatch is not None and may_join and (share := lookahead.score(run, microbatch, batch)):
        chunks = [share]
    else:
        starts = range(0, len(samples), size)
        chunks = [engine.score(computed[start : start + size], needed_later, with_aux_loss) for start in starts]
    scores = _joined(engine, chunks, with_aux_loss)
    logprobs, entropies = scores.logps, scores.entropies
    assert entropies is not None

    if skipped:
        known = zero_advantage.scores_for_metrics(engine, batch, skipped, _as_sampled(run, samples, batch))
        logprobs = logprobs + known.logprobs
        entropies = entropies + known.entropy
    if is_policy:
        logprobs = zero_advantage.with_zero_gradients(run, computed, logprobs)
    if not logprobs.requires_grad:  # no trainable weight was used, and the backward pass has nothing to do
        logprobs.requires_grad_()
    if run.diagnosis is not None:
        diagnosis.observe_logprobs(run, _as_sampled(run, samples, computed), logprobs)
    return TokenScores(logprobs, entropies, scores.aux_loss)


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
        is_current = sample.weights_version == run.weights_version
        is_whole = completion.tokens == tokens[:length] and len(completion.logprobs or ()) == length
        found.append(completion if is_current and is_whole else None)
    return found


def _joined(engine: Engine, chunks: Sequence[Scores], with_aux_loss: bool) -> TokenScores:
    logprobs = torch.cat([chunk.logprobs for chunk in chunks])
    entropies = torch.cat([chunk.entropy for chunk in chunks])
    if not with_aux_loss:
        return TokenScores(logprobs, entropies, None)
    aux_losses = torch.stack([_aux_loss(engine, chunk) for chunk in chunks])
    return TokenScores(logprobs, entropies, aux_losses.mean())


def _aux_loss(engine: Engine, scores: Scores) -> Tensor:
    """The experts' load-balancing loss over every row's prompt and completion, as if each row had been run whole."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not scores.routers:
        return scores.logprobs.new_zeros(())
    experts = scores.routers[0].shape[1]
    experts_per_token = engine.runner.structure.text_config.num_experts_per_tok
    return load_balancing_loss_func(scores.routers, experts, experts_per_token).to(scores.logprobs.device)


def as_forward_of(model: nn.Module, compute: Callable[[], TokenScores], example: Tensor) -> TokenScores:
    """DDP reduces gradients only if it saw one forward pass before the backward pass. Make `compute` that pass."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel) or not torch.is_grad_enabled():
        return compute()
    inner = model.module
    own_forward = inner.forward

    def forward(_: Tensor) -> tuple[Tensor | None, ...]:
        with override_attr(inner, "forward", own_forward):
            scores = compute()
        return scores.logps, scores.entropies, scores.aux_loss  # DDP looks for tensors in a tuple

    with override_attr(inner, "forward", forward):
        return TokenScores(*model(example))


def leave_checkpointing_on(switch_off: Callable[..., object], *args: object) -> AbstractContextManager[None]:
    """Nothing is checkpointed without gradients anyway, and each switch back on leaves a hook on the model."""
    return nullcontext()
