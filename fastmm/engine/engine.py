"""The engine, which does two things: it generates completions, and it scores them.

Each runs on one of two paths:

- The **shared path** prefills a prompt once (`prefill.py`), and then runs only its completions: token by token to
  generate them (`generation/`), or whole to score them (`scoring/`).
- The **transformers fallback** calls the model's own `generate` and `forward` on whole rows (`hf_fallback.py`). It is
  slower, and right for any model.

A comparison on first use chooses between them (`parity_check.py`).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from fastmm.engine.attention_backend import AttentionDispatcher
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.cuda_graph import CudaGraphRunner
from fastmm.engine.generation.sampler import Completion
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.scheduler import Scheduler
from fastmm.engine.hf_fallback import forward_with_transformers, generate_with_transformers
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.parity_check import PathSelector
from fastmm.engine.phases import PREFILL, PhaseTracker
from fastmm.engine.precision import precision
from fastmm.engine.prefill import Prefix, prefill
from fastmm.engine.scoring.batch import Scores, ScoringBatch
from fastmm.engine.scoring.lm_head import batch_logprobs
from fastmm.engine.scoring.shared_forward import SharedForward
from fastmm.models.structure import context_length
from fastmm.notices import warn_once
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import evaluating


class Engine:
    """Generates and scores completions with one model.

    `temperature` divides the logits of every log-prob that is reported. `role` names the model in notices.
    """

    def __init__(
        self, model: nn.Module, temperature: float = 1.0, head_in_fp32: bool = False, role: str = "policy"
    ) -> None:
        self.runner = ModelRunner(model)
        self.phases = PhaseTracker()
        self._temperature = temperature
        self._dispatcher = AttentionDispatcher(self.runner.structure)
        self._selector = PathSelector(self.runner, self._dispatcher, temperature, head_in_fp32, role)
        graphs = CudaGraphRunner.for_model(model)
        self.scheduler = Scheduler(self.runner, self._dispatcher, graphs, self.phases, temperature)
        self._forward = SharedForward(self.runner, self._dispatcher)
        self._peek_forward = SharedForward(self.runner, self._dispatcher)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        tokenizer: PreTrainedTokenizerBase | None = None,
        train_next: bool = False,
    ) -> list[Completion]:
        """Sample one completion for each entry of `prompts`, in which the rows of a group stand together.

        With `train_next`, the first prompt is prefilled with its autograd graph, and the next policy pass over it
        reuses that prefill. Call `forget` before any weight changes.
        """
        if not prompts:
            return []
        with self.phases.running(PREFILL):
            self._selector.check(prompts)
        sampling = self._within_context(sampling, prompts)
        model = self.runner.structure.model
        self.prefilled.clear()

        if not self._generates_on_shared_path(sampling):
            with torch.no_grad(), evaluating(model):
                return generate_with_transformers(self.runner, prompts, sampling, self._temperature, tokenizer)

        if train_next:
            with torch.enable_grad(), self.phases.running(PREFILL):
                self.prefilled[prompts[0]] = prefill(self.runner, self._dispatcher, prompts[0])
        with torch.no_grad(), evaluating(model):
            return self.scheduler.generate(prompts, sampling, self.prefilled)

    def score(self, rows: ScoringBatch, keep: Collection[Prompt] = (), routers: bool = False) -> Scores:
        """Compute each completion token's log-prob and entropy, and with `routers` the router logits of the experts.

        The prompts in `keep` stay prefilled for a later call, which must come before any weight changes. Their share
        of this call's gradient arrives with the backward of the first call that does not keep them.
        """
        return self._score(self._forward, rows, keep, routers)

    @torch.no_grad()
    def peek(self, rows: ScoringBatch) -> Scores:
        """Score without gradients in the middle of a policy pass, and leave that pass's kept prompts alone."""
        return self._score(self._peek_forward, rows, keep=rows.prompts[-1:], routers=False)

    def forget(self) -> None:
        """Drop every prefill that is still held."""
        self._forward.clear()
        self._peek_forward.clear()

    @property
    def path(self) -> str | None:
        """The path that runs: "shared" or "fallback", or None before first use."""
        return self._selector.path

    @property
    def prefilled(self) -> dict[Prompt, Prefix]:
        """The prefills that `generate` has left for the next policy pass."""
        return self._forward.from_generation

    @property
    def kept(self) -> Collection[Prompt]:
        """The prompts that `score` was told to keep, and whose backward is still to come."""
        return self._forward.kept

    @property
    def precision(self) -> torch.dtype:
        """The coarsest floating-point type that the model computes in, under the current autocast setting."""
        return precision(self.runner)

    def _score(self, forward: SharedForward, rows: ScoringBatch, keep: Collection[Prompt], routers: bool) -> Scores:
        self._selector.check(rows.prompts)
        head = self._selector.head
        if self._scores_on_shared_path(rows):
            states = forward.run(rows, keep, routers)
        else:
            states = forward_with_transformers(self.runner, rows, routers, as_logits=head is None)

        logprobs, entropy = batch_logprobs(head, states, rows, self._temperature)
        self._require_finite(logprobs, rows)
        logprobs = forward.release_unused(keep, logprobs)
        return Scores(logprobs, entropy, states.router_logits(logprobs.device))

    def _generates_on_shared_path(self, sampling: SamplingParams) -> bool:
        if self.path == "shared" and sampling.other:
            warn_once(f"Sampling runs through transformers' slower generate, because of {sorted(sampling.other)}.")
            return False
        return self.path == "shared"

    def _scores_on_shared_path(self, rows: ScoringBatch) -> bool:
        if self.path == "shared" and any(prompt.media_in_completion for prompt in rows.prompts):
            warn_once(
                "A tool returned an image, so rows in such a micro-batch are scored by the transformers fallback."
            )
            return False
        return self.path == "shared"

    def _within_context(self, sampling: SamplingParams, prompts: Sequence[Prompt]) -> SamplingParams:
        """Lower `max_new_tokens` so that no row outgrows the model's context."""
        context = context_length(self.runner.structure.base.config)
        if not context:
            return sampling
        remaining = max(1, context - max(map(len, prompts)))
        return replace(sampling, max_new_tokens=min(remaining, sampling.max_new_tokens or remaining))

    def _require_finite(self, logprobs: torch.Tensor, rows: ScoringBatch) -> None:
        if not logprobs.isfinite().all():
            row = int(logprobs.isfinite().all(1).int().argmin())
            raise bad_logits_error(self.runner, rows.prompts[row], rows.tokens[row, : rows.lengths[row]])
