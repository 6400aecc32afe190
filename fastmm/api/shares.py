"""Dividing an evaluation's rows among the processes of a job, and putting their results together again."""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

from fastmm.data.fingerprints import fingerprint
from fastmm.data.rows import Rows, without_media
from fastmm.utils import processes
from fastmm.utils.logging import warn_once

Item = TypeVar("Item")

PATIENCE_SECONDS = 60.0  # for the other processes to make the same call
_NEIGHBOURS = 8  # consecutive rows stay together, since they often share a picture
_ITEMS_AT_ONCE = 64  # in one exchange, which on GPUs passes through their memory


@dataclass(frozen=True)
class Share:
    """One process's part of the rows."""

    index: int = 0
    count: int = 1  # of the processes that take part

    @classmethod
    def agreed(cls, rows: Rows, call: object, spread: bool | None) -> "Share":
        """This process's share if all are making the same `call` on the same rows, and otherwise all the rows.

        `spread=True` takes the caller's word for that, and False asks no other process.
        """
        if spread is False:
            return cls()
        processes.connect()
        if processes.count() == 1:
            return cls()
        if not spread and not processes.all_arrive(PATIENCE_SECONDS):
            warn_once("Not every process has called evaluate, so this one does it alone. spread=False saves the wait.")
            return cls()
        size = len(rows) if isinstance(rows, Sized) else None
        content = True if spread else _fingerprint_of(rows)
        identities = set(processes.gather((size, content, fingerprint(call))))
        if len(identities) == 1 and size is not None and content is not None:
            return cls(processes.index(), processes.count())
        reason = "differ in their rows or settings" if len(identities) > 1 else "cannot compare a stream or a transform"
        warn_once(f"The processes {reason}, so each evaluates all of its own rows.")
        return cls()

    def blocks(self, rows: Rows) -> list[range] | None:
        """The numbers of this process's rows, or None if it has them all."""
        if self.count == 1:
            return None
        blocks = self.count * math.ceil(len(rows) / (self.count * _NEIGHBOURS))
        own = range(self.index, blocks, self.count)
        return [range(len(rows) * block // blocks, len(rows) * (block + 1) // blocks) for block in own]

    def joined(self, items: Sequence[Item]) -> list[Item]:
        """The items of all the processes that take part, in no particular order."""
        if self.count == 1:
            return list(items)
        starts = range(0, max(processes.gather(len(items))), _ITEMS_AT_ONCE)
        return [item for at in starts for own in processes.gather(items[at : at + _ITEMS_AT_ONCE]) for item in own]


def _fingerprint_of(rows: Rows) -> int | None:
    """None for rows that can be read only once."""
    readable = without_media(rows)
    if isinstance(readable, tuple):
        return None
    return reduce(lambda start, row: fingerprint(row, start), readable, 0)
