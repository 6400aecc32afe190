"""Showing the diagnosis what happens in a run. It only watches: training reads nothing back from it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastmm.patches.online.state import Rollout, RunState
from fastmm.training.diagnosis import Diagnosis, ObservedRollout, RunSettings
from fastmm.training.types import Completion


def start(run: RunState) -> Diagnosis:
    trl = run.trl
    min_new_tokens = (trl.args.generation_kwargs or {}).get("min_new_tokens")
    reaches_limit = min_new_tokens is not None and min_new_tokens == trl.max_completion_length
    settings = RunSettings(
        trl.reward_names,
        run.row_loader.builder.budget,
        masks_truncated=trl.masks_truncated_completions,
        forces_length=reaches_limit and not trl.masks_truncated_completions,
        resamples=trl.args.dynamic_sample,
    )
    return Diagnosis(settings)


def observe_rewards(run: RunState, rollout: Rollout, completions: Sequence[Any], rewards: Tensor) -> None:
    """`rewards` has the shape `(rows of all processes, reward functions)`, with NaN where a function gave None."""
    trl = run.trl
    if run.diagnosis is None or not trl.is_training:
        return
    totals = trl.total_rewards(rewards).view(-1, trl.group_size)
    rewards = rewards.cpu().view(-1, trl.group_size, rewards.shape[1])

    tokens = [completion.tokens for completion in rollout.completions]
    texts = completions if run.policy.structure.frames else trl.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    truncated = list(map(trl.is_truncated, rollout.completions))
    step = trl.finished_steps + 1
    run.diagnosis.on_rollout(ObservedRollout(step, rollout.prompts, tokens, texts, truncated, rewards, totals))


def observe_logprobs(run: RunState, as_sampled: Sequence[Completion | None], logprobs: Tensor) -> None:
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


def observe_gradients(run: RunState) -> None:
    assert run.diagnosis is not None
    gradients = {name: weight.grad for name, weight in run.trl.model.named_parameters() if weight.requires_grad}
    run.diagnosis.on_gradients(gradients)
