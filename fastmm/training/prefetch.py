"""Prefetching: each row is fetched once, and its media are decoded in the background before it is needed.

A sampler of groups asks for every row once for each completion, and for the whole batch again at every micro-step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from fastmm.data.columns import same
from fastmm.data.messages import Row
from fastmm.data.rows import NUMBER, READ_ERRORS, unreadable, with_pictures
from fastmm.utils.errors import RowError

PENDING = "fastmm_pending"  # the entry of a fetched row that holds its `PendingRow`
_ERROR = "fastmm_error"


@dataclass(frozen=True, eq=False)
class PendingRow:
    """A row whose media are being decoded. All the rows of a group hold the same one."""

    number: int | None  # in its dataset
    prefetched: Future[Any]  # what a background thread has made of it. It raises a RowError for a bad row
    dataset: PrefetchingDataset


class PrefetchingDataset(Dataset[Row]):
    """Wraps the user's dataset, and starts decoding each row as it is collated.

    `repeats` is how many times in a row the sampler gives each batch. An evaluation has None, and keeps no batch,
    since accelerate holds on to every loader that it has seen.
    """

    def __init__(self, decode: Callable[[Row], object], threads: Executor, repeats: int | None, rows: Any) -> None:
        self._rows = rows
        self._decode = decode
        self._threads = threads
        self._repeats = repeats
        self._repeats_left = 0
        # Both hold the latest batch, by row number. `_collated` has each row as it was fetched and as it was given out.
        self._fetched: dict[int, Row] = {}
        self._collated: dict[int | None, tuple[Row, Row]] = {}

    @property
    def is_indexable(self) -> bool:
        return not isinstance(self._rows, IterableDataset)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Row:
        try:
            return {**self._rows[number], NUMBER: number}
        except READ_ERRORS as error:  # raised when its turn comes, and not while an earlier step is still to run
            return {NUMBER: number, _ERROR: unreadable(self._rows, number, error)}

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        """Fetch each row once for each rollout, so that a random transform is drawn once for its whole group."""
        fetched = self._fetched
        if not self._repeats_left or fetched.keys() != set(numbers):
            fetched = {number: self[number] for number in dict.fromkeys(numbers)}
            self._repeats_left = self._repeats or 1
        self._repeats_left -= 1
        self._fetched = fetched if self._repeats_left else {}
        return [fetched[number] for number in numbers]

    def collate(self, rows: Sequence[Row]) -> list[Row]:
        """Give each row its `PendingRow`. The loader runs a batch ahead, so decoding overlaps the step before."""
        collated: dict[int | None, tuple[Row, Row]] = {}
        batch = []
        for row in rows:
            number = row.get(NUMBER)
            known = collated.get(number) or self._collated.get(number)
            if known is None or not same(known[0], row):
                known = (row, self._start_decoding(row))
            collated[number] = known
            batch.append(dict(known[1]))
        if self._repeats is not None:
            self._collated = collated
        return batch

    def row_after(self, number: int, distance: int) -> Row:
        """Another row, in place of one that is skipped."""
        return self._start_decoding(self[(number + distance) % len(self)])

    def _start_decoding(self, row: Row) -> Row:
        number = row.get(NUMBER)
        try:
            row = dict(with_pictures(row))
        except RowError as error:
            row = {_ERROR: error}
        row.pop(NUMBER, None)
        pending = PendingRow(number, self._threads.submit(self._decode_or_raise, row), self)
        weakref.finalize(pending, pending.prefetched.cancel)  # resuming reads past many rows without using them
        return {**row, PENDING: pending}

    def _decode_or_raise(self, row: Row) -> object:
        if _ERROR in row:
            raise row[_ERROR]
        return self._decode(row)
