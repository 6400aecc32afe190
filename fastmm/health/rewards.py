"""Checking what a reward function returns."""

import math
from collections.abc import Iterator, Sequence, Sized

import torch
from torch import Tensor


class RewardError(ValueError):
    """A reward function gave no usable rewards."""


def as_rewards(name: str, result: object, rows: int) -> list[float]:
    """`result` as one number for each row, with NaN for None."""
    advice = "Return a list with one number for each completion, or None where the function does not apply."
    if isinstance(result, Iterator):
        result = list(result)
    if not isinstance(result, Sized) or isinstance(result, (str, dict)) or getattr(result, "ndim", 1) == 0:
        raise RewardError(f"The reward function '{name}' returned {result!r:.60}. {advice}")
    if len(result) != rows:
        raise RewardError(
            f"The reward function '{name}' returned {len(result)} rewards for {rows} completions. {advice}"
        )
    try:
        rewards = [math.nan if reward is None else float(reward) for reward in result]  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        raise RewardError(
            f"The reward function '{name}' returned something other than a number ({error}). {advice}"
        ) from None
    if any(map(math.isinf, rewards)):
        raise RewardError(f"The reward function '{name}' returned infinity, which spoils its whole group. Bound it.")
    return rewards


def varies(rewards: Tensor) -> Tensor:
    """Whether the rewards along dimension 1 differ, leaving NaN aside."""
    return rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)


def no_rewards_error(names: Sequence[str], rows: int) -> RewardError:
    """For functions that have returned only None or NaN."""
    return RewardError(
        f"The reward function {' and '.join(map(repr, names))} returned None or NaN for all {rows} completions so far. "
        "Make it return numbers, or remove it. If such a start is expected of your data, set diagnose=False."
    )
