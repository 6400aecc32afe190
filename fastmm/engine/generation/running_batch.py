"""The running batch: rows in slots, which decode together. The host fetches their tokens only every few steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fastmm.engine.attention.backend import AttentionDispatcher
from fastmm.engine.generation.cuda_graph import CudaGraphs, Step
from fastmm.engine.generation.fusion.decode_weights import DecodeWeights
from fastmm.engine.generation.fusion.search import Fusions
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.sampler import Sampler
from fastmm.engine.generation.sequence import Sequence
from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.engine.types import Prefix
from fastmm.utils import gpu
from fastmm.utils.scoped import Override, override_attrs

Result = tuple[list[int], float, float]  # a frame, its log-prob, and the entropy


class RunningBatch:
    """All that decoding holds on the device. On a GPU, one batch and its graphs serve many rollouts."""

    def __init__(self, runner: ModelRunner, dispatcher: AttentionDispatcher, cache: KVCache, sampler: Sampler) -> None:
        self.rows: list[Sequence] = []  # by slot
        self.cache = cache
        self.weights: DecodeWeights | None = None  # until `enable_fusion`, the model runs as it is
        self._runner = runner
        self._dispatcher = dispatcher
        self._sampler = sampler
        self._overrides: list[Override] = []
        self._captured_at: int | None = None  # the cache's count of allocations
        self._is_checked = False  # the graphs, in this rollout
        device = runner.device
        devices = {weight.device for weight in runner.structure.model.parameters()}
        self.graphs = CudaGraphs(device, enabled=devices == {device} and gpu.is_gpu(device))

        # What a step reads and writes, by slot.
        slots = cache.shape.slots
        self._uniform = torch.zeros(slots, sampler.codes, dtype=torch.float64, device=device)
        self._frames = torch.zeros_like(self._uniform, dtype=torch.long)
        self._scores = self._uniform.new_zeros(slots, 2, dtype=torch.float32)
        self._seen = sampler.seen([], slots)
        self._earlier = self._frames.new_zeros(slots)  # each row's tokens between its prompt and this turn

    @property
    def nbytes(self) -> int:
        """The memory that the cache, the graphs and the weights hold."""
        return self.cache.nbytes + self.graphs.nbytes + (self.weights.nbytes if self.weights else 0)

    def begin_rollout(self) -> None:
        """Follow the model, whose weights may have changed since the last rollout."""
        self.cache.clear()
        self._is_checked = False
        if self.weights is not None:
            self.weights.refresh()

    def first_tokens(self, rows: list[Sequence], prefix: Prefix) -> list[Result]:
        """Sample the first token of some rows that all go on from `prefix`. That needs no slot."""
        count = len(rows)
        logits, hidden = prefix.logits.expand(count, -1), prefix.hidden.expand(count, -1)
        seen = self._sampler.seen(rows[0].turn.ids, count)
        lengths = self._frames.new_zeros(count)
        frames, scores = self._sampler.sample(logits, hidden, self._random_numbers(rows, 1)[0], lengths, seen)
        return _fetched(frames[None], scores[None])[0]

    def add(self, rows: list[Sequence], prefix: Prefix) -> None:
        """Give slots to some rows of one prompt, which have their first tokens."""
        slots = self.cache.add(rows[0].turn.prompt, prefix, len(rows))
        self.rows += rows
        self._frames[slots] = torch.tensor([row.frames[0] for row in rows])
        self._earlier[slots] = torch.tensor([len(row.turn.tokens) for row in rows])
        for slot, row in enumerate(rows, slots.start):
            if row.own_prefix is not None:
                self.cache.load(slot, row.own_prefix)
                row.own_prefix = None
            if self._seen is not None:
                self._seen[slot] = self._sampler.is_among([*row.turn.ids.tolist(), *row.tokens])

    def remove_finished(self) -> None:
        """Free the slots of the rows that have ended."""
        for slot in reversed(range(len(self.rows))):
            if self.rows[slot].finish_reason is None:
                continue
            last = len(self.rows) - 1
            self.cache.remove(slot, self.rows[last].length)
            if slot < last:
                self.rows[slot] = self.rows[last]
                self._frames[slot] = self._frames[last]
                self._earlier[slot] = self._earlier[last]
                if self._seen is not None:
                    self._seen[slot] = self._seen[last]
            del self.rows[last]

    def enable_fusion(self, fusions: Fusions) -> None:
        """Go on with stacked weights and fused modules. Making those takes as long as a few steps."""
        structure = self._runner.structure
        self.weights = DecodeWeights(structure, compute_dtype(structure.head.weight))
        self._overrides = fusions.overrides(self.weights, self.cache, self._inputs(self._prepare(1)))
        self._captured_at = None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Set the model up for `decode`. It cannot prefill inside the block."""
        with self._dispatcher.dispatching(self.cache), override_attrs(self._overrides):
            yield

    def decode(self, steps: int) -> list[list[Result]]:
        """Sample some tokens for every row, and then wait for the device. Return them by step and by slot."""
        running = len(self.rows)
        if self.graphs.enabled:
            self._update_graphs(steps)
        count = self._prepare(steps)
        uniform = self._random_numbers(self.rows, steps)
        frames = self._frames.new_empty(uniform.shape)
        scores = self._scores.new_empty(steps, running, 2)
        for step in range(steps):
            self._uniform[:running] = uniform[step]
            self.graphs.run(count, self.step)
            frames[step] = self._frames[:running]
            scores[step] = self._scores[:running]
        return _fetched(frames, scores)

    def step(self) -> None:
        """Feed each row its latest token, and sample the next. This never waits for the device."""
        count = len(self.cache.lengths)
        logits, hidden = self.cache.step(self._inputs(count))
        lengths = self.cache.lengths - self._earlier[:count]
        seen = None if self._seen is None else self._seen[:count]
        frames, scores = self._sampler.sample(logits, hidden, self._uniform[:count], lengths, seen)
        self._frames[:count] = frames
        self._scores[:count] = scores

    def _prepare(self, steps: int, count: int | None = None) -> int:
        """Set the cache up for `count` slots, which by default are the rows, or on a GPU their bucket."""
        if count is None:
            count = self.cache.shape.bucket(len(self.rows)) if gpu.is_gpu(self._runner.device) else len(self.rows)
        self.cache.prepare([row.length for row in self.rows], steps, count)
        return count

    def _update_graphs(self, steps: int) -> None:
        """Capture every bucket at once, so that rows which end at new times in a later rollout capture nothing."""
        self.cache.reserve(max(row.length for row in self.rows) + steps)
        has_moved = self._captured_at != self.cache.allocations
        if has_moved or not (self._is_checked or self.graphs.is_current(self._trial())):
            self.graphs.capture(map(self._trial, self.cache.shape.buckets))
            self._captured_at = self.cache.allocations
        self._is_checked = True

    def _trial(self, count: int | None = None) -> Step:
        count = self._prepare(1, count)
        results = [self._frames, self._scores]
        seen = [] if self._seen is None else [self._seen]
        return Step(count, self.step, results, [*results, *seen, *self.cache.state()])

    def _inputs(self, count: int) -> Tensor:
        return self._frames[:count] if self._runner.structure.frames else self._frames[:count, 0]

    def _random_numbers(self, rows: list[Sequence], steps: int) -> Tensor:
        """Return `(steps, rows, codes)`, on the device."""
        numbers = np.stack([row.rng.random((steps, self._sampler.codes)) for row in rows], 1)
        return torch.from_numpy(numbers).to(self._uniform.device, non_blocking=True)


def _fetched(frames: Tensor, scores: Tensor) -> list[list[Result]]:
    """Bring `(steps, rows, codes)` frames and `(steps, rows, 2)` scores to the host, with one wait."""
    steps = torch.cat([frames.double(), scores], 2).tolist()
    return [[([int(code) for code in row[:-2]], row[-2], row[-1]) for row in step] for step in steps]
