"""The memory plan of a run: the peak of each phase of a step on a given card, and what waits on the host.

It needs no weights. Wherever the engine has a choice, as between the GPU and the host for a prompt's keys, or in the
number of rows that decode at once, the plan calls the code that the engine chooses with.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fastmm.engine.attention.tiles import LONG_PASS
from fastmm.engine.generation.batch_shape import MAX_SLOTS, BatchShape
from fastmm.engine.memory.budgets import keys_fit
from fastmm.engine.memory.decode_budget import DecodeBudget
from fastmm.engine.memory.state_size import StateSize
from fastmm.engine.prefill import packed_prefill
from fastmm.engine.scoring.packed_forward import MAX_COPIED_KEYS
from fastmm.training.memory.activations import Activations
from fastmm.training.memory.shapes import Lengths, ModelSize, RunShape
from fastmm.training.memory.weights import Weights
from fastmm.training.scoring import NO_GRAD_TOKENS
from fastmm.utils import gpu, memory

_BYTES_PER_LOGIT = 8  # in a decoding step


@dataclass(frozen=True)
class Plan:
    """Bytes, for one process and its fullest card."""

    resident: Mapping[str, float]  # what every phase holds, by its parts
    phases: Mapping[str, float]  # the peak of each, with what is resident
    host: float  # what is offloaded at the most
    rows_at_full_length: int  # that decode at once, or 0 if nothing is sampled

    @property
    def peak(self) -> float:
        return max(self.phases.values())


def plan(
    model: ModelSize,
    shape: RunShape,
    lengths: Lengths,
    card: float,
    dtype: torch.dtype,
    teacher: ModelSize | None = None,
) -> Plan:
    """Plan a step in which every row has these lengths, on a card of `card` bytes whose fastest type is `dtype`."""
    return _Step(model, teacher, shape, lengths, card, shape.dtype or dtype).plan()


@dataclass(frozen=True)
class _Decoding:
    peak: float = 0
    kept: float = 0  # through the other phases
    swapped: float = 0  # to the host
    slots: int = 0  # at the end


@dataclass(frozen=True)
class _Step:
    model: ModelSize
    teacher: ModelSize | None
    shape: RunShape
    lengths: Lengths
    card: float
    dtype: torch.dtype

    def plan(self) -> Plan:
        shape = self.shape
        between = self.resident + self.features + self.decoding.kept
        phases = {}
        if shape.samples:
            phases["sampling"] = self.sampling()
        if shape.has_reference or self.teacher:
            phases["reference"] = between + self.reference()
        phases["policy"] = between + self.weights.gradients + self.policy()
        phases["optimizer"] = between + self.weights.gradients
        return Plan(self.weights.resident, phases, self.host(), self.decoding.slots)

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.model, self.teacher, self.shape, self.card, self.dtype)

    @property
    def resident(self) -> float:
        return sum(self.weights.resident.values())

    # The rows of a step

    @cached_property
    def activations(self) -> Activations:
        return Activations(self.model, self.dtype, is_quantised=self.model.bits(self.shape) < 16)

    @cached_property
    def size(self) -> StateSize:
        """The states of one card's layers."""
        return StateSize.of_config(self.model.config, self.dtype).share(1 / self.shape.cards)

    @property
    def prompt(self) -> int:
        """The tokens that are prefilled for a row. A row that shares nothing is prefilled whole."""
        is_whole = self.shape.group == 1 and not self.shape.samples
        return self.lengths.prompt + is_whole * self.lengths.completion

    @property
    def completion(self) -> int:
        return self.lengths.prompt + self.lengths.completion - self.prompt

    @property
    def prompts(self) -> int:
        """The prompts of a micro-batch. Groups that do not divide it, nor it them, straddle its ends."""
        rows, group = self.shape.micro_batch, self.shape.group
        return math.ceil(rows / group) + bool(rows % group and group % rows)

    @property
    def all_rows(self) -> int:
        return self.shape.micro_batch * self.shape.micro_batches

    @property
    def all_prompts(self) -> int:
        return math.ceil(self.all_rows / self.shape.group)

    @property
    def features(self) -> float:
        """A frozen encoder's outputs, which last for the step."""
        return 0 if self.shape.trains_encoder else self.activations.features(self.all_prompts * self.lengths.media)

    def keys(self, prompts: int, beside: float = 0) -> float:
        """The keys of prompts that are prefilled together, or 0 if they wait on the host."""
        free = self.card - self.resident - self.decoding.kept - beside
        return self._keys_within(prompts, free)

    def _keys_within(self, prompts: int, free: float) -> float:
        tokens = prompts * self.prompt
        return self.size.per_token * tokens if keys_fit(self.size, tokens, free) else 0

    def prefill(self) -> float:
        """One prompt's forward, or that of a pack of short ones."""
        activations, media = self.activations, self.lengths.media
        decoder = activations.forward(self._prefill_pass) + activations.beside_the_decoder(media)
        if not self.shape.trains_encoder:
            return decoder
        return max(decoder + activations.features(media), activations.encoder(media, with_gradient=False))

    @property
    def _prefill_pass(self) -> int:
        return self.prompt * max(1, min(self.prompts, packed_prefill.MAX_TOKENS // self.prompt))

    def _completion_pass(self, rows: int) -> tuple[int, int]:
        """The tokens of one pass of completions, and the keys of prompts that its attention holds copies of."""
        if not self.completion:
            return 0, 0
        rows = max(1, min(rows, LONG_PASS // self.completion))
        copied = rows * self.prompt
        return rows * self.completion, copied if copied <= MAX_COPIED_KEYS else self.prompt

    # The phases

    @cached_property
    def decoding(self) -> _Decoding:
        """Follow a batch whose rows all reach their limit."""
        shape, limit = self.shape, self.lengths.completion
        if not shape.samples:
            return _Decoding()
        free = self.card - self.resident
        free -= self._keys_within(self.prompts, free) + self.activations.features(self.lengths.media)
        keepable = memory.keepable_bytes(gpu.Memory(int(free), int(self.card)))
        budget = DecodeBudget(self.size, memory.DECODE_SHARE * max(0, free), keepable, state_copies=2)
        groups = [self.prompt] * self.all_prompts, [shape.group] * self.all_prompts
        wanted = BatchShape.for_lengths(*groups, limit, MAX_SLOTS, on_gpu=True, may_continue=False)
        first = last = budget.first_shape(wanted)
        peak, swapped = budget.bytes_of(first), 0.0
        while last.completion_length < wanted.completion_length:
            before = last
            last = budget.shape_at(first, before.completion_length + 1, wanted.completion_length, first.slots)
            peak = max(peak, budget.bytes_of(last))
            swapped += (before.slots - last.slots) * self.size.own_keys(before.completion_length)
        copies = self._decoding_weights(free)
        held = budget.bytes_of(last) + copies
        peak += copies + first.slots * (self.size.per_row + _BYTES_PER_LOGIT * self.size.vocabulary)
        is_kept = last.slots == first.slots and held <= keepable
        return _Decoding(peak, held if is_kept else 0, swapped, last.slots)

    def _decoding_weights(self, free: float) -> float:
        """Decoding's own copy of the adapter, or of weights that train in fp32 if there is room."""
        if self.shape.rank is not None:
            return self.weights.trained * self.dtype.itemsize / self.shape.cards
        return self.weights.casts if self.weights.casts <= free - memory.GPU_RESERVE * self.card else 0

    def sampling(self) -> float:
        decoding = self.decoding
        ahead = self.keys(self.prompts)
        has_later_prompts = self.all_prompts > self.prompts
        from_the_last_step = 0 if self.shape.is_first_step else decoding.kept
        beside_a_prefill = decoding.peak + self.keys(1, decoding.peak) if has_later_prompts else from_the_last_step
        prefilling = beside_a_prefill + self.prefill() + self.weights.casts
        return self.resident + self.features + ahead + max(decoding.peak, prefilling)

    def reference(self) -> float:
        activations, rows = self.activations, self.shape.micro_batch if self.shape.samples else 1
        rows = min(max(rows, NO_GRAD_TOKENS // (self.prompt + self.completion)), self.all_rows)
        prompts = math.ceil(rows / self.shape.group)
        ahead = self.keys(self.prompts) if self.shape.samples else 0
        own = self.keys(prompts, ahead)
        tokens, copied = self._completion_pass(rows)
        finished = (rows * self.completion - tokens) * activations.state
        logprobs = activations.logprobs(rows * self.lengths.completion, with_gradient=False)
        return ahead + own + max(self.prefill(), finished + activations.forward(tokens, copied), logprobs)

    def policy(self) -> float:
        shape, activations, rows = self.shape, self.activations, self.shape.micro_batch
        keys = self.keys(self.prompts)
        key_gradients = keys if self.completion else 0
        sums = 2 * key_gradients  # in fp32
        has_earlier_sums = rows < shape.group
        tokens, copied = self._completion_pass(rows)
        waiting = (rows * self.completion - tokens) * activations.state  # the gradients of the other passes
        stages = [
            keys + self.prefill(),
            keys + has_earlier_sums * sums + activations.logprobs(rows * self.lengths.completion, with_gradient=True),
            keys + has_earlier_sums * sums + key_gradients + waiting + activations.backward(tokens, copied),
            keys + key_gradients + sums,
            key_gradients + activations.backward(self._prefill_pass) + activations.features(self._trained_media),
        ]
        if self._trained_media:
            media = self.lengths.media
            stages.append(activations.encoder(media, with_gradient=True) + activations.features(media))
        if shape.rank is None:  # the embeddings' gradient arrives whole, and is then added to the one so far
            stages.append(2 * self.model.config.vocab_size * self.model.width * self.weights.itemsize)
        return max(stages)

    def host(self) -> float:
        is_offloaded = not self.keys(self.prompts)
        keys = is_offloaded * self.size.per_token * self.shape.cards * self.prompts * self.prompt
        in_training = self._layer_inputs + keys * (3 if self.completion else 1)
        return max(in_training, keys + self.decoding.swapped * self.shape.cards)

    @property
    def _trained_media(self) -> int:
        return self.shape.trains_encoder * self.prompts * self.lengths.media

    @property
    def _layer_inputs(self) -> float:
        tokens = self.prompts * self.prompt + self.shape.micro_batch * self.completion
        return self.activations.layer_inputs(tokens, self._trained_media)
