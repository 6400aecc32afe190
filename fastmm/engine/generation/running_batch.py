"""The running batch: the sequences that decode together, one in each slot, and all their tensors on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor

from fastmm.engine.generation.batch_shape import BatchShape
from fastmm.engine.generation.cuda_graph import CudaGraphs, DecodeStep
from fastmm.engine.generation.fusion.decode_weights import DecodeWeights, threaded_products
from fastmm.engine.generation.fusion.search import Fusions, customizations
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.sampler import Sampler
from fastmm.engine.generation.sampling_params import SamplingParams
from fastmm.engine.generation.sequence import Sequence
from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.engine.types import KVState, Prefix
from fastmm.utils import gpu
from fastmm.utils.scoped import override_attrs

SampledToken = tuple[list[int], float, float]  # the frame (for text, just the token), its log-prob, and the entropy


class RunningBatch:
    """The KV cache, decode weights and CUDA graphs of a batch. It can serve any call with the same `reuse_key`."""

    def __init__(self, runner: ModelRunner, cache: KVCache, sampler: Sampler) -> None:
        self.sequences: list[Sequence] = []  # by slot
        self.cache = cache
        self.weights: DecodeWeights | None = None  # until `enable_fusion`, the model's own modules run
        self._runner = runner
        self._sampler = sampler
        self._overrides = threaded_products(runner.structure)
        self._captured_at: int | None = None  # `cache.allocations` when the graphs were captured
        self._is_checked = False  # whether a replay has been compared with the model in this call
        device = runner.device
        self.graphs = CudaGraphs(runner.structure.placement)

        # What a step reads and writes, by slot.
        slots = cache.shape.slots
        self._uniform = torch.zeros(slots, sampler.codes, dtype=torch.float64, device=device)
        self._frames = torch.zeros_like(self._uniform, dtype=torch.long)
        self._scores = self._uniform.new_zeros(slots, 2, dtype=torch.float32)
        self._seen = sampler.seen([], slots)
        self._turn_starts = self._frames.new_zeros(slots)  # the tokens between the prompt and this turn

    @property
    def nbytes(self) -> int:
        """The memory that the cache, the graphs and the weights hold."""
        return self.cache.nbytes + self.graphs.nbytes + (self.weights.nbytes if self.weights else 0)

    def refresh(self) -> None:
        """Get ready for another call. The model's weights may have changed since the last."""
        self._is_checked = False
        if self.weights is not None:
            self.weights.refresh()

    def first_tokens(self, sequences: list[Sequence], prefix: Prefix) -> list[SampledToken]:
        """Sample the first token of sequences that all continue from `prefix`. That needs no slot."""
        count = len(sequences)
        logits, hidden = prefix.logits.expand(count, -1), prefix.hidden.expand(count, -1)
        seen = self._sampler.seen(sequences[0].turn.ids, count)
        lengths = self._frames.new_zeros(count)
        frames, scores = self._sampler.sample(logits, hidden, self._random_numbers(sequences, 1)[0], lengths, seen)
        return _to_host(frames[None], scores[None])[0]

    def add(self, sequences: list[Sequence], prefix: KVState) -> None:
        """Give slots to sequences of one prompt, which have at least their first tokens. See `KVCache.add`."""
        slots = self.cache.add(sequences[0].turn.prompt, prefix, len(sequences))
        self.sequences += sequences
        self._frames[slots] = torch.tensor([sequence.frames[-1] for sequence in sequences])
        self._turn_starts[slots] = torch.tensor([len(sequence.turn.tokens) for sequence in sequences])
        for slot, sequence in enumerate(sequences, slots.start):
            if sequence.turn_prefix is not None:
                self.cache.load(slot, sequence.turn_prefix)
                sequence.turn_prefix = None
            if self._seen is not None:
                self._seen[slot] = self._sampler.token_mask([*sequence.turn.ids.tolist(), *sequence.tokens])

    def remove_finished(self) -> None:
        """Free the slots of the sequences that have ended."""
        for slot in reversed(range(len(self.sequences))):
            if self.sequences[slot].finish_reason is None:
                continue
            last = len(self.sequences) - 1
            self.cache.remove(slot, self.sequences[last].length)
            if slot < last:
                self.sequences[slot] = self.sequences[last]
                self._frames[slot] = self._frames[last]
                self._turn_starts[slot] = self._turn_starts[last]
                if self._seen is not None:
                    self._seen[slot] = self._seen[last]
            del self.sequences[last]

    def resize(self, shape: BatchShape) -> None:
        """Change the number of slots and their length. The graphs go first, since they keep the old cache alive."""
        self.graphs.clear()
        self.cache.resize(shape)

    def enable_fusion(self, fusions: Fusions) -> None:
        """Switch to stacked weights and fused modules. Making them takes as long as a few steps."""
        structure = self._runner.structure
        self.weights = DecodeWeights(structure, compute_dtype(structure.head.weight))
        self._overrides = fusions.overrides(self.weights, self.cache, self._inputs(self._prepare(1)))
        self._captured_at = None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Set the model up for `decode`. It cannot prefill inside the block."""
        with self._runner.dispatcher.dispatching(self.cache), override_attrs(self._overrides):
            yield

    def decode(self, steps: int) -> list[list[SampledToken]]:
        """Sample some tokens for every sequence, and then wait for the device. Return them by step and by slot."""
        running = len(self.sequences)
        if self.graphs.enabled:
            self._update_graphs(steps)
        count = self._prepare(steps)
        uniform = self._random_numbers(self.sequences, steps)
        frames = self._frames.new_empty(uniform.shape)
        scores = self._scores.new_empty(steps, running, 2)
        for step in range(steps):
            self._uniform[:running] = uniform[step]
            self.graphs.run(count, self.step)
            frames[step] = self._frames[:running]
            scores[step] = self._scores[:running]
        return _to_host(frames, scores)

    def step(self) -> None:
        """Feed each sequence its latest token, and sample the next. This never waits for the device."""
        count = len(self.cache.lengths)
        logits, hidden = self.cache.step(self._inputs(count))
        lengths = self.cache.lengths - self._turn_starts[:count]
        seen = None if self._seen is None else self._seen[:count]
        frames, scores = self._sampler.sample(logits, hidden, self._uniform[:count], lengths, seen)
        self._frames[:count] = frames
        self._scores[:count] = scores

    def _prepare(self, steps: int, count: int | None = None) -> int:
        """Set the cache up for `count` slots, and return it. The default is those in use, or on a GPU their bucket."""
        if count is None:
            running = len(self.sequences)
            count = self.cache.shape.bucket(running) if gpu.is_gpu(self._runner.device) else running
        self.cache.prepare([sequence.length for sequence in self.sequences], steps, count)
        return count

    def _update_graphs(self, steps: int) -> None:
        """Capture the graphs if they are missing or stale: every bucket at once, so that later calls capture none."""
        self.cache.reserve(max(sequence.length for sequence in self.sequences) + steps)
        has_moved = self._captured_at != self.cache.allocations
        if has_moved or not (self._is_checked or self.graphs.is_current(self._graph_step())):
            self.graphs.capture(map(self._graph_step, self.cache.shape.buckets))
            self._captured_at = self.cache.allocations
        self._is_checked = True

    def _graph_step(self, count: int | None = None) -> DecodeStep:
        count = self._prepare(1, count)
        results = [self._frames, self._scores]
        seen = [] if self._seen is None else [self._seen]
        return DecodeStep(count, self.step, results, [*results, *seen, *self.cache.state()])

    def _inputs(self, count: int) -> Tensor:
        """Return the model's next input: `(count,)` tokens, or `(count, codes)` for a `FrameModel`."""
        return self._frames[:count].squeeze(1)

    def _random_numbers(self, sequences: list[Sequence], steps: int) -> Tensor:
        """Return `(steps, rows, codes)`, on the device."""
        numbers = np.stack([sequence.rng.random((steps, self._sampler.codes)) for sequence in sequences], 1)
        return torch.from_numpy(numbers).to(self._uniform.device, non_blocking=True)


def reuse_key(runner: ModelRunner, sampling: SamplingParams) -> object:
    """Describe what a batch is built on and `refresh` cannot follow: settings, modules, adapters and addresses."""
    if not gpu.is_gpu(runner.device):  # where no batch is kept
        return None
    modules: list[object] = []
    tensors = []
    for module in runner.structure.base.modules():
        modules.append((module, customizations(module)))
        if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
            merged = vars(module).get("merged_adapters", ())
            modules.append((module.disable_adapters, list(module.active_adapters), list(merged)))
        own = chain(module._parameters.values(), module._buffers.values())
        tensors += [(tensor.data_ptr(), tensor.dtype) for tensor in own if tensor is not None]
    dtype = compute_dtype(runner.structure.embedding_weight)
    return replace(sampling, max_new_tokens=None), dtype, modules, tensors


def _to_host(frames: Tensor, scores: Tensor) -> list[list[SampledToken]]:
    """Bring `(steps, rows, codes)` frames and `(steps, rows, 2)` scores to the host, with one wait."""
    steps = torch.cat([frames.double(), scores], 2).tolist()
    return [[([int(code) for code in row[:-2]], row[-2], row[-1]) for row in step] for step in steps]
