"""The trainer's way to its reward functions."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn

from fastmm.patches.online.state import Rollout, RunState
from fastmm.patches.trainer.failures import failing_together
from fastmm.rewards.calling import call_reward, event_loop, is_on_event_loop, unique_names
from fastmm.rewards.completions import CompletionReader
from fastmm.speech.scorer import ScorerError


def attach(run: RunState) -> None:
    """Give each function a name of its own, and so a curve, and run async rewards and tools on evaluation's loop."""
    run.trl.reward_names[:] = unique_names(run.trl.reward_names)
    run.trl.use_event_loop(event_loop)


def read_completions(run: RunState, rollout: Rollout, completions: Sequence[Any]) -> list[Any]:
    """Return TRL's completions as every caller gives them to a reward function."""
    reader = CompletionReader(run.policy.structure.base.config, run.trl.processor)
    return [
        reader.from_trl(completion, sample.completion.tokens, sample.prompt)
        for completion, sample in zip(completions, rollout.samples, strict=True)
    ]


def call_checked(run: RunState, function: Callable[..., Any], **arguments: Any) -> object:
    """Return a function's rewards, or a reward model's output. On the event loop, TRL awaits what this returns."""
    if isinstance(function, nn.Module):
        return function(**arguments)
    call = partial(call_reward, run.trl.reward_name(function), function, arguments | run.reward_inputs)
    if is_on_event_loop():
        return asyncio.wrap_future(call())
    with failing_together(ScorerError) if run.reward_inputs else nullcontext():  # a scorer may fail in one process
        return call().result()
