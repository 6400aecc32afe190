"""The scheduler: continuous batching, with one prefill for each prompt.

Requests wait in groups, one for each prompt. Each `_step` admits a group to the free slots of the running batch, or
else decodes until a slot is free. The slots grow with their rows. When they no longer all fit, some rows are swapped
out to the host, and go on from there as others end.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from fastmm.engine.finite import bad_logits_error
from fastmm.engine.generation.batch_shape import MAX_SLOTS, BatchShape
from fastmm.engine.generation.fusion.decode_weights import threaded_products
from fastmm.engine.generation.fusion.search import Fusions
from fastmm.engine.generation.kv_cache import KVCache
from fastmm.engine.generation.prefix_cache import PrefixCache
from fastmm.engine.generation.running_batch import RunningBatch, SampledToken, reuse_key
from fastmm.engine.generation.sampler import make_sampler
from fastmm.engine.generation.sampling_params import SamplingParams, token_limit
from fastmm.engine.generation.sequence import Sequence, SequenceGroup, StopChecker
from fastmm.engine.memory.budgets import decode_budget, may_keep, offloads_keys
from fastmm.engine.memory.decode_budget import DecodeBudget
from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.prefill.packed_prefill import MAX_TOKENS
from fastmm.engine.prefill.prefix_tree import PrefixTree
from fastmm.engine.types import Completion, Prefix
from fastmm.prompts.prompt import Continuation, Prompt
from fastmm.utils import gpu
from fastmm.utils.logging import warn_once
from fastmm.utils.phases import PREFILL, PhaseTracker
from fastmm.utils.scoped import override_attrs

# Decode steps between two waits for the device. A CPU has no queue of work that a wait would drain.
SYNC_INTERVAL = 1
GPU_SYNC_INTERVAL = 8
# A CPU merges the decode weights again in each call, which short answers would not repay.
MIN_TOKENS_FOR_FUSION = 16  # a CPU never fuses under a lower limit on new tokens
UNFUSED_WARMUP_TOKENS = 8  # decoded before fusing, so that short answers skip its set-up
SHORT_PROMPT = 128  # tokens, up to which a CPU's prefill gains from `threaded_products` too
MAX_PACKED_PROMPT = 256  # tokens. A longer prompt fills a pass by itself
MIN_PROMPTS_TO_PACK = 10  # in a call. Fewer would not repay the first-use check of packing


@dataclass
class _Backoff:
    """A temporary limit on the slots, after running out of memory. Each time that recurs, it lasts twice as long."""

    slots: int = MAX_SLOTS
    calls_left: int = 0
    duration: int = 0  # of the next limit, in calls of `generate` after the one that ran out

    def lower_to(self, slots: int) -> None:
        if self.slots == MAX_SLOTS:
            self.calls_left, self.duration = self.duration, 2 * self.duration + 1
        self.slots = slots

    def begin_call(self) -> None:
        if self.calls_left:
            self.calls_left -= 1
        else:
            self.slots = MAX_SLOTS


class Scheduler:
    """Generation on the shared path."""

    _sampling: SamplingParams  # of the current call of `generate`
    _stop_checker: StopChecker
    _budget: DecodeBudget  # of `batch`
    _first_shape: BatchShape  # of `batch`, before its slots grew
    _wanted_shape: BatchShape  # of `batch`, before it was cut to fit in memory

    def __init__(self, runner: ModelRunner, prefix_tree: PrefixTree, phases: PhaseTracker) -> None:
        self.max_slots = MAX_SLOTS
        self.uses_graphs = True
        self.on_prompt_read: Callable[[], object] = lambda: None  # these two are for a progress bar
        self.on_row_end: Callable[[], object] = lambda: None
        self.on_tokens: Callable[[list[int]], object] | None = None  # for streaming
        self.batch: RunningBatch | None = None  # on a GPU it outlives a call, with its CUDA graphs
        self.fusions = Fusions(runner)
        self.prefix_cache = PrefixCache(runner, prefix_tree)
        self._prefix_tree = prefix_tree
        self._runner = runner
        self._phases = phases
        self._waiting: deque[SequenceGroup] = deque()
        self._swapped: deque[Sequence] = deque()  # no group is admitted before these, so their prompts stay in place
        self._unfinished = 0
        self._fuse_after = 0.0  # tokens
        self._packs = False  # whether this call prefills several prompts in one pass
        self._reuse_key: object = None  # of `batch`
        self._slots = 0  # of `batch`. Set before it is allocated, since that may run out of memory.
        self._backoff = _Backoff()

    @torch.inference_mode(False)  # a later call could not write to a batch that was made in inference mode
    @torch.no_grad()
    def generate(
        self,
        turns: list[Continuation],
        sampling: SamplingParams,
        stop_checker: StopChecker,
        prefilled: Mapping[Prompt, Prefix],
        may_continue: bool = False,
    ) -> list[Completion]:
        """Sample one completion for each of `turns`. The prompts in `prefilled` are not prefilled again."""
        self._sampling, self._stop_checker = sampling, stop_checker
        seed = int(torch.randint(1 << 62, ()))
        structure = self._runner.structure
        sequences = [
            Sequence(turn, (seed, index), token_limit(structure, sampling, turn)) for index, turn in enumerate(turns)
        ]
        self._backoff.begin_call()
        self.prefix_cache.begin_turn([turn.prompt for turn in turns], prefilled, may_continue)
        try:
            while unfinished := [sequence for sequence in sequences if sequence.finish_reason is None]:
                try:
                    self._run(unfinished)
                except torch.OutOfMemoryError:
                    if not self._back_off():
                        raise
        finally:
            self.prefix_cache.end_turn()

        for sequence in sequences:
            if sequence.is_broken:
                tokens = torch.tensor(sequence.tokens[:-1], dtype=torch.long)
                raise bad_logits_error(self._runner, sequence.turn.whole, tokens)
        return [sequence.completion() for sequence in sequences]

    def release(self) -> None:
        """Free the batch and its CUDA graphs."""
        self.batch = None

    def _run(self, sequences: list[Sequence]) -> None:
        """Decode the sequences from their first token to their last. After any error, the batch is freed."""
        keeps_batch = False
        try:
            self._add_requests(sequences)
            batch = self._open_batch()
            while self._waiting or self._swapped or batch.sequences:
                self._step(batch)
            batch.cache.clear()
            has_all_slots = batch.cache.shape.slots == self._first_shape.slots
            keeps_batch = has_all_slots and may_keep(self._runner, batch.nbytes)
        finally:
            self._waiting.clear()
            self._swapped.clear()
            if not keeps_batch:
                self.release()

    def _add_requests(self, sequences: list[Sequence]) -> None:
        """Queue a group for each prompt. Prompts that share a prefix wait next to each other."""
        prompts = self._prefix_tree.in_order(sequence.turn.prompt for sequence in sequences)
        groups = {prompt: SequenceGroup(prompt, []) for prompt in prompts}
        for sequence in sequences:
            sequence.restart()
            groups[sequence.turn.prompt].sequences.append(sequence)
        self._waiting.extend(groups.values())
        self._unfinished = len(sequences)
        self._packs = len(groups) >= MIN_PROMPTS_TO_PACK and self._backoff.slots == MAX_SLOTS
        self._fuse_after = self._unfused_tokens(max(sequence.limit for sequence in sequences))

    def _step(self, batch: RunningBatch) -> None:
        if (shape := self._better_shape(batch)) is not None:
            self._resize(batch, shape)
        elif self._can_admit(batch) and self._swapped:
            self._swap_in(batch)
        elif self._can_admit(batch):
            self._admit(batch)
        elif self._should_fuse(batch):
            batch.enable_fusion(self.fusions)
        else:
            self._decode(batch)

    def _can_admit(self, batch: RunningBatch) -> bool:
        if self._swapped:
            return len(batch.sequences) < batch.cache.shape.slots
        return bool(self._waiting) and batch.cache.room_for(self._waiting[0].prompt) > 0

    def _should_fuse(self, batch: RunningBatch) -> bool:
        return batch.weights is None and max(len(sequence.tokens) for sequence in batch.sequences) >= self._fuse_after

    def _better_shape(self, batch: RunningBatch) -> BatchShape | None:
        """Return a shape with longer slots if a row needs them, or with more slots if the long rows have ended."""
        next_rows = self._waiting[0].sequences if self._waiting else []
        needs = [self._length_after_decoding(sequence) for sequence in (*batch.sequences, *self._swapped)]
        tokens = max(needs + [len(sequence.turn.tokens) + 1 for sequence in next_rows], default=1)
        shape = self._budget.shape_at(self._first_shape, tokens, self._wanted_shape.completion_length, self._unfinished)
        now = batch.cache.shape
        has_rows_to_admit = bool(self._swapped or self._waiting)
        return shape if tokens > now.completion_length or (has_rows_to_admit and shape.slots > now.slots) else None

    def _length_after_decoding(self, sequence: Sequence) -> int:
        return sequence.length + int(min(self._interval, sequence.limit - len(sequence.tokens)))

    def _resize(self, batch: RunningBatch, shape: BatchShape) -> None:
        """Swap out the rows that the new shape has no slot for."""
        while len(batch.sequences) > shape.slots:
            sequence = batch.sequences.pop()
            slot = len(batch.sequences)
            sequence.turn_prefix = batch.cache.save(slot, sequence.length, offloaded=True)
            batch.cache.remove(slot, sequence.length)
            self._swapped.appendleft(sequence)
        batch.resize(shape)

    def _swap_in(self, batch: RunningBatch) -> None:
        sequence = self._swapped.popleft()
        assert sequence.turn_prefix is not None
        batch.add([sequence], sequence.turn_prefix)

    def _admit(self, batch: RunningBatch) -> None:
        """Give the free slots to the first waiting group."""
        group = self._waiting[0]
        if group.prefix is None and self._packs:
            self._prefill_next_together()
        if group.prefix is None:
            group.prefix = self._prefill(group.prompt)
        if not group.sequences[0].tokens:
            self._sample_first_tokens(group, group.prefix, batch)
        room = batch.cache.room_for(group.prompt)
        if group.sequences:
            batch.add(group.sequences[:room], group.prefix)
        del group.sequences[:room]
        if not group.sequences:
            self._waiting.popleft()  # which frees its prefix

    def _decode(self, batch: RunningBatch) -> None:
        """Decode until there is something else to do. Setting the model up for each token would slow the host."""
        keeps_turns = self.prefix_cache.keeps_turns
        with batch.decoding():
            while batch.sequences and not (
                self._better_shape(batch) or self._can_admit(batch) or self._should_fuse(batch)
            ):
                steps = min(self._interval, *(sequence.limit - len(sequence.tokens) for sequence in batch.sequences))
                for sampled in batch.decode(int(steps)):
                    self._append(batch.sequences, sampled)
                for slot, sequence in enumerate(batch.sequences):
                    if keeps_turns and sequence.finish_reason is not None:
                        offloaded = offloads_keys(self._runner, sequence.length)
                        self.prefix_cache.keep(sequence, batch.cache.save(slot, sequence.length, offloaded))
                batch.remove_finished()

    def _prefill(self, prompt: Prompt) -> Prefix:
        prefix = self.prefix_cache.held(prompt)
        if prefix is None:
            overrides = threaded_products(self._runner.structure) if len(prompt) <= SHORT_PROMPT else []
            with self._phases.running(PREFILL), override_attrs(overrides):
                prefix = self.prefix_cache.prefill(prompt)
        self.on_prompt_read()
        return prefix

    def _prefill_next_together(self) -> None:
        """Prefill the short prompts at the head of the queue in one pass. Each group holds its prefix."""
        groups, tokens = [], 0
        for group in self._waiting:
            tokens += len(group.prompt)
            if len(group.prompt) > MAX_PACKED_PROMPT or tokens > MAX_TOKENS or group.prefix is not None:
                break
            groups.append(group)
        if len(groups) < 2:
            return
        with self._phases.running(PREFILL):
            prefixes = self.prefix_cache.prefill_together([group.prompt for group in groups])
        for group in groups:
            if group.prompt in prefixes:
                group.prefix = prefixes[group.prompt]
                self.on_prompt_read()

    def _sample_first_tokens(self, group: SequenceGroup, prefix: Prefix, batch: RunningBatch) -> None:
        """Sample from a group's prefill. The sequences that end at their first token leave it, and take no slot."""
        slots = batch.cache.shape.slots
        in_first_turn = [sequence for sequence in group.sequences if not sequence.turn.tokens]
        for start in range(0, len(in_first_turn), slots):
            chunk = in_first_turn[start : start + slots]
            self._append(chunk, batch.first_tokens(chunk, prefix))
        for sequence in group.sequences:
            if sequence.turn.tokens:
                self._start_later_turn(sequence, prefix, batch)
        group.sequences = [sequence for sequence in group.sequences if sequence.finish_reason is None]

    def _start_later_turn(self, sequence: Sequence, prefix: Prefix, batch: RunningBatch) -> None:
        with self._phases.running(PREFILL):
            turn_prefix = self.prefix_cache.turn_prefix(sequence.turn, prefix)
        self._append([sequence], batch.first_tokens([sequence], turn_prefix))
        if sequence.finish_reason is None:
            sequence.turn_prefix = turn_prefix
        else:
            self.prefix_cache.keep(sequence, turn_prefix)

    def _append(self, sequences: list[Sequence], sampled: list[SampledToken]) -> None:
        """Give each unfinished sequence its next token, and finish those that end there."""
        running = []
        for sequence, token in zip(sequences, sampled, strict=True):
            if sequence.finish_reason is None:
                sequence.append(*token)
                running.append(sequence)
                if self.on_tokens:
                    self.on_tokens(sequence.tokens)
        stopped = self._stop_checker.have_stopped([one.turn for one in running], [one.tokens for one in running])
        for sequence, has_stopped in zip(running, stopped, strict=True):
            if has_stopped or sequence.is_broken:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) >= sequence.limit:
                sequence.finish_reason = "length"
            if sequence.finish_reason is not None:
                self._unfinished -= 1
                self.on_row_end()

    def _open_batch(self) -> RunningBatch:
        """Return the last call's batch if the waiting groups can use it, and otherwise a new one."""
        runner = self._runner
        sizes = {group.prompt: len(group.sequences) for group in self._waiting}
        longest = max(len(one.turn.tokens) + one.limit for group in self._waiting for one in group.sequences)
        limit = int(longest) if math.isfinite(longest) else None
        wanted = BatchShape.for_all(sizes, limit, self._slot_limit, runner.device, self.prefix_cache.keeps_turns)
        key = reuse_key(runner, self._sampling), self._slot_limit, self.uses_graphs
        if self.batch is None or key != self._reuse_key:
            self.release()
        elif not self._wanted_shape.covers(wanted):
            wanted = wanted.union(self._wanted_shape)
            self.release()
        self._slots = self.batch.cache.shape.slots if self.batch else 0

        first = self._waiting[0]
        first.prefix = self._prefill(first.prompt)  # which shows a new batch the shapes of the model's states
        if self.batch is not None:
            self.batch.refresh()
            return self.batch
        self._budget = decode_budget(runner, first.prefix)
        shape = self._first_shape = self._budget.first_shape(wanted)
        self._wanted_shape, self._reuse_key, self._slots = wanted, key, shape.slots
        sampler = make_sampler(runner, self._sampling, vocab_size=first.prefix.logits.shape[1])
        self.batch = RunningBatch(runner, KVCache(runner, shape, first.prefix), sampler)
        self.batch.graphs.enabled &= self.uses_graphs
        return self.batch

    def _unfused_tokens(self, limit: float) -> float:
        """Return how many tokens are decoded with the model's own modules, before fusion is enabled."""
        if gpu.is_gpu(self._runner.device):
            return 0
        if limit < MIN_TOKENS_FOR_FUSION:
            return math.inf
        can_stop = self._sampling.eos_token_id or self._sampling.stop_strings
        may_be_short = can_stop and self._sampling.min_new_tokens < UNFUSED_WARMUP_TOKENS
        return UNFUSED_WARMUP_TOKENS if may_be_short else 0

    @property
    def _interval(self) -> int:
        """The decode steps between two waits for the device."""
        if self.prefix_cache.keeps_turns:  # a step past a sequence's end would change its recurrent states and windows
            return 1
        return GPU_SYNC_INTERVAL if gpu.is_gpu(self._runner.device) else SYNC_INTERVAL

    @property
    def _slot_limit(self) -> int:
        return min(self.max_slots, self._backoff.slots)

    def _back_off(self) -> bool:
        """Halve the slots and drop the cached turns, for another try. Return False if nothing is left to give up."""
        if self._slots <= 1 and not self.prefix_cache.keeps_turns:
            self._backoff = _Backoff()  # fewer slots did not help, so later calls are not held to them
            return False
        self.prefix_cache.clear()
        if self._slots:
            self._backoff.lower_to(max(1, self._slots // 2))
        warn_once(f"Sampling ran out of memory, and goes on for now with at most {self._slot_limit} rows at a time.")
        return True
