"""Which process gets which rows, in the trainers of given completions.

accelerate deals batches out in turn, and fills the last round with rows from the start. That parts rows which share a
picture, so that each process reads it, and makes an evaluation count some rows twice.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import recursively_apply
from torch import Tensor, cat
from torch.utils.data import DataLoader
from transformers import Trainer

from fastmm.data.columns import column_media
from fastmm.data.fingerprints import fingerprint
from fastmm.data.messages import media_parts
from fastmm.data.rows import Rows, without_media
from fastmm.utils import patching, processes
from fastmm.utils.scoped import override_attr

_CONVERSATIONS = ("prompt", "messages", "conversations")
_OPENING = 256  # characters. Prompts without media that begin with the same ones are taken to share a prefix


class _RelatedRowsTogether(BatchSamplerShard):
    """Gives the rows of a step that share a prefix to one process, as far as equal shares allow."""

    micro_batches: int
    key_of: Callable[[int], Hashable]

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(self.batch_sampler)  # drawn once, for all processes
        dealt = [BatchSamplerShard.__iter__(self._as_process(index, batches)) for index in range(self.num_processes)]
        while any(step := [list(islice(own, self.micro_batches)) for own in dealt]):
            shares = regrouped([list(chain.from_iterable(own)) for own in step], cache(self.key_of))
            rows = iter(shares[self.process_index])
            yield from (list(islice(rows, len(batch))) for batch in step[self.process_index])

    def _as_process(self, index: int, batches: list[list[int]]) -> BatchSamplerShard:
        other = copy.copy(self)
        other.process_index, other.batch_sampler = index, batches
        return other


def regrouped(shares: list[list[int]], key_of: Callable[[int], Hashable]) -> list[list[int]]:
    """The same rows in shares of the same sizes, with those of one key together. The largest groups go first."""
    groups: dict[Hashable, list[int]] = {}
    for row in chain.from_iterable(shares):
        groups.setdefault(key_of(row), []).append(row)
    placed: list[list[int]] = [[] for _ in shares]
    for group in sorted(groups.values(), key=len, reverse=True):
        while group:
            room = [len(share) - len(own) for share, own in zip(shares, placed, strict=True)]
            emptiest = room.index(max(room))
            placed[emptiest] += group[: room[emptiest]]
            group = group[room[emptiest] :]

    def reads(candidate: list[list[int]]) -> int:
        return sum(len(set(map(key_of, share))) for share in candidate)

    return min(shares, placed, key=reads)


def keep_related_rows_together(trainer: Trainer, loader: DataLoader[Any], rows: Rows) -> None:
    """Change a training loader in place, unless the update depends on which of a step's rows share a micro-batch."""
    shard, trl = _shard_of(loader), trainer.fastmm.trl
    is_mean_over_the_step = trl.method == "DPO" or (trl.method == "SFT" and trl.args.average_tokens_across_devices)
    if shard is None or not is_mean_over_the_step or trl.has_aux_loss or trl.needs_own_forward(is_training=True):
        return
    readable = without_media(rows)
    if not isinstance(readable, tuple):  # as it is for rows that can be read only once
        shard.__class__ = _RelatedRowsTogether
        shard.micro_batches = trainer.args.gradient_accumulation_steps
        shard.key_of = partial(_prefix_key, readable)


def _prefix_key(rows: Rows, number: int) -> Hashable:
    """What a row shares with others: its media, or without any, the opening of its prompt. Nothing is decoded."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # a bad row is reported when it is read
        row: Mapping[str, Any] = rows[number]
        conversation = next((row[name] for name in _CONVERSATIONS if row.get(name)), "")
        media = [*chain.from_iterable(column_media(row).values())]
        media += [part.get(part["type"]) for part in media_parts(conversation)]
        return fingerprint(media) if media else str(conversation)[:_OPENING]
    return (number,)


class _WithoutPadding(BatchSamplerShard):
    """Deals the batches that one process would make. One that gets none in the last round repeats the last batch."""

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(self.batch_sampler)
        for start in range(0, len(batches), self.num_processes):
            yield batches[min(start + self.process_index, len(batches) - 1)]


def patch_evaluation(trainer_class: type[Trainer]) -> None:
    reason = "Count no row twice in an evaluation that several processes share."
    patching.patch(trainer_class, "evaluation_loop", reason, _evaluation_loop)


def _evaluation_loop(
    trainer: Trainer, loop: Callable[..., Any], loader: DataLoader[Any], *args: Any, **kwargs: Any
) -> Any:
    """Evaluate so that each row counts once, and the loss is that of one process."""
    shard = _shard_of(loader)
    if shard is None or shard.drop_last or not shard.even_batches:
        return loop(loader, *args, **kwargs)
    accelerator, gather = trainer.accelerator, trainer.accelerator.gather
    busy = len(shard.batch_sampler) % shard.num_processes or shard.num_processes  # in the last round

    def gather_real_rows(values: Any) -> Any:
        if not accelerator.gradient_state.end_of_dataloader:
            return gather(values)
        return recursively_apply(partial(_of_the_first, busy), values, error_on_other_type=True)

    with (
        _as_class(shard, _WithoutPadding),
        override_attr(accelerator, "gather", gather_real_rows),
        override_attr(trainer.args, "average_tokens_across_devices", False),  # each batch's loss is its own mean
    ):
        return loop(loader, *args, **kwargs)


def _of_the_first(count: int, tensor: Tensor) -> Tensor:
    """Join the tensors of the first `count` processes, which may differ in their number of rows."""
    own = tensor.detach().cpu().clone()
    return cat(processes.gather(own if own.ndim else own[None])[:count]).to(tensor.device)


@contextmanager
def _as_class(shard: BatchSamplerShard, kind: type) -> Iterator[None]:
    """A finished `DataLoader` refuses another batch sampler, so the one that it has changes its class."""
    shard.__class__ = kind
    try:
        yield
    finally:
        shard.__class__ = BatchSamplerShard


def _shard_of(loader: DataLoader[Any]) -> Any:
    """accelerate's sampler, if it deals whole batches of one size to every process of the job."""
    shard: Any = getattr(loader, "batch_sampler", None)
    is_plain = type(shard) is BatchSamplerShard and not shard.split_batches and shard.batch_size
    return shard if is_plain and shard.num_processes == processes.count() > 1 else None
