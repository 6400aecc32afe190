"""Calling the trainer's reward functions, and what fastmm derives from their results."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.online.state import Rollout, RunState
from fastmm.patches.trainer.failures import failing_together
from fastmm.rewards.calling import call_reward, event_loop, is_on_event_loop, unique_names
from fastmm.rewards.completions import CompletionReader
from fastmm.rewards.models import RewardModel
from fastmm.speech.scorer import ScorerError
from fastmm.training.diagnosis import ObservedRollout

Prediction = tuple[Tensor, None, None]  # what `prediction_step` returns: the loss, and no logits or labels


def attach(run: RunState) -> None:
    """Give each function a unique name for its metrics, and call reward models and async rewards as `evaluate` does."""
    trl = run.trl
    trl.reward_names[:] = unique_names(trl.reward_names)
    trl.use_event_loop(event_loop)
    for index, reward in enumerate(trl.reward_functions):
        if isinstance(reward, nn.Module):  # TRL would give its text template the lists of parts that media need
            tokenizer = trl.reward_tokenizers[index]
            trl.reward_functions[index] = RewardModel(reward, tokenizer, trl.chat_template_kwargs)


def read_completions(run: RunState, rollout: Rollout, completions: Sequence[Any]) -> list[Any]:
    """Return TRL's completions in the form in which `evaluate` and `check` also give them to a reward function."""
    reader = CompletionReader(run.policy.structure.base.config, run.trl.processor)
    return [
        reader.from_trl(completion, sample.completion.tokens, sample.prompt)
        for completion, sample in zip(completions, rollout.samples, strict=True)
    ]


def call_checked(run: RunState, function: Callable[..., Any], **arguments: Any) -> object:
    """Return a function's rewards. On the event loop, TRL awaits what this returns."""
    call = partial(call_reward, run.trl.reward_name(function), function, arguments | run.reward_inputs)
    if is_on_event_loop():
        return asyncio.wrap_future(call())
    with failing_together(ScorerError) if run.reward_inputs else nullcontext():  # a scorer may fail in one process
        return call().result()


def show_to_diagnosis(run: RunState, rollout: Rollout, completions: Sequence[Any], rewards: Tensor) -> None:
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


def counting_each_row(run: RunState, evaluate_batch: Callable[[], Prediction]) -> Prediction:
    """Evaluate a batch, and weight its metrics by its rows. TRL would weight every batch the same."""
    metrics = run.trl.evaluation_metrics
    earlier = {name: len(values) for name, values in metrics.items()}
    run.rewards = None
    prediction = evaluate_batch()
    if run.rewards is None:  # a subclass has made the rollout
        return prediction

    metrics["loss"].append(run.trl.accelerator.gather(prediction[0]).mean().item())
    rewards = run.rewards[: rows_without_padding(run.trl, len(run.rewards))]
    by_row = _rewards_by_row(run.trl, rewards)
    for name, values in list(metrics.items()):
        start = earlier.get(name, 0)
        values[start:] = by_row.get(name, values[start:] * len(rewards))
        if not values:
            del metrics[name]
    return prediction


def rows_without_padding(trl: TrlAdapter, rows: int) -> int:
    """How many of an evaluation batch's rows, in all processes, precede the repeats that accelerate fills it with."""
    loader = trl.accelerator.gradient_state
    if trl.accelerator.num_processes == 1 or not loader.end_of_dataloader or loader.remainder <= 0:
        return rows
    return loader.remainder * trl.evaluation_group_size % rows or rows  # its remainder counts each prompt once


def _rewards_by_row(trl: TrlAdapter, rewards: Tensor) -> dict[str, list[float]]:
    """`rewards` is `(rows, reward functions)`. A row counts only for the functions that apply to it."""
    applies = ~rewards.isnan()
    totals = (rewards * trl.reward_weights.to(rewards.device)).nansum(1)
    by_row = {"reward": totals[applies.any(1)].tolist()}
    for column, name in enumerate(trl.reward_names):
        by_row.setdefault(f"rewards/{name}/mean", []).extend(rewards[applies[:, column], column].tolist())
    return by_row
