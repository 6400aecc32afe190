"""One interface over two paths.

The **shared path** reads a prompt once (`prefix`), and then runs only the completions: token by token to sample them
(`rollout`, `wave`, `decoding`), or whole to score them (`continuation`, `deferred`). The **plain path** calls the
model's own `generate` (`plain`) and `forward` on whole rows. It is slower, and right for any model. `check` chooses.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastmm.engine.attention_backend import AttentionDispatcher
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.cuda_graph import CudaGraphRunner, recorder_for
from fastmm.engine.generation.sampler import Completion
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.scheduler import Scheduler
from fastmm.engine.hf_fallback import generate_with_transformers
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.parity_check import obstacle
from fastmm.engine.phases import PREFILL, PhaseTracker
from fastmm.engine.prefill import Prefix, prefill
from fastmm.engine.scoring.lm_head import LMHead, logprobs_from_logits, precision
from fastmm.engine.scoring.packed_forward import continue_prefixes
from fastmm.engine.scoring.prefix_grad import OpenPrefix
from fastmm.models.structure import context_length
from fastmm.notices import logger, warn_once
from fastmm.prompts.prompt import Prompt
from fastmm.scoped import evaluating, override_attr


@dataclass(frozen=True)
class ScoringBatch:
    """Completions to score."""

    prompts: Sequence[Prompt]  # one for each row
    tokens: Tensor  # (rows, columns), padded on the right
    lengths: Sequence[int]  # 0 for a row that is masked out, which is then not computed
    candidates: Tensor | None = None  # (rows, columns, k): normalise over these ids alone, as vLLM did
    frames: Tensor | None = None  # (rows, columns, codes): what is fed in place of `tokens`, to a model that has frames

    def __getitem__(self, span: slice) -> "ScoringBatch":
        return ScoringBatch(*(None if part is None else part[span] for part in vars(self).values()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Scores:
    logprobs: Tensor  # (rows, columns), 0 on padding
    entropy: Tensor
    routers: tuple[Tensor, ...]  # (tokens, experts) for each mixture-of-experts layer: all rows' prompts and tokens


@dataclass(frozen=True)
class _States:
    predicting: list[Tensor]  # (tokens, width) in pieces, with an entry for each token of each row in turn
    routers: list[tuple[Tensor, ...]]  # pieces of `Scores.routers`


class Engine:
    def __init__(self, model: Any, temperature: float = 1.0, head_in_fp32: bool = False, role: str = "policy") -> None:
        self.runner = ModelRunner(model)
        self.path: str | None = None  # "shared" or "fallback", from first use on
        self.prefilled: dict[Prompt, Prefix] = {}  # from sampling, for the policy pass
        self._dispatcher = AttentionDispatcher(self.runner)
        self.phases = PhaseTracker()
        self.scheduler = Scheduler(
            self.runner, self._dispatcher, CudaGraphRunner(recorder_for(model)), self.phases, temperature
        )
        self._temperature, self._head_in_fp32, self._role = temperature, head_in_fp32, role
        self._checked: set[frozenset[str]] = set()
        self._open: dict[Prompt, OpenPrefix] = {}
        self._peeked: dict[Prompt, OpenPrefix] = {}

    def generate(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, tokenizer: Any = None, train_next: bool = False
    ) -> list[Completion]:
        """One completion for each entry of `prompts`, in which the rows of a group stand together.

        With `train_next`, the first prompt is read with its graph, and the next policy pass over it does not read it
        again. Call `forget` before any weight changes.
        """
        if not prompts:
            return []
        with self.phases.running(PREFILL):
            self._admit(prompts)
        if context := context_length(self.runner.structure.base.config):
            room = max(1, context - max(map(len, prompts)))
            sampling = replace(sampling, max_new_tokens=min(room, sampling.max_new_tokens or room))
        self.prefilled = {}
        if train_next and self.path == "shared" and not sampling.other:
            with torch.enable_grad(), self.phases.running(PREFILL):
                self.prefilled = {prompts[0]: prefill(self.runner, self._dispatcher, prompts[0])}
        with torch.no_grad(), evaluating(self.runner.structure.model):
            if self.path == "shared" and not sampling.other:
                return self.scheduler.sample(prompts, sampling, self.prefilled)
            if self.path == "shared":
                warn_once(f"Sampling runs through transformers' slower generate, because of {sorted(sampling.other)}.")
            return generate_with_transformers(self.runner, prompts, sampling, self._temperature, tokenizer)

    def score(self, rows: ScoringBatch, keep: Collection[Prompt] = (), routers: bool = False) -> Scores:
        """Log-probs and entropies.

        The prompts in `keep` stay read for a later call, which must come before any weight changes. Their share of
        this call's gradient arrives with the backward of the first call that does not keep them.
        """
        self._admit(rows.prompts)
        shareable = self.path == "shared" and not any(prompt.media_in_completion for prompt in rows.prompts)
        if self.path == "shared" and not shareable:
            warn_once(
                "A tool returned an image, so rows in such a micro-batch are scored by the transformers fallback."
            )
        states = self._shared(rows, keep, routers) if shareable else self._plain(rows, routers)

        real = torch.arange(rows.tokens.shape[1]) < torch.tensor(rows.lengths)[:, None]
        where = real.nonzero(as_tuple=True)
        logprobs = entropy = torch.zeros(real.shape, device=rows.tokens.device)
        if real.any():
            values = self._values(torch.cat(states.predicting), rows, where)
            logprobs, entropy = (logprobs.to(x.dtype).index_put(where, x.to(logprobs.device)) for x in values)

        if not logprobs.isfinite().all():
            row = int(logprobs.isfinite().all(1).int().argmin())
            raise bad_logits_error(self.runner, rows.prompts[row], rows.tokens[row, : rows.lengths[row]])
        for prompt in [prompt for prompt in self._open if prompt not in keep]:  # kept earlier, and not used here
            logprobs = logprobs + 0 * self._open.pop(prompt).settle().hidden[0, 0].to(logprobs.device)
        layers = zip(*states.routers, strict=True)
        gates = tuple(torch.cat([piece.to(logprobs.device) for piece in layer]) for layer in layers)
        return Scores(logprobs, entropy, gates)

    @torch.no_grad()
    def peek(self, rows: ScoringBatch) -> Scores:
        """`score` without a graph, in the middle of a policy pass, whose kept prompts it leaves alone."""
        with override_attr(self, "_open", self._peeked):
            return self.score(rows, keep=rows.prompts[-1:])

    @property
    def precision(self) -> torch.dtype:
        """The coarsest floating-point type that the model computes in, under the current autocast setting."""
        return precision(self.runner)

    @property
    def kept(self) -> Collection[Prompt]:
        return self._open.keys()

    def forget(self) -> None:
        """Drop every prompt that is still read."""
        self._open.clear()
        self._peeked.clear()
        self.prefilled = {}

    def _values(self, states: Tensor, rows: ScoringBatch, where: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        targets, candidates = rows.tokens[where], None if rows.candidates is None else rows.candidates[where]
        if self._head is None:
            return logprobs_from_logits(states, targets, candidates, self._temperature)
        frames = self.runner.structure.frames
        if frames is None:
            return self._head.logprobs(states, targets, candidates)
        values = self._head.logprobs(states, targets, None, frames.logit_bias(early=False))
        early = (where[1] < frames.early_steps).nonzero(as_tuple=True)
        again = self._head.logprobs(states[early], targets[early], None, frames.logit_bias(early=True))
        return values[0].index_put(early, again[0]), values[1].index_put(early, again[1])

    def _shared(self, rows: ScoringBatch, keep: Collection[Prompt], routers: bool) -> _States:
        fed = (rows.tokens if rows.frames is None else rows.frames).cpu()  # one wait for a GPU, and not one a row
        live = [row for row in zip(rows.prompts, fed, rows.lengths, strict=True) if row[2] or routers]
        used = dict.fromkeys(prompt for prompt, _, _ in live)
        prefixes = {prompt: self._prefix(prompt, prompt in keep, routers) for prompt in used}
        # The last token predicts nothing, so only the routers need to see it.
        inputs = [(prompt, tokens[: length - (not routers)]) for prompt, tokens, length in live]
        states = _States([], [])
        for (prompt, _, length), own in zip(live, self._continued(inputs, prefixes, routers), strict=True):
            states.routers.append(tuple(gate[0] for gate in prefixes[prompt].routers))
            states.predicting.append(prefixes[prompt].hidden[:length])
            if own:
                states.predicting.append(own[0][: length - 1])
                states.routers.append(own[1:])
        return states

    def _continued(
        self, inputs: Sequence[tuple[Prompt, Tensor]], prefixes: Mapping[Prompt, Prefix], routers: bool
    ) -> list[tuple[Tensor, ...]]:
        """For each row, its hidden states and then each router's logits, or nothing if it has no tokens.

        Short answers repeat within a group. Such rows are computed once, and autograd adds their gradients.
        """
        keys = [(prompt, str(tokens.tolist())) for prompt, tokens in inputs]
        distinct = {key: tokens for key, (_, tokens) in zip(keys, inputs, strict=True) if len(tokens)}
        if not distinct:
            return [() for _ in inputs]
        rows = [(prefixes[prompt], tokens) for (prompt, _), tokens in distinct.items()]
        output = continue_prefixes(self.runner, self._dispatcher, rows, routers=routers)
        sizes = [len(tokens) for tokens in distinct.values()]
        pieces = zip(*(tensor[0].split(sizes) for tensor in (output.hidden, *output.routers)), strict=True)
        found = dict(zip(distinct, pieces, strict=True))
        return [found.get(key, ()) for key in keys]

    def _prefix(self, prompt: Prompt, keep: bool, routers: bool) -> Prefix:
        if torch.is_grad_enabled() and prompt in self.prefilled:
            self._open[prompt] = OpenPrefix(self.prefilled.pop(prompt))
        if prompt not in self._open:
            self._open[prompt] = OpenPrefix(prefill(self.runner, self._dispatcher, prompt, routers=routers))
        return self._open[prompt].borrow() if keep else self._open.pop(prompt).settle()

    def _plain(self, rows: ScoringBatch, routers: bool) -> _States:
        """Without a measured head, the states are the model's own logits."""
        states, pieces = [], []
        for prompt, tokens, length in zip(rows.prompts, rows.tokens, rows.lengths, strict=True):
            if not length and not routers:
                continue
            if prompt.media_in_completion and not length:
                prompt = Prompt(prompt.ids[-1:])  # masked out, so the tokens that its media need are gone
            kept = 1 if self._head else length + 1
            output = self.runner.read(prompt, tokens[:length], keep=kept, routers=routers)
            states.append((output.hidden if self._head else output.logits)[0, -length - 1 : -1])
            pieces.append(tuple(gate[0] for gate in output.routers))
        return _States(states, pieces)

    def _admit(self, prompts: Sequence[Prompt]) -> None:
        """Choose the path, checking each new combination of media once."""
        for prompt in prompts:
            inputs = frozenset(prompt.media)
            if self.path == "fallback" or inputs in self._checked or prompt.media_in_completion:
                continue
            self._checked.add(inputs)
            with self._probing():
                reason = obstacle(self.runner, self._dispatcher, prompt) if self._head else _UNKNOWN_HEAD
            name = type(self.runner.structure.base).__name__
            if reason is not None and self.runner.structure.frames:
                raise RuntimeError(f"{name} samples only on the shared path, but {reason}. Try dtype=torch.float32.")
            if reason is not None:
                logger.warning(f"The {self._role} ({name}) runs on the slower transformers fallback, because {reason}.")
            elif self.path is None and self._role == "policy":
                logger.info(f"The policy ({name}) runs on the shared path: each prompt is read once for its group.")
            self.path = "shared" if reason is None else "fallback"

    @cached_property
    def _head(self) -> LMHead | None:
        with self._probing():
            return LMHead.measure(self.runner, self._temperature, self._head_in_fp32)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """Run the model without a trace: not on its gradients, and not on the random numbers of the run."""
        gpus = [self.runner.device] if self.runner.device.type == "cuda" else []
        with torch.no_grad(), evaluating(self.runner.structure.model), torch.random.fork_rng(gpus):
            yield
        torch.clear_autocast_cache()  # weights that were cast without a graph must not be reused with one


_UNKNOWN_HEAD = "its logits are more than a scaled or soft-capped linear layer, and so must be held whole"
