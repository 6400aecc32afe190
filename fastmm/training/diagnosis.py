"""The signs of a run that does not learn. Each is explained once, and a healthy run shows none.

`Diagnosis` only observes. Training reads nothing from it, so `diagnose=False` changes no update.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastmm.prompts.budget import Budget
from fastmm.prompts.prompt import Prompt
from fastmm.rewards.calling import varies
from fastmm.training.collapse import CollapseDetector
from fastmm.utils.logging import logger

PATIENCE_STEPS, PATIENCE_GROUPS = 5, 32  # at the start, a sign must last for either
STALLED_STEPS, STALLED_GROUPS = 30, 100  # once rewards have varied, zero-variance groups must last for both
FLAT_GROUPS, FLAT_SHARE = 64, 0.6  # if this share of the latest groups have zero variance, resampling would pay
ZERO_GRADIENT_STEPS = 3  # this many first steps that should have had a gradient, and had none, are a sign
FAILED_CALLS, LATER_FAILED_CALLS = 4, 100  # of one tool in a row: from its first call, or after it has worked
EMPTY_SHARE, TRUNCATED_SHARE = 0.9, 0.5  # of the completions, above which it is a sign
FULL_CONTEXT_SHARE = 0.9  # a prompt this close to its limit is the likely reason for empty completions
MAX_LOGPROB_GAP = {torch.float32: 0.02, torch.float16: 0.2, torch.bfloat16: 0.3}  # nats per token, on average


@dataclass(frozen=True)
class ObservedRollout:
    """One batch of completions, with their rewards."""

    step: int  # the optimizer step that they are for, from 1
    prompts: Sequence[Prompt]
    tokens: Sequence[Sequence[int]]
    texts: Sequence[str]  # for speech, only how long each is
    truncated: Sequence[bool]  # stopped by the length limit
    rewards: Tensor  # (groups, rows in a group, functions), from all processes; NaN for None
    totals: Tensor  # (groups, rows in a group): their weighted sums


@dataclass(frozen=True)
class RunSettings:
    """The settings of a run that decide what counts as a sign."""

    reward_names: Sequence[str]
    budget: Budget
    masks_truncated: bool = False
    forces_length: bool = False  # min_new_tokens is the limit, so every completion is meant to reach it
    resamples: bool = False


@dataclass(frozen=True)
class _Summary:
    """The counts of one rollout. They hold no prompt, so that no media stay in memory for its sake."""

    completions: int
    empty: int
    truncated: int
    expects_gradient: bool
    first_text: str
    why_empty: str  # the likely cause, should the completions be empty


class Diagnosis:
    """Watches each rollout, policy pass and optimizer step, and warns when a sign has lasted long enough."""

    def __init__(self, run: RunSettings) -> None:
        self._run = run
        self.messages: list[str] = []
        self.steps: list[int] = []  # at which each message was given
        self._step = 0
        self._warned: set[str] = set()
        self._is_flat: deque[bool] = deque(maxlen=FLAT_GROUPS)
        self._first_step: int | None = None
        self._recent: deque[_Summary] = deque(maxlen=PATIENCE_STEPS)
        self._groups = 0
        self._completions = 0
        self._silent_functions = list(range(len(run.reward_names)))  # that have returned only None or NaN
        self._zero_variance_rewards: list[Tensor] = []  # of each rollout since a group last varied
        self._rewards_ever_varied = False
        self._gradient_ever_nonzero = False
        self._steps_expecting_gradient = 0
        self._collapse = CollapseDetector()
        self._tool_errors: dict[str, list[str]] = {}  # of each tool, since it last worked
        self._tools_that_worked: set[str] = set()

    def on_tool_call(self, tool: str, error: str | None) -> None:
        """Take in one call of a tool, with its error message if it failed."""
        if error is None:
            self._tools_that_worked.add(tool)
            self._tool_errors.pop(tool, None)
        elif f"failing {tool}" not in self._warned:
            self._tool_errors.setdefault(tool, []).append(error)

    def on_rollout(self, rollout: ObservedRollout) -> None:
        """Take in one batch of completions with their rewards."""
        self._step = rollout.step
        self._first_step = self._first_step or rollout.step
        self._groups += len(rollout.rewards)
        self._completions += rollout.totals.numel()
        is_varied = varies(rollout.totals)  # for each group
        self._recent.append(self._summarize(rollout, rewards_differ=bool(is_varied.any())))
        is_silent = rollout.rewards.isnan().flatten(0, 1).all(0)
        self._silent_functions = [index for index in self._silent_functions if is_silent[index]]

        if is_varied.any():
            self._zero_variance_rewards = []
            self._rewards_ever_varied = True
        elif "zero variance" not in self._warned:
            self._zero_variance_rewards.append(rollout.rewards)
        self._is_flat.extend((~is_varied).tolist())
        self._collapse.add(rollout.prompts, rollout.tokens, rollout.texts, rollout.totals)
        if self._rewards_ever_varied:
            self._warn("collapse", self._collapse.explanation())
            self._warn("flat groups", self._suggest_resampling())
        if self._groups >= PATIENCE_GROUPS:
            self.conclude()

    def on_step_end(self, step: int) -> None:
        """Note that this optimizer step has ended."""
        self._step = step
        if self._first_step is not None and step - self._first_step + 1 >= PATIENCE_STEPS:
            self.conclude()

    def conclude(self) -> None:
        """Warn of each sign that has shown so far."""
        if not self._recent:
            return
        completions = sum(summary.completions for summary in self._recent)
        empty = sum(summary.empty for summary in self._recent)
        truncated = sum(summary.truncated for summary in self._recent)
        if empty > EMPTY_SHARE * completions:
            found = f"{empty} of the last {completions} completions are empty, so there is nothing to learn from."
            self._warn("empty", f"{found} {self._recent[-1].why_empty}")
        else:
            if truncated > TRUNCATED_SHARE * completions and not self._run.forces_length:
                self._warn("truncated", self._explain_truncated(truncated, completions))
            if self._is_stalled() and len(self._silent_functions) < len(self._run.reward_names):
                self._warn("zero variance", self._explain_zero_variance())
        for tool, errors in self._tool_errors.items():
            if len(errors) >= (LATER_FAILED_CALLS if tool in self._tools_that_worked else FAILED_CALLS):
                self._warn(f"failing {tool}", _explain_failing_tool(tool, errors))
        for index in self._silent_functions:
            name = self._run.reward_names[index]
            self._warn(
                f"no rewards from {name}",
                f"The reward function '{name}' has returned None or NaN for all {self._completions} completions so "
                "far, so it has no effect. Check that it applies to these rows.",
            )

    def on_gradients(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Take in the gradients before an optimizer step."""
        present = [grad for grad in gradients.values() if grad is not None]
        if self._gradient_ever_nonzero or any(grad.any() for grad in present):
            self._gradient_ever_nonzero = True
            return
        if self._recent and self._recent[-1].expects_gradient:
            self._steps_expecting_gradient += 1
        if not present or self._steps_expecting_gradient >= ZERO_GRADIENT_STEPS:
            self._warn("no gradient", _explain_no_gradient(list(gradients)))

    def on_logprobs(self, pairs: Sequence[tuple[float, float]], dtype: torch.dtype) -> None:
        """Check the log-probs of the same tokens under the same weights, from sampling and from the policy pass."""
        if not pairs:
            return
        sampled, scored = torch.tensor(pairs).unbind(1)
        gap = (sampled - scored).abs().nan_to_num(0.0)
        if gap.mean() > MAX_LOGPROB_GAP[dtype]:
            self._warn(
                "mismatch",
                f"Sampling and training disagree about the same tokens by {gap.mean():.2f} nats on average, and by "
                f"{gap.max():.2f} at most, so the update is for a policy other than the one sampled. Check that a "
                "rollout_func or vLLM has the same prompt, media, temperature and weights; or try dtype=torch.float32.",
            )

    def _summarize(self, rollout: ObservedRollout, rewards_differ: bool) -> _Summary:
        # A gradient of 0 is right for equal rewards, for equal completions, and for completions that are masked.
        texts_differ = len(set(rollout.texts)) > len(set(rollout.prompts))
        masked = self._run.masks_truncated and any(rollout.truncated)
        longest = max(rollout.prompts, key=len, default=Prompt(torch.empty(0)))
        return _Summary(
            completions=len(rollout.texts),
            empty=sum(not text.strip() for text in rollout.texts),
            truncated=sum(rollout.truncated),
            expects_gradient=rewards_differ and texts_differ and not masked,
            first_text=rollout.texts[0],
            why_empty=self._explain_empty(longest),
        )

    def _is_stalled(self) -> bool:
        """Whether every group has had zero variance: since the start, or else for a long time."""
        rollouts = self._zero_variance_rewards
        if not self._rewards_ever_varied:
            return bool(rollouts)
        return len(rollouts) >= STALLED_STEPS and sum(map(len, rollouts)) >= STALLED_GROUPS

    def _explain_empty(self, longest: Prompt) -> str:
        budget, tokens, prompt = self._run.budget, longest.tokens, longest.summary
        if tokens and budget.context and len(longest) >= FULL_CONTEXT_SHARE * (budget.context - budget.completion):
            largest = max(tokens, key=tokens.__getitem__)
            remedy = "Lower video_max_frames or video_max_pixels" if largest == "video" else f"Use less {largest}"
            return f"A prompt has {prompt}, which all but fills the context of {budget.context}. {remedy}."
        return (
            f"The prompts are not too long: the longest has {prompt}, in a context of "
            f"{budget.context}. The model ends at once, so the checkpoint or its chat template is likely broken. Try "
            "model.generate on one row, and check that the template ends by opening the assistant's turn."
        )

    def _explain_truncated(self, truncated: int, completions: int) -> str:
        limit = self._run.budget.completion
        found = f"{truncated} of the last {completions} completions were cut at max_completion_length={limit}."
        if not self._run.masks_truncated:
            return f"{found} The rewards are judging unfinished answers. Raise the limit, or ask for shorter ones."
        left = f"only {completions - truncated}" if truncated < completions else "nothing"
        return f"{found} mask_truncated_completions=True leaves {left} to learn from. Raise the limit."

    def _suggest_resampling(self) -> str | None:
        flat = sum(self._is_flat)
        if self._run.resamples or len(self._is_flat) < FLAT_GROUPS or not FLAT_SHARE <= flat / FLAT_GROUPS < 1:
            return None
        return (
            f"In {flat} of the last {FLAT_GROUPS} groups every completion got the same reward, so those taught "
            "nothing. dynamic_sample=True replaces such groups with ones from further rows."
        )

    def _explain_zero_variance(self) -> str:
        rewards = torch.cat(self._zero_variance_rewards)
        findings = []
        for name, of_function in zip(self._run.reward_names, rewards.unbind(2), strict=True):
            values = of_function[~of_function.isnan()].unique()
            if len(values) == 1:
                findings.append(f"'{name}' always returns {float(values):g}")
            elif varies(of_function).any():
                findings.append(f"'{name}' is cancelled by its weight")
            elif len(values):
                findings.append(f"'{name}' is constant within each group")
        return (
            f"In each of the last {len(rewards)} groups every completion got the same reward, so the advantages, the "
            f"loss and the gradient are 0: {'; '.join(findings) or 'no function applies'}. One completion was "
            f"{self._recent[-1].first_text[:300]!r}. Check that the reward can read such a completion, give partial "
            "credit, or raise temperature or num_generations."
        )

    def _warn(self, sign: str, message: str | None) -> None:
        """Warn once in this run for each sign."""
        if message and sign not in self._warned:
            self._warned.add(sign)
            self.messages.append(message)
            self.steps.append(self._step)
            logger.warning(message, extra={"topic": sign})


def _explain_failing_tool(tool: str, errors: Sequence[str]) -> str:
    commonest = Counter(errors).most_common(1)[0][0]
    return (
        f"The tool '{tool}' has failed on each of its last {len(errors)} calls, so the model is shown only errors, "
        f"most often {commonest[:300]!r}. Call it yourself on one row, or describe its arguments in its docstring."
    )


def _explain_no_gradient(trainable_names: Sequence[str]) -> str:
    paths = [name.removeprefix("base_model.model.").split(".") for name in trainable_names]
    modules = Counter(".".join(path[:2]) for path in paths)
    listed = ", ".join(f"{module} ({count} tensors)" for module, count in modules.items()) or "nowhere"
    return (
        f"In this step no trainable weight got a gradient. The trainable weights are in: {listed}. "
        "If the rows do not use those modules, set finetune_language_layers=True or change target_modules."
    )
