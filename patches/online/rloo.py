"""The parts of a step that differ in RLOO, whose loss needs the log-probs of each rollout under its own weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastmm.patches.online.adapter import SAMPLES
from fastmm.patches.online.state import RunState
from fastmm.patches.trainer.adapter import Batch
from fastmm.utils.scoped import override_attr


def score_as_sampled(run: RunState, score: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Score a rollout under the weights that sampled it, with as much of sampling's work as can be reused."""
    with override_attr(run, "is_rescoring", True):
        return score(*args, **kwargs)


def on_policy(run: RunState, batch: Batch, old_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    """Return each row's old log-prob. While the weights are those that sampled it, that is its log-prob now.

    Two passes round differently, and in 16 bits the sum over a long completion would reach the clipping range.
    """
    if SAMPLES not in batch:
        return old_logprobs
    is_current = [sample.weights_version == run.policy.weights_version for sample in batch[SAMPLES]]
    return torch.where(torch.tensor(is_current, device=logprobs.device), logprobs.detach(), old_logprobs)
