"""The signs of a run that does not learn. Each is explained once, and a healthy run shows none."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmm.engine.finite import NotFinite, not_finite
from fastmm.health.rewards import void_error
from fastmm.notices import logger
from fastmm.prompts.budget import Budget
from fastmm.prompts.prompt import Prompt

PATIENCE_STEPS, PATIENCE_GROUPS = 5, 32  # at the start, a sign must last for either
STALLED_STEPS, STALLED_GROUPS = 30, 100  # once rewards have varied, flat ones must last for both
COLLAPSE_STEPS, COLLAPSE_GROUPS = 10, 20  # a collapse must last for both
ALIKE, LOW = 0.8, 0.5  # it has at least these shares of groups that are one completion repeated, and of low rewards
IDLE_STEPS = 3  # steps that should have had a gradient, before a first one that is all zeros is a sign
EMPTY, CUT = 0.9, 0.5  # the shares of completions above which it is a sign
CROWDED = 0.9  # a prompt this close to its limit is the likely reason for empty completions
MISMATCH = {torch.float32: 0.02, torch.float16: 0.2, torch.bfloat16: 0.3}  # nats per token, on average


@dataclass(frozen=True)
class Generation:
    """One batch of completions, with their rewards."""

    step: int  # the optimizer step that they are for, from 1
    prompts: Sequence[Prompt]
    tokens: Sequence[Sequence[int]]
    texts: Sequence[str]  # for speech, only how long each is
    cut: Sequence[bool]  # stopped by the length limit
    rewards: Tensor  # (groups, rows in a group, functions), from all processes; NaN for None
    totals: Tensor  # (groups, rows in a group): their weighted sums


@dataclass(frozen=True)
class Run:
    reward_names: Sequence[str]
    budget: Budget
    masks_truncated: bool = False
    forces_length: bool = False  # min_new_tokens is the limit, so every completion is meant to reach it
    groups_per_epoch: int | None = None


@dataclass(frozen=True)
class _Groups:
    """What is remembered of one generation, to tell a collapse."""

    alike: list[bool]  # for each of this process's prompts, whether all its completions are the same
    totals: Tensor


def varies(rewards: Tensor) -> Tensor:
    """Whether the rewards along dimension 1 differ, leaving NaN aside."""
    return rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)


def _long_enough(window: Sequence[_Groups]) -> bool:
    return len(window) >= COLLAPSE_STEPS and sum(len(groups.totals) for groups in window) >= COLLAPSE_GROUPS


class Diagnosis:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._said: set[str] = set()
        self._first_step: int | None = None
        self._latest: Generation | None = None
        self._groups = self._rows = 0
        self._scored = torch.zeros(len(run.reward_names), dtype=torch.bool)
        self._flat: list[Tensor] = []  # the rewards since they last varied
        self._ever_varied = self._ever_moved = False
        self._idle_steps = 0
        self._window: list[_Groups] = []  # as few of the latest as would show a collapse
        self._lowest, self._highest = math.inf, -math.inf  # of all total rewards
        self._recent: list[tuple[int, int, int]] = []  # completions, empty ones and cut ones, for each generation

    def generated(self, generation: Generation) -> None:
        self._first_step = self._first_step or generation.step
        self._latest = generation
        self._groups += len(generation.rewards)
        self._rows += generation.totals.numel()
        self._scored |= ~generation.rewards.isnan().flatten(0, 1).all(0)
        void = [name for name, scored in zip(self._run.reward_names, self._scored, strict=True) if not scored]
        if not self._scored.any() or (void and self._groups >= (self._run.groups_per_epoch or torch.inf)):
            raise void_error(void, self._rows)

        if varies(generation.totals).any():
            self._flat, self._ever_varied = [], True
        elif "flat" not in self._said:
            self._flat.append(generation.rewards)
        counts = len(generation.texts), sum(not text.strip() for text in generation.texts), sum(generation.cut)
        self._recent = [*self._recent, counts][-PATIENCE_STEPS:]
        self._watch_for_collapse(generation)
        if self._groups >= PATIENCE_GROUPS:
            self.conclude()

    def stepped(self, step: int) -> None:
        if self._first_step is not None and step - self._first_step + 1 >= PATIENCE_STEPS:
            self.conclude()

    def conclude(self) -> None:
        """Explain what has shown so far."""
        if self._latest is None:
            return
        rows, empty, cut = map(sum, zip(*self._recent, strict=True))
        if empty > EMPTY * rows:
            self._say("empty", self._empty(self._latest, empty, rows))
        elif cut > CUT * rows and not self._run.forces_length:
            self._say("cut", self._cut(cut, rows))
        stalled = len(self._flat) >= STALLED_STEPS and sum(map(len, self._flat)) >= STALLED_GROUPS
        if self._flat and (stalled or not self._ever_varied) and empty <= EMPTY * rows:
            self._say("flat", self._flat_rewards(self._latest))
        for name, scored in zip(self._run.reward_names, self._scored, strict=True):
            if not scored:
                self._say(
                    f"void {name}",
                    f"The reward function '{name}' has returned None or NaN for all {self._rows} completions so far, "
                    "so it has no effect. Check that it applies to these rows.",
                )

    def differentiated(self, gradients: Mapping[str, Tensor | None], scaled: bool) -> None:
        """Before an optimizer step. `scaled`: the fp16 gradient scaler will skip an overflow by itself."""
        present = {name: grad for name, grad in gradients.items() if grad is not None}
        if not scaled and (names := not_finite(present)):
            raise NotFinite(
                f"The gradient of {names[0]} is NaN or infinite ({len(names)} of {len(present)} are), so this step was "
                "not applied. Lower learning_rate, and in float16 set fp16=True or load with dtype=torch.bfloat16."
            )
        self._ever_moved = self._ever_moved or any(grad.any() for grad in present.values())
        self._idle_steps += self._should_move()
        if not self._ever_moved and (not present or self._idle_steps >= IDLE_STEPS):
            modules = Counter(".".join(name.removeprefix("base_model.model.").split(".")[:2]) for name in gradients)
            listed = ", ".join(f"{module} ({count} tensors)" for module, count in modules.items()) or "nowhere"
            self._say(
                "no gradient",
                f"In this step no trainable weight got a gradient. The trainable weights are in: {listed}. "
                "If the rows do not use those modules, set finetune_language_layers=True or change target_modules.",
            )

    def compared(self, pairs: Sequence[tuple[float, float]], dtype: torch.dtype) -> None:
        """The log-probs of the same tokens under the same weights, from sampling and from the policy pass."""
        gap = torch.tensor([sampled - scored for sampled, scored in pairs]).abs().nan_to_num(0.0)
        if gap.numel() and gap.mean() > MISMATCH[dtype]:
            self._say(
                "mismatch",
                f"Sampling and training disagree about the same tokens by {gap.mean():.2f} nats on average, and by "
                f"{gap.max():.2f} at most, so the update is for a policy other than the one sampled. Check that a "
                "rollout_func or vLLM has the same prompt, media, temperature and weights; or try dtype=torch.float32.",
            )

    def _watch_for_collapse(self, generation: Generation) -> None:
        """A policy that has solved its task also repeats itself, but not with low rewards."""
        answers = defaultdict(list)
        for prompt, tokens, text in zip(generation.prompts, generation.tokens, generation.texts, strict=False):
            answers[prompt].append(tuple(tokens) if text.strip() else ())  # empty ones are a sign of their own
        alike = [len(group) > 1 and len(set(group)) == 1 and bool(group[0]) for group in answers.values()]
        self._window.append(_Groups(alike, generation.totals))
        self._lowest = min(self._lowest, float(generation.totals.nan_to_num(torch.inf).min()))
        self._highest = max(self._highest, float(generation.totals.nan_to_num(-torch.inf).max()))
        while _long_enough(self._window[1:]):
            del self._window[0]
        if not self._ever_varied or not _long_enough(self._window):
            return
        alike = [same for groups in self._window for same in groups.alike]
        totals = torch.cat([groups.totals for groups in self._window])
        low = (totals < (self._lowest + self._highest) / 2).float().mean()
        if alike and sum(alike) >= ALIKE * len(alike) and low >= LOW:
            self._say(
                "collapse",
                f"The policy has stopped exploring: in {sum(alike)} of the last {len(alike)} groups all completions "
                f"were the same, while the mean reward is {totals.nanmean():.2f} of a possible {self._highest:g} or "
                "more. Such groups teach nothing. Start again with more prompts in each step "
                "(gradient_accumulation_steps), a lower learning_rate, or a higher temperature.",
            )

    def _should_move(self) -> bool:
        """A gradient of 0 is right for equal rewards, equal completions, or completions that are all masked."""
        latest = self._latest
        if latest is None or (self._run.masks_truncated and any(latest.cut)):
            return False
        return bool(varies(latest.totals).any()) and len(set(latest.texts)) > len(set(latest.prompts))

    def _empty(self, generation: Generation, empty: int, rows: int) -> str:
        budget, prompt = self._run.budget, max(generation.prompts, key=len)
        found = f"{empty} of the last {rows} completions are empty, so there is nothing to learn from."
        if budget.context and len(prompt) >= CROWDED * (budget.context - budget.completion):
            largest = max(prompt.tokens, key=prompt.tokens.__getitem__)
            remedy = "Lower video_max_frames or video_max_pixels" if largest == "video" else f"Use less {largest}"
            return (
                f"{found} A prompt has {prompt.summary}, which all but fills the context of {budget.context}. {remedy}."
            )
        return (
            f"{found} The prompts are not too long: the longest has {prompt.summary}, in a context of "
            f"{budget.context}. The model ends at once, so the checkpoint or its chat template is likely broken. Try "
            "model.generate on one row, and check that the template ends by opening the assistant's turn."
        )

    def _cut(self, cut: int, rows: int) -> str:
        found = f"{cut} of the last {rows} completions were cut at max_completion_length={self._run.budget.completion}."
        if self._run.masks_truncated:
            left = f"only {rows - cut}" if cut < rows else "nothing"
            return f"{found} mask_truncated_completions=True leaves {left} to learn from. Raise the limit."
        return f"{found} The rewards are judging unfinished answers. Raise the limit, or ask for shorter ones."

    def _flat_rewards(self, generation: Generation) -> str:
        rewards, findings = torch.cat(self._flat), []
        for name, column in zip(self._run.reward_names, rewards.unbind(2), strict=True):
            values = column[~column.isnan()].unique()
            if len(values) == 1:
                findings.append(f"'{name}' always returns {float(values):g}")
            elif len(values):
                findings.append(
                    f"'{name}' "
                    + ("is cancelled by its weight" if varies(column).any() else "is constant within each group")
                )
        return (
            f"In each of the last {len(rewards)} groups every completion got the same reward, so the advantages, the "
            f"loss and the gradient are 0: {'; '.join(findings) or 'no function applies'}. One completion was "
            f"{generation.texts[0][:300]!r}. Check that the reward can read such a completion, give partial credit, or "
            "raise temperature or num_generations."
        )

    def _say(self, sign: str, message: str) -> None:
        if sign not in self._said:
            self._said.add(sign)
            logger.warning(message)
