"""The engine, which does two things: it generates completions, and it scores them.

Each runs on one of two paths:

- The **shared path** prefills a prompt once (`prefill/`), and then runs only its completions: token by token to
  generate them (`generation/`), or whole to score them (`scoring/`). Prompts with a shared prefix read that once too
  (`prefill/prefix_tree.py`), and a conversation goes on from its last turn (`generation/prefix_cache.py`).
- The **transformers fallback** calls the model's own `generate` and `forward` on whole rows (`hf_fallback.py`). It is
  slower, and right for any model.

A comparison on first use chooses between them (`parity_check.py`). The engine's one client is `fastmm.Policy`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.scheduler import Scheduler
from fastmm.engine.generation.sequence import StopChecker
from fastmm.engine.hf_fallback import forward_with_transformers, generate_with_transformers
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.parity_check import PathSelector
from fastmm.engine.prefill.encoder_cache import EncoderCache
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.scoring.lm_head import batch_scores
from fastmm.engine.scoring.shared_forward import SharedForward
from fastmm.engine.types import BatchStates, Completion, Prefix, Scores, ScoringBatch
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils.logging import warn_once
from fastmm.utils.phases import PREFILL, PhaseTracker
from fastmm.utils.scoped import evaluating, override_attr, override_attrs


class Engine:
    """Generates and scores completions with one model, which `role` names in notices."""

    def __init__(self, model: nn.Module, role: str = "policy", phases: PhaseTracker | None = None) -> None:
        self.runner = ModelRunner(model)
        self.phases = phases or PhaseTracker()
        self._selector = PathSelector(self.runner, role)
        self.prefix_tree = PrefixTree(self.runner, self._selector.can_split, self._selector.can_pack)
        self.scheduler = Scheduler(self.runner, self.prefix_tree, self.phases)
        self._forward = SharedForward(self.runner, self.prefix_tree, defers_backward=True)
        self._no_grad_forward = SharedForward(self.runner, self.prefix_tree)
        self._no_grad_encoder_cache = EncoderCache(self.runner.structure, includes_trainable=True)

    @property
    def path(self) -> str | None:
        """The path that runs: "shared" or "fallback", or None before first use."""
        return self._selector.path

    def announce(self, role: str) -> None:
        """Name the model by `role` from now on, and tell the user the path, now or as soon as it is chosen."""
        self._selector.announce(role)

    def use_fallback(self, reason: str) -> None:
        """Run on the transformers fallback from now on, with no parity check, and tell the user the `reason`."""
        if self.path != "fallback":
            self._selector.choose_fallback(reason)

    # Generation

    def generate(
        self,
        prompts: Sequence[Prompt | Continuation],
        sampling: SamplingParams,
        tokenizer: PreTrainedTokenizerBase | None = None,
        train_next: int = 0,
        may_continue: bool = False,
        microbatch_size: int = 1,
    ) -> list[Completion]:
        """Sample one completion for each entry of `prompts`, in which the rows of a group stand together.

        The first `train_next` prompts are prefilled with their autograd graphs, and the next policy pass over them
        reuses those prefills, `microbatch_size` rows at a time. With `may_continue`, what the rows have read is kept,
        and a `Continuation` in the next call reads only what is new. Call `reset_prefix_cache` before any weight
        changes.
        """
        if not prompts:
            return []
        turns = list(map(Continuation.of, prompts))
        model = self.runner.structure.model
        with self.phases.running(PREFILL):
            if train_next:
                self._forward.ahead.clear()
            first = None
            if train_next or not torch.is_grad_enabled():  # then the first-use check's prefill can serve this call
                with torch.set_grad_enabled(train_next > 0), nullcontext() if train_next else evaluating(model):
                    first = self._selector.check_while_prefilling(turns[0].prompt)
            prefilled = {} if first is None or train_next else {turns[0].prompt: first}
            if not self.can_continue(turns):
                turns = [Continuation(turn.whole, max_new_tokens=turn.max_new_tokens) for turn in turns]
                self._selector.check([turn.prompt for turn in turns])

        if self.path != "shared" or sampling.other:
            if self.path == "shared":
                warn_once(f"Sampling runs through transformers' slower generate, because of {sorted(sampling.other)}.")
            with torch.no_grad(), evaluating(model):
                return generate_with_transformers(self.runner, turns, sampling, tokenizer, self.scheduler.on_tokens)

        with self.phases.running(PREFILL):
            self.prefix_tree.find(turn.prompt for turn in turns)
            if train_next and not turns[0].tokens:
                group_sizes = Counter(turn.prompt for turn in turns)
                in_order = self.prefix_tree.in_order(group_sizes)[:train_next]
                self._forward.prefill_ahead(_by_microbatch(in_order, group_sizes, microbatch_size), first)
        del first  # its graph may have found no use
        with torch.no_grad(), evaluating(model):
            stop_checker = StopChecker(sampling, tokenizer)
            return self.scheduler.generate(turns, sampling, stop_checker, prefilled | self.prefilled, may_continue)

    def can_continue(self, rows: Sequence[Continuation]) -> bool:
        """Whether each row's own tokens and images can be read on top of its prompt's prefix."""
        self._selector.check([row.prompt for row in rows])
        example = next((row for row in rows if row.images), None)
        if self.path != "shared" or example is None:
            return self.path == "shared"
        segment = example.segment()
        text = segment.media_span(self.runner.structure.never_sampled).start
        return text > 0 and self._selector.can_split(segment, text)

    def reporting_to(
        self, on_prompt_read: Callable[[], object], on_row_end: Callable[[], object]
    ) -> AbstractContextManager[None]:
        """Within the block, `generate` calls these as it goes. The fallback calls neither."""
        callbacks = {"on_prompt_read": on_prompt_read, "on_row_end": on_row_end}
        return override_attrs((self.scheduler, name, callback) for name, callback in callbacks.items())

    def streaming_to(self, on_tokens: Callable[[list[int]], object]) -> AbstractContextManager[None]:
        """Within the block, `generate` calls this with a row's tokens so far, each time that it gains one."""
        return override_attrs([(self.scheduler, "on_tokens", on_tokens)])

    # Scoring

    def score(self, rows: ScoringBatch, keep: Collection[Prompt] = ()) -> Scores:
        """Compute each completion token's log-prob and entropy, in one micro-batch of a policy pass.

        The prompts in `keep` stay prefilled for a later call, which must come before any weight changes. Their share
        of this call's gradient arrives with the backward of the first call that does not keep them.
        """
        return self._score(self._forward, rows, keep)

    @torch.no_grad()
    def score_no_grad(self, rows: ScoringBatch) -> Scores:
        """Score without gradients in the middle of a policy pass, and leave that pass's kept prompts alone."""
        return self._score(self._no_grad_forward, rows, keep=rows.prompts[-1:])

    def prefill(self, rows: ScoringBatch, keep: Collection[Prompt]) -> None:
        """Prefill the rows' prompts now, for a `score` with the same `keep`. `score_alone` may borrow them."""
        self._selector.check(rows.prompts)
        if self._is_shared(rows):
            self._forward.prefill(rows.prompts, keep, rows.with_aux_loss)

    def score_alone(self, rows: ScoringBatch, chunk_size: int, borrows: bool = False) -> Scores:
        """Score rows a chunk at a time, and leave no prefill behind.

        Only a pass that `borrows`, which has no gradients and the policy's weights, uses the policy pass's prefills.
        """
        self.prefix_tree.find(rows.prompts)
        forward = SharedForward(self.runner, self.prefix_tree)
        if borrows:
            forward.adopt(self._forward.prefixes)
        chunks = []
        for start in range(0, len(rows), chunk_size):
            end = start + chunk_size
            next_prompt = rows.prompts[end : end + 1]  # its group may straddle the two chunks
            chunks.append(self._score(forward, rows[start:end], keep=next_prompt))
        return Scores.joined(chunks)

    def hidden_states(self, rows: ScoringBatch, keep: Collection[Prompt] | None = None) -> Tensor:
        """Compute the `(tokens, width)` states that predict the rows' tokens.

        With `keep`, this is a micro-batch of a policy pass, as in `score`. Without, the call stands alone.
        """
        self.prefix_tree.find(rows.prompts)
        self._selector.check(rows.prompts)
        forward = SharedForward(self.runner, self.prefix_tree) if keep is None else self._forward
        pieces = self._states(forward, rows, keep or (), as_logits=False).predicting
        head = self.runner.structure.head
        states = torch.cat(pieces) if pieces else torch.empty(0, head.in_features, device=rows.tokens.device)
        return states if keep is None else forward.release_unused(keep, states)

    def prompts_to_keep(self, prompts: Sequence[Prompt], upcoming: Sequence[Prompt]) -> list[Prompt]:
        """The prompts and shared prefixes that are prefilled once `prompts` are scored, and that `upcoming` ones need.

        With each group's rows together, that is at most one prompt with its shared prefixes. It is never more than a
        micro-batch has rows, which is how many prompts a plain forward would hold.
        """
        self.prefix_tree.find([*prompts, *upcoming])
        ancestors = self.prefix_tree.ancestors
        available = {*self.kept, *(node for prompt in prompts for node in ancestors(prompt))}
        needed = [node for prompt in upcoming for node in ancestors(prompt) if node in available]
        return list(dict.fromkeys(needed))[: len(prompts)]

    # What is held between calls

    @property
    def prefilled(self) -> dict[Prompt, Prefix]:
        """The prefills that `generate` has left for the next policy pass."""
        return {prompt: opened.prefix for prompt, opened in self._forward.ahead.items()}

    @property
    def kept(self) -> Collection[Prompt]:
        """The prompts that `score` was told to keep, and their shared prefixes, whose backward is still to come."""
        return self._forward.kept

    @contextmanager
    def caching_any_encoder(self) -> Iterator[None]:
        """For a block without gradients: cache even an encoder that trains, for as long as its weights are the same."""
        cache = self.runner.encoder_cache
        if not cache.is_active:
            cache = self._no_grad_encoder_cache
            cache.refresh()
        with override_attr(self.runner, "encoder_cache", cache):
            yield

    def drop_prompts(self, prompts: Sequence[Prompt]) -> None:
        """Take prompts out of the prefix tree, and free their encoder outputs. The host's cache keeps its copies."""
        for prompt in set(prompts):
            for node in self.prefix_tree.ancestors(prompt):
                node.encoded.clear()
            self.prefix_tree.remove(prompt)

    def end_conversations(self) -> None:
        """Drop what `generate` has kept for a next turn."""
        self.scheduler.prefix_cache.clear()

    def reset_prefix_cache(self) -> None:
        """Drop every prefill that is still held."""
        self._forward.clear()
        self._no_grad_forward.clear()
        self.end_conversations()

    def reset_encoder_cache(self) -> None:
        self.runner.encoder_cache.clear()
        self._no_grad_encoder_cache.clear()

    def _score(self, forward: SharedForward, rows: ScoringBatch, keep: Collection[Prompt]) -> Scores:
        self._selector.check(rows.prompts)
        head = self._selector.head
        states = self._states(forward, rows, keep, as_logits=head is None)
        scores = batch_scores(head, states, rows)
        self._require_finite(scores.logprobs, rows)
        logprobs = forward.release_unused(keep, scores.logprobs)
        aux_loss = self._aux_loss(states, logprobs.device) if rows.with_aux_loss else None
        return replace(scores, logprobs=logprobs, aux_loss=aux_loss)

    def _is_shared(self, rows: ScoringBatch) -> bool:
        return self.path == "shared" and not any(prompt.media_in_completion for prompt in rows.prompts)

    def _states(
        self, forward: SharedForward, rows: ScoringBatch, keep: Collection[Prompt], as_logits: bool
    ) -> BatchStates:
        if self._is_shared(rows) or rows.segments:  # segments are made only for a model that can continue
            return forward.run(rows, keep)
        return forward_with_transformers(self.runner, rows, as_logits)

    def _aux_loss(self, states: BatchStates, device: torch.device) -> Tensor:
        """The experts' load-balancing loss over each row's prompt and completion, as if every row had run whole."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        by_layer = zip(*states.routers, strict=True)
        routers = tuple(torch.cat([piece.to(device) for piece in pieces]) for pieces in by_layer)
        if not routers:
            return torch.zeros((), device=device)
        experts_per_token = self.runner.structure.text_config.num_experts_per_tok
        return load_balancing_loss_func(routers, routers[0].shape[1], experts_per_token).to(device)

    def _require_finite(self, logprobs: Tensor, rows: ScoringBatch) -> None:
        if not logprobs.isfinite().all():
            row = int(logprobs.isfinite().all(1).int().argmin())
            if row in rows.segments:
                raise bad_logits_error(self.runner, rows.segments[row])
            raise bad_logits_error(self.runner, rows.prompts[row], rows.tokens[row, rows.completion_span(row)])


def _by_microbatch(prompts: Sequence[Prompt], group_sizes: Counter[Prompt], size: int) -> list[list[Prompt]]:
    """Gather the prompts whose rows all fall in the same micro-batch. One whose rows do not stands alone."""
    ends = dict(zip(prompts, accumulate(group_sizes[prompt] for prompt in prompts), strict=True))

    def first_and_last(prompt: Prompt) -> tuple[int, int]:
        return (ends[prompt] - group_sizes[prompt]) // size, (ends[prompt] - 1) // size

    return [list(together) for _, together in groupby(prompts, first_and_last)]
