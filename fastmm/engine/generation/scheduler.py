"""The scheduler: it prefills each prompt once, and keeps the batch full by giving a finished row's slot to the next."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from fastmm.engine.attention.backend import AttentionDispatcher
from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.batch_shape import MAX_SLOTS, BatchShape
from fastmm.engine.generation.fusion.search import Fusions, user_hooks
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.prefix_cache import PrefixCache
from fastmm.engine.generation.running_batch import Result, RunningBatch
from fastmm.engine.generation.sampler import Sampler
from fastmm.engine.generation.sampling_params import SamplingParams, token_limit
from fastmm.engine.generation.sequence import Sequence, StopChecker
from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.engine.phases import PREFILL, PhaseTracker
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.types import Completion, Prefix
from fastmm.models.layers.linear import active_adapters
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils import gpu, memory
from fastmm.utils.logging import warn_once

SYNC_INTERVAL = 1  # steps between two waits for the device. A CPU has no queue of work that a wait would drain.
GPU_SYNC_INTERVAL = 8
# A CPU merges the weights afresh for each rollout, which short answers would not repay.
MIN_TOKENS_FOR_FUSION = 16  # the lowest limit on new tokens at which it does
UNFUSED_WARMUP_TOKENS = 8  # are decoded first, if rows may end by then


@dataclass(frozen=True)
class _Request:
    """What one call of `generate` asks for."""

    sampling: SamplingParams
    stop_checker: StopChecker


@dataclass
class _Backoff:
    """A lower limit on the slots after running out of memory. Each time that happens, the limit lasts longer."""

    slots: int = MAX_SLOTS
    calls_left: int = 0
    duration: int = 0  # in calls of `generate`, after the one that ran out

    def lower_to(self, slots: int) -> None:
        if self.slots == MAX_SLOTS:
            self.calls_left, self.duration = self.duration, 2 * self.duration + 1
        self.slots = slots

    def begin_call(self) -> None:
        if self.calls_left:
            self.calls_left -= 1
        else:
            self.slots = MAX_SLOTS


@dataclass
class SequenceGroup:
    """The rows of one prompt that wait for slots."""

    prompt: Prompt
    rows: list[Sequence]
    prefix: Prefix | None = None  # once it is prefilled, and its rows have their first tokens


class Scheduler:
    """Generation on the shared path."""

    def __init__(
        self,
        runner: ModelRunner,
        dispatcher: AttentionDispatcher,
        prefix_tree: PrefixTree,
        phases: PhaseTracker,
    ) -> None:
        self.max_slots = MAX_SLOTS
        self.uses_graphs = True
        self.on_prompt_read: Callable[[], object] = lambda: None  # these two are for a progress bar
        self.on_row_end: Callable[[], object] = lambda: None
        self.batch: RunningBatch | None = None
        self.fusions = Fusions(runner, dispatcher)
        self.prefix_cache = PrefixCache(runner, dispatcher, prefix_tree)
        self._prefix_tree = prefix_tree
        self._runner = runner
        self._dispatcher = dispatcher
        self._phases = phases
        self._wanted: BatchShape | None = None  # what `batch` was made for
        self._conditions: Hashable = None
        self._slots = 0  # of `batch`, from before it is allocated
        self._backoff = _Backoff()

    def generate(
        self,
        turns: list[Continuation],
        sampling: SamplingParams,
        stop_checker: StopChecker,
        prefilled: Mapping[Prompt, Prefix],
        may_continue: bool = False,
    ) -> list[Completion]:
        """Sample one completion for each of `turns`. The prompts in `prefilled` are not prefilled again."""
        request = _Request(sampling, stop_checker)
        seed = int(torch.randint(1 << 62, ()))
        limits = [token_limit(self._runner.structure, sampling, turn) for turn in turns]
        rows: dict[int, Sequence] = {}
        unfinished = list(range(len(turns)))
        self._backoff.begin_call()
        self.prefix_cache.begin_turn([turn.prompt for turn in turns], prefilled, may_continue)
        try:
            while unfinished:
                for index in unfinished:  # a row that starts again draws the same numbers
                    rows[index] = Sequence(turns[index], np.random.default_rng([seed, index]), limits[index])
                self._run_within_memory([rows[index] for index in unfinished], request)
                unfinished = [index for index in unfinished if rows[index].finish_reason is None]
        finally:
            self.prefix_cache.end_turn()

        for row in rows.values():
            if row.is_broken:
                raise bad_logits_error(self._runner, row.turn.whole, torch.tensor(row.tokens[:-1], dtype=torch.long))
        has_frames = self._runner.structure.frames is not None
        return [
            Completion(row.tokens, row.logprobs, row.entropies, row.frames if has_frames else None, row.finish_reason)
            for row in rows.values()
        ]

    @property
    def _most_slots(self) -> int:
        return min(self.max_slots, self._backoff.slots)

    def release(self) -> None:
        """Free the batch, with its graphs."""
        self.batch = None
        self._slots = 0

    def _run_within_memory(self, rows: list[Sequence], request: _Request) -> None:
        """Finish the rows, or else halve the slots for another try."""
        is_kept = False
        try:
            self._run(rows, request)
            is_kept = self.batch is not None and memory.may_keep(self._runner.device, self.batch.nbytes)
        except torch.OutOfMemoryError:
            if self._slots <= 1 and not self.prefix_cache.is_keeping:
                raise
            self.prefix_cache.clear()
            if self._slots:
                self._backoff.lower_to(max(1, self._slots // 2))
            warn_once(
                f"Sampling ran out of memory, and goes on for now with at most {self._most_slots} rows at a time."
            )
        finally:
            if not is_kept:
                self.release()

    def _run(self, rows: list[Sequence], request: _Request) -> None:
        groups = {
            prompt: SequenceGroup(prompt, []) for prompt in self._prefix_tree.in_order(row.turn.prompt for row in rows)
        }
        for row in rows:
            groups[row.turn.prompt].rows.append(row)
        waiting = deque(groups.pop(prompt) for prompt in list(groups))  # a group's prefix goes when it leaves this
        batch = self._open_batch(waiting, request)
        plain_tokens = self._plain_tokens(request.sampling, max(row.limit for row in rows))
        interval = GPU_SYNC_INTERVAL if gpu.is_gpu(self._runner.device) else SYNC_INTERVAL
        if self.prefix_cache.is_keeping:  # a step past a row's end would change its recurrent states and its windows
            interval = 1

        def can_admit() -> bool:
            return bool(waiting) and batch.cache.room_for(waiting[0].prompt) > 0

        def should_speed_up() -> bool:
            return batch.weights is None and max(len(row.tokens) for row in batch.rows) >= plain_tokens

        while waiting or batch.rows:
            if can_admit():
                self._admit(waiting, batch, request)
            elif should_speed_up():
                batch.enable_fusion(self.fusions)
            else:
                with batch.decoding():
                    while batch.rows and not can_admit() and not should_speed_up():
                        self._decode(batch, interval, request)

    def _decode(self, batch: RunningBatch, interval: int, request: _Request) -> None:
        """Take some steps, and then free the slots of the rows that have ended."""
        steps = min(interval, *(row.limit - len(row.tokens) for row in batch.rows))
        for results in batch.decode(int(steps)):
            self._extend(batch.rows, results, request)
        for slot, row in enumerate(batch.rows):
            if row.finish_reason is not None and self.prefix_cache.is_keeping:
                self.prefix_cache.keep(row, batch.cache.save(slot, row.length))
        batch.remove_finished()

    def _open_batch(self, waiting: list[SequenceGroup], request: _Request) -> RunningBatch:
        """Return the last rollout's batch if it will do, and otherwise a new one."""
        runner = self._runner
        sizes = {group.prompt: len(group.rows) for group in waiting}
        longest = max(len(row.turn.tokens) + row.limit for group in waiting for row in group.rows)
        limit = int(longest) if math.isfinite(longest) else None
        wanted = BatchShape.for_all(sizes, limit, self._most_slots, runner.device, self.prefix_cache.is_keeping)
        conditions = self._conditions_now(request.sampling)
        if self.batch and self._wanted and conditions == self._conditions:
            if self._wanted.covers(wanted):
                self.batch.begin_rollout()
                self._start(waiting[0], self._prefix(waiting[0].prompt), self.batch, request)
                return self.batch
            wanted = wanted.union(self._wanted)

        self.release()
        self._wanted, self._conditions = wanted, conditions
        prefix = self._prefix(waiting[0].prompt)
        vocab_size = prefix.logits.shape[1]
        sampler = Sampler(request.sampling, vocab_size, runner.device, runner.structure.frames)
        shape = wanted.within_memory(prefix, runner.device)
        self._slots = shape.slots
        self.batch = RunningBatch(runner, self._dispatcher, KVCache(runner, shape, prefix), sampler)
        self.batch.graphs.enabled &= self.uses_graphs
        self._start(waiting[0], prefix, self.batch, request)
        return self.batch

    def _conditions_now(self, sampling: SamplingParams) -> Hashable:
        """Describe what a batch and its graphs rely on: the rules, the modules, and where the weights are."""
        base = self._runner.structure.base
        if not gpu.is_gpu(self._runner.device):
            return None
        modules, tensors = [], []
        for module in base.modules():
            modules.append(
                (module, user_hooks(module), *active_adapters(module), *vars(module).get("merged_adapters", ()))
            )
            own = chain(module._parameters.values(), module._buffers.values())
            tensors += [(tensor.data_ptr(), tensor.dtype) for tensor in own if tensor is not None]
        dtype = compute_dtype(self._runner.structure.embedding_weight)
        return replace(sampling, max_new_tokens=None), self._most_slots, dtype, tuple(modules), tuple(tensors)

    def _plain_tokens(self, sampling: SamplingParams, limit: float) -> float:
        """Return how long rows get before the batch is sped up."""
        if gpu.is_gpu(self._runner.device):
            return 0
        if limit < MIN_TOKENS_FOR_FUSION:
            return math.inf
        may_be_short = (
            sampling.eos_token_id or sampling.stop_strings
        ) and sampling.min_new_tokens < UNFUSED_WARMUP_TOKENS
        return UNFUSED_WARMUP_TOKENS if may_be_short else 0

    def _admit(self, waiting: deque[SequenceGroup], batch: RunningBatch, request: _Request) -> None:
        """Give the free slots to the first group."""
        group = waiting[0]
        prefix = group.prefix or self._start(group, self._prefix(group.prompt), batch, request)
        room = batch.cache.room_for(group.prompt)
        if group.rows:
            batch.add(group.rows[:room], prefix)
        del group.rows[:room]
        if not group.rows:
            waiting.popleft()

    def _prefix(self, prompt: Prompt) -> Prefix:
        with self._phases.running(PREFILL):
            prefix = self.prefix_cache.of_prompt(prompt)
        self.on_prompt_read()
        return prefix

    def _start(self, group: SequenceGroup, prefix: Prefix, batch: RunningBatch, request: _Request) -> Prefix:
        """Sample a group's first tokens. The rows that end there never take a slot."""
        slots = batch.cache.shape.slots
        in_first_turn = [row for row in group.rows if not row.turn.tokens]
        for start in range(0, len(in_first_turn), slots):
            rows = in_first_turn[start : start + slots]
            self._extend(rows, batch.first_tokens(rows, prefix), request)
        for row in group.rows:
            if row.turn.tokens:
                self._start_later_turn(row, prefix, batch, request)
        group.rows = [row for row in group.rows if row.finish_reason is None]
        group.prefix = prefix
        return prefix

    def _start_later_turn(self, row: Sequence, prefix: Prefix, batch: RunningBatch, request: _Request) -> None:
        with self._phases.running(PREFILL):
            own_prefix = self.prefix_cache.of_own_tokens(row.turn, prefix)
        self._extend([row], batch.first_tokens([row], own_prefix), request)
        if row.finish_reason is None:
            row.own_prefix = own_prefix
        else:
            self.prefix_cache.keep(row, own_prefix)

    def _extend(self, rows: list[Sequence], results: list[Result], request: _Request) -> None:
        """Give each row that is still running its next token, and see whether it ends there."""
        extended = []
        for row, result in zip(rows, results, strict=True):
            if row.finish_reason is None:
                row.append(*result)
                extended.append(row)
        stopped = request.stop_checker.have_stopped([row.turn for row in extended], [row.tokens for row in extended])
        for row, has_stopped in zip(extended, stopped, strict=True):
            if has_stopped or row.is_broken:
                row.finish_reason = "stop"
            elif len(row.tokens) >= row.limit:
                row.finish_reason = "length"
            if row.finish_reason is not None:
                self.on_row_end()
