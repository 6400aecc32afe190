"""Dynamic sampling, as in DAPO: a group whose rewards are all equal teaches nothing, and another takes its place.

TRL makes each rollout whole, with its rewards and advantages. Those of a group depend on no other group, so the groups
of several rollouts can be put together, and the update is the plain one for those that are kept.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.functional import pad

from fastmm.patches.online.adapter import SAMPLES, TrlAdapter
from fastmm.patches.online.rows import LoadedRow
from fastmm.patches.online.state import Rollout, RunState, holds_samples
from fastmm.patches.trainer.adapter import Batch
from fastmm.rewards.calling import varies
from fastmm.training.prefetch import PENDING, PrefetchingDataset

MakeRollout = Callable[[list[Batch]], Batch]  # TRL's own method


@dataclass(frozen=True)
class ScoredRollout:
    """A rollout as TRL hands it to training, with what it came from."""

    batch: Batch
    rows: list[LoadedRow]
    rewards: Tensor  # (rows of all processes, reward functions)

    @classmethod
    def make(cls, run: RunState, make_rollout: MakeRollout, rows: list[Batch]) -> "ScoredRollout | Batch":
        """Make a rollout. If a subclass has made it without fastmm's samples, return just its batch."""
        run.rewards = None
        batch = make_rollout(rows)
        if holds_samples(batch.get(run.trl.carrier)):
            batch[SAMPLES] = batch.pop(run.trl.carrier)
        if run.rewards is None or SAMPLES not in batch:
            return batch
        return cls(batch, list(run.rows), run.rewards)


def refuse_unsupported(trl: TrlAdapter) -> None:
    setting = trl.batch_dependent_advantages
    if trl.resamples and setting:
        raise ValueError(
            f"dynamic_sample=True cannot go with {setting}, under which the groups that are dropped would still shape "
            "the advantages of the others. Leave one of the two out."
        )


def resample(run: RunState, make_rollout: MakeRollout, rows: list[Batch], first: ScoredRollout) -> ScoredRollout:
    """Replace the groups whose rewards are all equal. Any that is left after `max_resample_times` rounds stays."""
    trl = run.trl
    dataset, unused = _further_rows(trl, rows)
    kept, replaced = first, 0
    for _ in range(trl.args.max_resample_times):
        flat = _without_spread(trl, kept.rewards)
        # With several processes a group may lie in two, so all places are sampled again, and each group keeps its own.
        places = flat if trl.accelerator.num_processes == 1 else list(range(len(kept.rewards) // trl.group_size))
        if not flat or len(unused) < len(places):
            break
        further = _own_share(trl, dataset, [unused.pop() for _ in places])
        new = ScoredRollout.make(run, make_rollout, further)
        assert isinstance(new, ScoredRollout)
        also_flat = _without_spread(trl, new.rewards)
        moves = {place: group for group, place in enumerate(places) if place in flat and group not in also_flat}
        kept = _with_groups(trl, kept, new, moves)
        replaced += len(moves)

    trl.metrics["dynamic_sample/replaced_groups"].append(replaced)
    trl.metrics["dynamic_sample/groups_without_spread"].append(len(_without_spread(trl, kept.rewards)))
    run.rows, run.rewards, run.rollout = kept.rows, kept.rewards, Rollout(kept.batch[SAMPLES])
    return kept


def _further_rows(trl: TrlAdapter, rows: Sequence[Batch]) -> tuple[PrefetchingDataset, list[int]]:
    """Draw the numbers of other rows. They follow from the seed and the step, so a resumed run draws the same."""
    pending = rows[0].get(PENDING)
    if pending is None or not pending.dataset.is_indexable:
        raise ValueError(
            "dynamic_sample=True draws further rows by their numbers, which a stream or a subclass's own data loader "
            "does not have. Give a list or a Dataset, such as list(stream.take(10_000))."
        )
    in_batch = gather_object([row[PENDING].number for row in rows])
    wanted = len(in_batch) // trl.group_size * (trl.args.max_resample_times + 1)
    generator = np.random.default_rng([trl.args.seed, trl.micro_step])
    drawn = generator.choice(len(pending.dataset), min(wanted, len(pending.dataset)), replace=False).tolist()
    return pending.dataset, [number for number in drawn if number not in in_batch]


def _own_share(trl: TrlAdapter, dataset: PrefetchingDataset, numbers: Sequence[int]) -> list[Batch]:
    """A group for each of these rows, split among the processes as TRL's data loader would."""
    share = np.repeat(numbers, trl.group_size).reshape(trl.accelerator.num_processes, -1)[trl.accelerator.process_index]
    fetched = {number: dataset.row_after(number, 0) for number in dict.fromkeys(share.tolist())}
    return [dict(fetched[number]) for number in share.tolist()]


def _without_spread(trl: TrlAdapter, rewards: Tensor) -> list[int]:
    return (~varies(trl.total_rewards(rewards).view(-1, trl.group_size))).nonzero()[:, 0].tolist()


def _with_groups(trl: TrlAdapter, old: ScoredRollout, new: ScoredRollout, moves: Mapping[int, int]) -> ScoredRollout:
    """Return `old` with some groups replaced. `moves` maps each place in `old` to a group of `new`."""
    size = trl.group_size
    sources = {place * size + row: group * size + row for place, group in moves.items() for row in range(size)}
    rewards = old.rewards.clone()
    rewards[list(sources)] = new.rewards[list(sources.values())]

    count = len(old.rows)
    start = trl.accelerator.process_index * count
    # Indices into this process's old rows, followed by its new ones.
    order = [count + sources[start + row] - start if start + row in sources else row for row in range(count)]
    batch = {name: _joined(name, old.batch[name], new.batch[name], order) for name in old.batch if name in new.batch}
    return ScoredRollout(batch, _joined("rows", old.rows, new.rows, order), rewards)


def _joined(name: str, old: Any, new: Any, order: list[int]) -> Any:
    if isinstance(old, list):
        both = [*old, *new]
        return [both[index] for index in order]
    if not isinstance(old, Tensor) or old.ndim == 0:  # the same for all rows
        return old
    shape = [max(sizes) for sizes in zip(old.shape[1:], new.shape[1:], strict=True)]
    return torch.cat([_padded(name, old, shape), _padded(name, new, shape)])[order]


def _padded(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Pad a batch's entry to `shape`: prompts on the left, and vLLM's candidate tokens with -1, which means none."""
    sides = []
    for own, wanted in zip(tensor.shape[:0:-1], reversed(shape), strict=True):
        sides += [wanted - own, 0] if name.startswith("prompt_") else [0, wanted - own]
    return pad(tensor, sides, value=-1 if name == "sampling_mask" else 0) if sides else tensor
