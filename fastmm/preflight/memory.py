"""What `fastmm check` says of a run's memory: its plan, whether it fits the card, and the least that would mend it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil
import torch

from fastmm.models.loading.hardware import choose_dtype
from fastmm.training.memory.plan import Plan, plan
from fastmm.training.memory.shapes import Lengths, ModelSize, RunShape
from fastmm.utils import gpu

T4_GB = 15.8
LARGEST_WITHOUT_BF16_GB = 16  # a card that is named by its size alone is taken for a T4 up to this, and else for newer
USABLE_SHARE = 0.9  # of a card, or of the host. CUDA's context and the allocator's gaps take the rest
SHORTEST = 256  # tokens. No length is advised below this


@dataclass(frozen=True)
class Machine:
    """What a run is planned for."""

    card: str  # in words
    total: float  # bytes of the card
    dtype: torch.dtype
    host: float = math.inf  # bytes for each process, if it is this machine

    @classmethod
    def of(cls, gigabytes: float | None, processes: int = 1) -> "Machine":
        """A card of this size: by default this machine's, or else a T4."""
        if gigabytes is not None:
            dtype = torch.float16 if gigabytes <= LARGEST_WITHOUT_BF16_GB else torch.bfloat16
            return cls(f"a card of {gigabytes:g} GB", gigabytes * 1e9, dtype)
        memory = gpu.memory(gpu.default_device())
        if memory is None:
            card = f"a T4 of {T4_GB} GB (there is no GPU here; --gpu_memory plans for another)"
            return cls(card, T4_GB * 1e9, torch.float16)
        card = f"this {gpu.card(gpu.default_device()).name} of {memory.total / 1e9:.1f} GB"
        return cls(card, memory.total, choose_dtype(None), psutil.virtual_memory().total / processes)

    def load(self, planned: Plan) -> float:
        """The share of the usable memory that a plan takes: of the card's, or of the host's if that is more."""
        return max(planned.peak / self.total, planned.host / self.host) / USABLE_SHARE


@dataclass(frozen=True)
class _Change:
    topic: str
    words: str
    shape: RunShape
    lengths: Lengths


def verdict(model: ModelSize, teacher: ModelSize | None, shape: RunShape, lengths: Lengths, machine: Machine) -> str:
    """A paragraph with the plan, whether it fits, and if not what to change."""

    def plan_of(shape: RunShape, lengths: Lengths) -> Plan:
        return plan(model, shape, lengths, machine.total, machine.dtype, teacher)

    planned = plan_of(shape, lengths)
    lines = _described(planned, shape, lengths)
    if machine.load(planned) <= 1:
        return "\n".join([*lines, f"The run fits {machine.card}."])
    fits_the_card = planned.peak <= USABLE_SHARE * machine.total
    lines.append(f"The run will not fit {f'{_gb(machine.host)} of host memory' if fits_the_card else machine.card}.")

    # The first change that is enough. Until there is one, the change that saves the most is made, and others follow.
    made: dict[str, str] = {}
    while changes := list(_changes(model, shape, lengths)):
        loads = [machine.load(plan_of(change.shape, change.lengths)) for change in changes]
        enough = [change for change, load in zip(changes, loads, strict=True) if load <= 1]
        change = enough[0] if enough else _first_step(changes, loads, machine.load(plan_of(shape, lengths)))
        made[change.topic], shape, lengths = change.words, change.shape, change.lengths
        if enough:
            peak = _gb(plan_of(shape, lengths).peak)
            return "\n".join([*lines, f"  It fits, with a peak of {peak}, with {', and '.join(made.values())}."])
    return "\n".join([*lines, "  No setting mends that. Choose a smaller model, or spread it with --device_map auto."])


def _first_step(changes: list[_Change], loads: list[float], now: float) -> _Change:
    """Of changes that are each too little, the first that saves at least half as much as any."""
    halfway = (now + min(loads)) / 2
    return next(change for change, load in zip(changes, loads, strict=True) if load <= max(halfway, min(loads)))


def _described(planned: Plan, shape: RunShape, lengths: Lengths) -> list[str]:
    where = f" on each of {shape.cards} cards" if shape.cards > 1 else ""
    resident = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in planned.resident.items())
    lines = [f"Memory{where}, for rows of {lengths.prompt:,} + {lengths.completion:,} tokens:"]
    lines.append(f"  {'always':<10}{_gb(sum(planned.resident.values())):>9}  ({resident})")
    lines += [f"  {name:<10}{_gb(peak):>9}" for name, peak in planned.phases.items()]
    if 0 < planned.rows_at_full_length < shape.micro_batch * shape.micro_batches:
        lines[2] += f"  (rows of the full length decode {planned.rows_at_full_length} at a time)"
    return [*lines, f"  {'the host':<10}{_gb(planned.host):>9}  (what is offloaded)"]


def _changes(model: ModelSize, shape: RunShape, lengths: Lengths) -> Iterator[_Change]:
    """Each change that saves memory. Those that change the result least come first, and the small before the large."""
    rows_in_a_row = 1 if shape.samples else shape.group  # DPO's batch size counts pairs
    rows = shape.micro_batch // rows_in_a_row
    for fewer in (size for size in range(rows - 1, 0, -1) if rows * shape.micro_batches % size == 0):
        count = rows * shape.micro_batches // fewer
        words = f"--per_device_train_batch_size {fewer} --gradient_accumulation_steps {count}"
        yield _Change("batch", words, replace(shape, micro_batch=fewer * rows_in_a_row, micro_batches=count), lengths)
    if not shape.has_8bit_optimizer:
        yield _Change("optim", "--optim adamw_8bit", replace(shape, has_8bit_optimizer=True), lengths)
    if shape.rank is None:
        lora = replace(shape, rank=RunShape.rank, bits=None, trains_encoder=False)
        yield _Change("full", "LoRA in place of --full_finetuning", lora, lengths)
    elif model.bits(shape) > 4:
        yield _Change("bits", "--load_in_4bit in place of a higher precision", replace(shape, bits=4), lengths)
    if shape.rank is not None and shape.trains_encoder:
        yield _Change("encoder", "--finetune_vision_layers false", replace(shape, trains_encoder=False), lengths)
    for tokens in _shorter(lengths.media):
        words = f"a --max_pixels or a --video_max_frames that leaves a row's media {tokens} tokens"
        yield _Change("media", words, shape, replace(lengths, media=tokens))
    for tokens in _shorter(lengths.completion):
        words = f"--max_completion_length {tokens}" if shape.samples else f"answers of at most {tokens} tokens"
        yield _Change("completion", words, shape, replace(lengths, completion=tokens))
    for tokens in _shorter(lengths.text):
        yield _Change("text", f"prompts with at most {tokens} tokens of text", shape, replace(lengths, text=tokens))


def _shorter(tokens: int) -> Iterator[int]:
    """Round lengths below this one, each about an eighth less than the last."""
    while (tokens := tokens * 7 // 8 // SHORTEST * SHORTEST) >= SHORTEST:
        yield tokens


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
