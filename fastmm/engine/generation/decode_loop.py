"""The loop that samples one batch of rows. The host looks at the results only every few tokens."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.cuda_graph import CudaGraphRunner, Step
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.sampler import Completion, Sampler, policy_scores
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill import Prefix
from fastmm.prompts.prompt import Prompt

STRETCH = {"cpu": 1}  # tokens between looks. A CPU has no queue of work that a look would drain.
GPU_STRETCH = 8
RECORD_FROM = 8  # tokens still to come: fewer would not repay a recording
IDLE_SHARE = 0.25  # dropping finished rows costs a new recording, so it waits until they are this many


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    prefix: Prefix
    rows: int


class DecodeLoop:
    def __init__(
        self,
        runner: ModelRunner,
        groups: Sequence[Group],
        sampling: SamplingParams,
        temperature: float,
        chances: Iterator[np.random.Generator],
    ) -> None:
        self._runner, self._sampling, self._temperature = runner, sampling, temperature
        self._prompts = [group.prompt for group in groups for _ in range(group.rows)]
        self._chances = list(islice(chances, len(self._prompts)))
        self._frames = runner.structure.frames
        self._biases = [self._frames.logit_bias(early).to(runner.device) for early in (True, False) if self._frames]
        self._hidden = torch.cat([group.prefix.hidden.expand(group.rows, -1) for group in groups])
        self._first = torch.cat([group.prefix.logits.expand(group.rows, -1) for group in groups]).to(runner.device)
        self.decoding = KVCache(runner, [(group.prefix, group.rows) for group in groups])
        self._sampler = Sampler(sampling, self._first.shape[1], runner.device, self._prompts)

        rows, width = len(self._prompts), self._frames.codes_per_frame if self._frames else 1
        self._stretch = STRETCH.get(runner.device.type, GPU_STRETCH)
        # On the device: what a stretch takes and gives, with the rows second.
        self._uniform = torch.zeros(self._stretch, rows, width, dtype=torch.float64, device=runner.device)
        self._tokens = torch.zeros_like(self._uniform, dtype=torch.long)
        self._scores = self._uniform.new_zeros(self._stretch, rows, 2, dtype=torch.float32)
        self._latest = self._tokens.new_zeros(rows, width)
        self._drawn = self._tokens.new_zeros(1)
        # On the host.
        self._looked, self._limit = 0, sampling.max_new_tokens or math.inf  # tokens for each row
        self._batch = list(range(rows))
        self._results: list[list[tuple[list[int], list[float]]]] = [[] for _ in range(rows)]
        self._finished: set[int] = set()

    def watching(self) -> AbstractContextManager[Any]:
        """The rest of a frame is drawn from the hidden state, which only the head sees."""
        if self._frames is None:
            return nullcontext()
        return self._runner.structure.head.register_forward_pre_hook(
            lambda _, args: setattr(self, "_hidden", args[0][:, -1])
        )

    @property
    def done(self) -> bool:
        return not self._batch or self._looked >= self._limit

    def run(self, graphs: CudaGraphRunner, until: float = math.inf) -> None:
        """To the end, or to the first look at which `until` tokens are drawn. A later call goes on from there."""
        step: Step | None = None
        while not self.done and self._looked < until:
            drawn, limit = self._looked, self._limit
            count = int(min(self._stretch, limit - drawn))
            uniform = np.stack([self._chances[row].random(self._uniform[:, 0].shape) for row in self._batch], 1)
            self._uniform.copy_(torch.from_numpy(uniform))
            if self.decoding.make_room(drawn + count):
                step = None
            for at in range(drawn, drawn + count):
                if at == 0:
                    self._draw(self._first)
                elif step is None and limit - at >= RECORD_FROM:
                    step = graphs.step_and_record(self.step, self._state())
                else:
                    (step or self.step)()
            self._look(count)
            going = [at for at, row in enumerate(self._batch) if row not in self._finished]
            if len(going) < len(self._batch) * (1 - IDLE_SHARE * graphs.enabled):
                self._keep(going)
                step = None

    def step(self) -> None:
        """Feed the latest tokens, and draw the next."""
        self._draw(self.decoding.step(self._latest if self._frames else self._latest[:, 0]))

    def completions(self) -> list[Completion]:
        completions = []
        for prompt, result in zip(self._prompts, self._results, strict=True):
            frames, scores = [frame for frame, _ in result], [score for _, score in result]
            tokens = [frame[0] for frame in frames]
            if not math.isfinite(scores[-1][0]):
                raise bad_logits_error(self._runner, prompt, torch.tensor(tokens[:-1], dtype=torch.long))
            logprobs, entropies = map(list, zip(*scores, strict=True))
            completions.append(Completion(tokens, logprobs, entropies, frames if self._frames else None))
        return completions

    def _draw(self, logits: Tensor) -> None:
        slot, logits = self._drawn % self._stretch, logits.to(self._drawn.device)
        uniform = self._uniform.index_select(0, slot)[0]
        if self._frames is not None:
            logits = logits + torch.where(self._drawn < self._frames.early_steps, self._biases[0], self._biases[1])
        tokens = self._sampler.draw(logits, uniform[:, 0], self._drawn)
        self._scores.index_copy_(0, slot, policy_scores(logits, tokens, self._temperature)[None])
        self._latest[:, 0] = tokens
        if self._frames is not None:
            rest = self._sampler.for_the_rest
            self._latest[:, 1:] = self._frames.other_codes(self._hidden, tokens, lambda at, x: rest(x, uniform[:, at]))
        self._tokens.index_copy_(0, slot, self._latest[None])
        self._drawn += 1

    def _state(self) -> list[Tensor]:
        own = [self._tokens, self._scores, self._latest, self._drawn]
        return [*own, *self._sampler.state(), *self.decoding.state()]

    def _look(self, count: int) -> None:
        """What a row draws after its end is thrown away. Logits that are not finite end it too."""
        self._looked += count
        for frames, scores in zip(self._tokens[:count].tolist(), self._scores[:count].tolist(), strict=True):
            for row, frame, score in zip(self._batch, frames, scores, strict=True):
                if row not in self._finished:
                    self._results[row].append((frame, score))
                    if frame[0] in self._sampling.eos_token_id or not math.isfinite(score[0]):
                        self._finished.add(row)

    def _keep(self, going: list[int]) -> None:
        self._batch = [self._batch[at] for at in going]
        if going:
            self.decoding.keep(going)
            self._sampler.keep(going)
            self._uniform, self._tokens, self._scores = (
                x[:, going] for x in (self._uniform, self._tokens, self._scores)
            )
            self._latest = self._latest[going]
