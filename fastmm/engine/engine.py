"""The engine, which does two things: it generates completions, and it scores them.

Each runs on one of two paths:

- The **shared path** prefills a prompt once (`prefill.py`), and then runs only its completions: token by token to
  generate them (`generation/`), or whole to score them (`scoring/`). Prompts that begin alike share that beginning
  too (`beginnings.py`), and a conversation goes on from its last turn (`generation/prefixes.py`).
- The **transformers fallback** calls the model's own `generate` and `forward` on whole rows (`hf_fallback.py`). It is
  slower, and right for any model.

A comparison on first use chooses between them (`parity_check.py`).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from fastmm.engine.attention.backend import AttentionDispatcher
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.scheduler import Scheduler
from fastmm.engine.generation.sequence import StopChecker
from fastmm.engine.hf_fallback import forward_with_transformers, generate_with_transformers
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.parity_check import PathSelector
from fastmm.engine.phases import PREFILL, PhaseTracker
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.scoring.lm_head import batch_logprobs
from fastmm.engine.scoring.shared_forward import SharedForward
from fastmm.engine.types import Completion, Prefix, Scores, ScoringBatch
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import evaluating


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
        self._head_in_fp32 = head_in_fp32
        self._dispatcher = AttentionDispatcher(self.runner.structure)
        self._selector = PathSelector(self.runner, self._dispatcher, role)
        self.prefix_tree = PrefixTree(self.runner, self._dispatcher, self._selector.can_split)
        self.scheduler = Scheduler(self.runner, self._dispatcher, self.prefix_tree, self.phases)
        self._forward = SharedForward(self.runner, self._dispatcher, self.prefix_tree)
        self._peek_forward = SharedForward(self.runner, self._dispatcher, self.prefix_tree)

    def generate(
        self,
        prompts: Sequence[Prompt | Continuation],
        sampling: SamplingParams,
        tokenizer: PreTrainedTokenizerBase | None = None,
        train_next: bool = False,
        may_continue: bool = False,
    ) -> list[Completion]:
        """Sample one completion for each entry of `prompts`, in which the rows of a group stand together.

        With `train_next`, the first prompt is prefilled with its autograd graph, and the next policy pass over it
        reuses that prefill. With `may_continue`, what the rows have read is kept, and a `Continuation` in the next call
        reads only what is new. Call `reset_prefix_cache` before any weight changes.
        """
        if not prompts:
            return []
        turns = list(map(Continuation.of, prompts))
        sampling = replace(sampling, logprob_temperature=self._temperature)
        first = None
        with self.phases.running(PREFILL):
            if train_next:
                self._forward.ahead.clear()
                first = self._selector.check_while_prefilling(turns[0].prompt)
            if not self.can_continue(turns):
                turns = [Continuation(turn.whole, max_new_tokens=turn.max_new_tokens) for turn in turns]
                self._selector.check([turn.prompt for turn in turns])
        model = self.runner.structure.model

        if not self._generates_on_shared_path(sampling):
            with torch.no_grad(), evaluating(model):
                return generate_with_transformers(self.runner, turns, sampling, tokenizer)

        with self.phases.running(PREFILL):
            self.prefix_tree.find(turn.prompt for turn in turns)
            if train_next and not turns[0].tokens:
                self._forward.prefill_ahead(turns[0].prompt, first)
        del first  # its graph may have found no use
        with torch.no_grad(), evaluating(model):
            stop_checker = StopChecker(sampling, tokenizer)
            return self.scheduler.generate(turns, sampling, stop_checker, self.prefilled, may_continue)

    def can_continue(self, rows: Sequence[Continuation]) -> bool:
        """Say whether each row's own tokens and images can be read on top of its prompt's prefix."""
        self._selector.check([row.prompt for row in rows])
        example = next((row for row in rows if row.images), None)
        if self.path != "shared" or example is None:
            return self.path == "shared"
        segment = example.segment()
        text = segment.media_span(self.runner.structure.never_sampled).start
        return text > 0 and self._selector.can_split(segment, text)

    def end_conversations(self) -> None:
        """Drop what `generate` has kept for a next turn."""
        self.scheduler.prefix_cache.clear()

    def score(self, rows: ScoringBatch, keep: Collection[Prompt] = (), routers: bool = False) -> Scores:
        """Compute each completion token's log-prob and entropy, and with `routers` the router logits of the experts.

        The prompts in `keep` stay prefilled for a later call, which must come before any weight changes. Their share
        of this call's gradient arrives with the backward of the first call that does not keep them.
        """
        return self._score(self._forward, rows, keep, routers)

    @torch.no_grad()
    def score_no_grad(self, rows: ScoringBatch) -> Scores:
        """Score without gradients in the middle of a policy pass, and leave that pass's kept prompts alone."""
        return self._score(self._peek_forward, rows, keep=rows.prompts[-1:], routers=False)

    def reset_prefix_cache(self) -> None:
        """Drop every prefill that is still held."""
        self._forward.clear()
        self._peek_forward.clear()
        self.end_conversations()

    @property
    def path(self) -> str | None:
        """The path that runs: "shared" or "fallback", or None before first use."""
        return self._selector.path

    @property
    def prefilled(self) -> dict[Prompt, Prefix]:
        """The prefills that `generate` has left for the next policy pass."""
        return {prompt: opened.prefix for prompt, opened in self._forward.ahead.items()}

    @property
    def kept(self) -> Collection[Prompt]:
        """The prompts that `score` was told to keep, and their beginnings, whose backward is still to come."""
        return self._forward.kept

    @property
    def precision(self) -> torch.dtype:
        """The coarsest floating-point type that the model computes in, under the current autocast setting."""
        return self.runner.precision

    def _score(self, forward: SharedForward, rows: ScoringBatch, keep: Collection[Prompt], routers: bool) -> Scores:
        self._selector.check(rows.prompts)
        head = self._selector.head
        if head is not None:
            transform = replace(head.transform, temperature=self._temperature)
            head = replace(head, transform=transform, in_fp32=self._head_in_fp32)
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
        if rows.segments:  # they are made only for a model that can continue
            return True
        return self.path == "shared" and not any(prompt.media_in_completion for prompt in rows.prompts)

    def _require_finite(self, logprobs: torch.Tensor, rows: ScoringBatch) -> None:
        if not logprobs.isfinite().all():
            row = int(logprobs.isfinite().all(1).int().argmin())
            if row in rows.segments:
                raise bad_logits_error(self.runner, rows.segments[row])
            raise bad_logits_error(self.runner, rows.prompts[row], rows.tokens[row, : rows.lengths[row]])
