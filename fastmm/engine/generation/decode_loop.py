"""The loop that decodes one batch of rows. The host fetches the results only every few tokens."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.cuda_graph import CudaGraphRunner, Step
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.sampler import Completion, Sampler, policy_scores
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill import Prefix
from fastmm.prompts.prompt import Prompt

SYNC_INTERVAL = {"cpu": 1}  # tokens between two syncs with the host. A CPU has no queue of work that one would drain.
GPU_SYNC_INTERVAL = 8
CAPTURE_FROM = 8  # tokens still to come: fewer would not repay the capture of a CUDA graph
IDLE_SHARE = 0.25  # dropping finished rows costs a new capture, so it waits until they are this share of the batch


@dataclass(frozen=True)
class Group:
    """The rows that continue one prompt."""

    prompt: Prompt
    prefix: Prefix
    rows: int


@dataclass
class _Sequence:
    """One row, as the host knows it."""

    prompt: Prompt
    rng: np.random.Generator
    frames: list[list[int]] = field(default_factory=list)  # each holds just the token, except in a `FrameModel`
    scores: list[list[float]] = field(default_factory=list)  # each token's log-prob and entropy
    is_finished: bool = False


class DecodeLoop:
    """Decodes some groups together. Each row takes its random numbers from its own entry of `rngs`."""

    def __init__(
        self,
        runner: ModelRunner,
        groups: Sequence[Group],
        sampling: SamplingParams,
        temperature: float,
        rngs: Iterator[np.random.Generator],
    ) -> None:
        device = runner.device
        self._runner = runner
        self._sampling = sampling
        self._temperature = temperature
        self._sync_interval = SYNC_INTERVAL.get(device.type, GPU_SYNC_INTERVAL)
        self._max_length = sampling.max_new_tokens or math.inf

        # On the host.
        prompts = []
        for group in groups:
            prompts += [group.prompt] * group.rows
        self._sequences = list(map(_Sequence, prompts, islice(rngs, len(prompts))))
        self._running = list(self._sequences)  # those in the batch, some of which may have finished
        self._length = 0  # tokens for each row, as of the last sync

        # What the prompts left: the first token's logits, the state behind them, and the keys and values.
        self._first_logits = torch.cat([group.prefix.logits.expand(group.rows, -1) for group in groups]).to(device)
        self._hidden = torch.cat([group.prefix.hidden.expand(group.rows, -1) for group in groups])
        self.cache = KVCache(runner, [(group.prefix, group.rows) for group in groups])
        self._sampler = Sampler(sampling, self._first_logits.shape[1], device, prompts)

        self._frames = runner.structure.frames
        codes = 1
        if self._frames is not None:
            codes = self._frames.codes_per_frame
            self._early_bias = self._frames.logit_bias(early=True).to(device)
            self._later_bias = self._frames.logit_bias(early=False).to(device)

        # On the device: what the steps between two syncs take and give, as (steps, rows, ...).
        rows = len(prompts)
        self._uniform = torch.zeros(self._sync_interval, rows, codes, dtype=torch.float64, device=device)
        self._tokens = torch.zeros_like(self._uniform, dtype=torch.long)
        self._scores = self._uniform.new_zeros(self._sync_interval, rows, 2, dtype=torch.float32)
        self._latest = self._tokens.new_zeros(rows, codes)
        self._step_index = self._tokens.new_zeros(1)

    @property
    def done(self) -> bool:
        """Whether every row has ended, or has reached the limit."""
        return not self._running or self._length >= self._max_length

    def keeping_hidden_states(self) -> AbstractContextManager[object]:
        """A frame's other codes are sampled from the hidden state, which only the head sees. Hook it, if need be."""
        if self._frames is None:
            return nullcontext()
        return self._runner.structure.head.register_forward_pre_hook(self._before_head)

    def run(self, graphs: CudaGraphRunner, until: float = math.inf) -> None:
        """Decode to the end, or to the first sync at which rows have `until` tokens. A later call resumes there."""
        replay: Step | None = None  # valid for as long as no tensor changes its shape
        while not self.done and self._length < until:
            steps = int(min(self._sync_interval, self._max_length - self._length))
            self._send_random_numbers()
            if self.cache.reserve(self._length + steps):
                replay = None

            for index in range(self._length, self._length + steps):
                if index == 0:
                    self._sample(self._first_logits)
                elif replay is not None:
                    replay()
                elif self._max_length - index >= CAPTURE_FROM:
                    replay = graphs.step_and_capture(self.step, self._state())
                else:
                    self.step()

            self._sync(steps)
            unfinished = [row for row, sequence in enumerate(self._running) if not sequence.is_finished]
            if len(unfinished) < len(self._running) * (1 - IDLE_SHARE * graphs.enabled):
                self._keep(unfinished)
                replay = None

    def step(self) -> None:
        """Feed each row its latest token, and sample the next. This never waits for the device."""
        inputs = self._latest if self._frames else self._latest[:, 0]
        self._sample(self.cache.step(inputs))

    def completions(self) -> list[Completion]:
        """Return the result of each row, in the order of the groups."""
        completions = []
        for sequence in self._sequences:
            tokens = [frame[0] for frame in sequence.frames]
            logprobs, entropies = map(list, zip(*sequence.scores, strict=True))
            if not math.isfinite(logprobs[-1]):
                raise bad_logits_error(self._runner, sequence.prompt, torch.tensor(tokens[:-1], dtype=torch.long))
            frames = sequence.frames if self._frames else None
            completions.append(Completion(tokens, logprobs, entropies, frames))
        return completions

    def _before_head(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._hidden = args[0][:, -1]

    def _send_random_numbers(self) -> None:
        steps, _, codes = self._uniform.shape
        uniform = np.stack([sequence.rng.random((steps, codes)) for sequence in self._running], 1)
        self._uniform.copy_(torch.from_numpy(uniform))

    def _sample(self, logits: Tensor) -> None:
        """Sample from `(rows, vocabulary)` logits, and write the results to this step's slot in the buffers."""
        logits = logits.to(self._step_index.device)
        slot = self._step_index % self._sync_interval
        uniform = self._uniform.index_select(0, slot)[0]
        if self._frames is not None:
            is_early = self._step_index < self._frames.early_steps
            logits = logits + torch.where(is_early, self._early_bias, self._later_bias)
        tokens = self._sampler.sample(logits, uniform[:, 0], self._step_index)
        self._scores.index_copy_(0, slot, policy_scores(logits, tokens, self._temperature)[None])
        self._latest[:, 0] = tokens
        if self._frames is not None:

            def sample_code(code: int, code_logits: Tensor) -> Tensor:
                return self._sampler.sample_other_code(code_logits, uniform[:, code])

            self._latest[:, 1:] = self._frames.other_codes(self._hidden, tokens, sample_code)
        self._tokens.index_copy_(0, slot, self._latest[None])
        self._step_index += 1

    def _state(self) -> list[Tensor]:
        """List the tensors that a step changes."""
        own = [self._tokens, self._scores, self._latest, self._step_index]
        return [*own, *self._sampler.state(), *self.cache.state()]

    def _sync(self, steps: int) -> None:
        """Fetch the last steps' results. An end token finishes a row, and so do logits that are not finite."""
        self._length += steps
        for frames, scores in zip(self._tokens[:steps].tolist(), self._scores[:steps].tolist(), strict=True):
            for sequence, frame, score in zip(self._running, frames, scores, strict=True):
                if not sequence.is_finished:
                    sequence.frames.append(frame)
                    sequence.scores.append(score)
                    sequence.is_finished = frame[0] in self._sampling.eos_token_id or not math.isfinite(score[0])

    def _keep(self, rows: list[int]) -> None:
        """Drop every other row from the batch."""
        self._running = [self._running[row] for row in rows]
        if not rows:
            return
        self.cache.keep(rows)
        self._sampler.keep(rows)
        self._uniform = self._uniform[:, rows]
        self._tokens = self._tokens[:, rows]
        self._scores = self._scores[:, rows]
        self._latest = self._latest[rows]
