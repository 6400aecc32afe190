"""The data loader: each prompt is fetched once, and its media are decoded in the background before it is needed.

TRL's sampler asks for every row `num_generations` times, and for the whole batch again at every micro-step.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from fastmm.data.rows import NUMBER, READ_ERRORS, unreadable, with_pictures
from fastmm.errors import RowError
from fastmm.notices import warn_once
from fastmm.prompts.messages import same
from fastmm.scoped import override_attr

TICKET = "fastmm_ticket"
_FAULT = "fastmm_fault"


@dataclass(frozen=True, eq=False)
class Ticket:
    """Stands in each row of a group for their one prompt."""

    number: int | None  # the row's, in its dataset
    prompt: Future[Any]  # with its media in place and decoded, or a RowError
    feed: "Feed"


class Feed(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, rows: Any, prepare: Callable[[Mapping[str, Any]], Any], threads: int) -> None:
        self._rows, self._prepare = rows, prepare
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="fastmm-media")
        self._fetched: dict[int, dict[str, Any]] = {}
        self._issued: dict[Any, tuple[dict[str, Any], dict[str, Any]]] = {}  # as fetched, and with its ticket

    @property
    def indexable(self) -> bool:
        return not isinstance(self._rows, torch.utils.data.IterableDataset)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> dict[str, Any]:
        try:
            return {**self._rows[number], NUMBER: number}
        except READ_ERRORS as error:  # raised when its turn comes, and not while an earlier step is still to run
            return {NUMBER: number, _FAULT: unreadable(self._rows, number, error)}

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        self._fetched = {number: self._fetched.get(number) or self[number] for number in dict.fromkeys(numbers)}
        return [self._fetched[number] for number in numbers]

    def collate(self, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give each row its ticket. The loader runs a batch ahead, so decoding overlaps the step before."""
        issued, batch = dict(self._issued), []
        for row in rows:
            known = issued.get(row.get(NUMBER))
            if known is None or not same(known[0], row):
                known = issued[row.get(NUMBER)] = row, self._with_ticket(row)
            batch.append(dict(known[1]))
        self._issued = {row.get(NUMBER): issued[row.get(NUMBER)] for row in rows}
        return batch

    def row_after(self, number: int, distance: int) -> dict[str, Any]:
        """Another row, with its ticket, in place of one that is skipped."""
        return self._with_ticket(self[(number + distance) % len(self)])

    def _with_ticket(self, row: dict[str, Any]) -> dict[str, Any]:
        number = row.get(NUMBER)
        try:
            row = with_pictures(row)
        except RowError as error:
            row = {_FAULT: error}
        row = {name: value for name, value in row.items() if name != NUMBER}
        ticket = Ticket(number, self._pool.submit(self._prepared, row), self)
        weakref.finalize(ticket, ticket.prompt.cancel)  # resuming reads past many rows without using them
        return {**row, TICKET: ticket}

    def _prepared(self, row: dict[str, Any]) -> Any:
        if _FAULT in row:
            raise row[_FAULT]
        return self._prepare(row)


def loader(trainer: Any, build: Callable[..., Any], *, dataset: Any, **options: Any) -> Any:
    """`dataloader_num_workers` becomes the number of decoding threads, which share their frames without copying."""
    args = trainer.args
    feed = Feed(dataset, trainer.fastmm.intake.prepare, max(1, args.dataloader_num_workers))
    unset = ("dataloader_prefetch_factor", "dataloader_multiprocessing_context")
    off = ("dataloader_persistent_workers", "dataloader_pin_memory", "remove_unused_columns")
    if args.remove_unused_columns:
        warn_once("remove_unused_columns=True is ignored: it would drop the video, audio and reward columns.")
    with ExitStack() as stack:
        for name, value in {"dataloader_num_workers": 0, **dict.fromkeys(unset), **dict.fromkeys(off, False)}.items():
            stack.enter_context(override_attr(args, name, value))
        stack.enter_context(override_attr(trainer, "data_collator", feed.collate))
        return build(dataset=feed if feed.indexable else dataset, **options)
