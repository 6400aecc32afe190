"""Calling one reward function for TRL."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from torch import nn

from fastmm.health.rewards import as_rewards
from fastmm.patches.grpo.failures import failing_together
from fastmm.patches.grpo.state import RunState
from fastmm.speech.scorer import ScorerError


def call_checked(run: RunState, function: Callable[..., Any], **arguments: Any) -> object:
    """Call a reward function, sync or async, and check what it returns. A reward model is only called."""
    if isinstance(function, nn.Module):
        return function(**arguments)
    name = run.trl.reward_name(function)
    rows = len(arguments["prompts"])
    if run.reward_inputs and not inspect.iscoroutinefunction(function):  # a speech scorer may fail in one process
        function = failing_together(ScorerError)(function)

    result = function(**arguments | run.reward_inputs)
    if inspect.isawaitable(result):
        return _checked_later(name, result, rows)
    return as_rewards(name, result, rows)


async def _checked_later(name: str, result: Awaitable[object], rows: int) -> list[float]:
    return as_rewards(name, await result, rows)
