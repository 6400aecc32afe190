"""Detecting a policy that has stopped exploring: it repeats one completion, and its rewards are low.

A policy that has solved its task also repeats itself, but with high rewards.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmm.prompts.prompt import Prompt

MIN_ROLLOUTS, MIN_GROUPS = 10, 20  # a collapse must last for both
REPEATED_SHARE = 0.8  # of the groups are one completion repeated, at least
LOW_SHARE = 0.5  # of the rewards are nearer the lowest seen than the highest, at least


@dataclass(frozen=True)
class _Counts:
    """The counts of one rollout."""

    groups: int  # of this process
    repeated: int  # of those, the groups that are one completion repeated
    totals: Tensor  # (groups of all processes, rows in a group)


class CollapseDetector:
    """Keeps the shortest window of the latest rollouts that could show a collapse."""

    def __init__(self) -> None:
        self._window: list[_Counts] = []
        self._lowest = math.inf  # of all total rewards in the run
        self._highest = -math.inf

    def add(
        self, prompts: Sequence[Prompt], tokens: Sequence[Sequence[int]], texts: Sequence[str], totals: Tensor
    ) -> None:
        groups = defaultdict(list)
        for prompt, completion, text in zip(prompts, tokens, texts, strict=False):
            is_empty = not text.strip()  # which is a sign of its own
            groups[prompt].append(() if is_empty else tuple(completion))
        repeated = sum(len(group) > 1 and len(set(group)) == 1 for group in groups.values() if group[0])

        self._window.append(_Counts(len(groups), repeated, totals))
        while _is_long_enough(self._window[1:]):
            del self._window[0]
        self._lowest = min(self._lowest, float(totals.nan_to_num(torch.inf).min()))
        self._highest = max(self._highest, float(totals.nan_to_num(-torch.inf).max()))

    def explanation(self) -> str | None:
        """The warning, if the window shows a collapse."""
        if not _is_long_enough(self._window):
            return None
        groups = sum(counts.groups for counts in self._window)
        repeated = sum(counts.repeated for counts in self._window)
        totals = torch.cat([counts.totals for counts in self._window])
        low_share = (totals < (self._lowest + self._highest) / 2).float().mean()
        if not groups or repeated < REPEATED_SHARE * groups or low_share < LOW_SHARE:
            return None
        return (
            f"The policy has stopped exploring: in {repeated} of the last {groups} groups all completions "
            f"were the same, while the mean reward is {totals.nanmean():.2f} of a possible {self._highest:g} or "
            "more. Such groups teach nothing. Start again with more prompts in each step "
            "(gradient_accumulation_steps), a lower learning_rate, or a higher temperature."
        )


def _is_long_enough(window: Sequence[_Counts]) -> bool:
    return len(window) >= MIN_ROLLOUTS and sum(len(counts.totals) for counts in window) >= MIN_GROUPS
