"""Loading a batch: each row is read once, or is refused or skipped as `on_bad_row` says."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import fields
from threading import Lock
from typing import Any, Generic, TypeVar

from accelerate.utils import gather_object

from fastmm.data.columns import same
from fastmm.data.messages import media_parts
from fastmm.patches.trainer.adapter import Batch, TrainerAdapter
from fastmm.patches.trainer.failures import failing_together
from fastmm.prompts.decoded import LargeImage
from fastmm.prompts.reader import Messages
from fastmm.prompts.settings import InputSettings, MediaSettings
from fastmm.training.prefetch import PENDING, PendingRow
from fastmm.utils.errors import RowError
from fastmm.utils.logging import logger

MAX_SKIPS_IN_A_ROW = 100
MAX_SKIPS_NAMED = 10

Loaded = TypeVar("Loaded")


def input_settings(args: object) -> dict[str, Any]:
    """The settings that every trainer's config has for reading rows, as `InputSettings` names them."""
    return {name: getattr(args, name) for name in (*(field.name for field in fields(MediaSettings)), "use_vision")}


def large_images(conversation: Messages | None) -> list[LargeImage]:
    """The decoded images that are too large to hold until their step. Their row is processed in the background too."""
    return [part for part in media_parts(conversation or "") if isinstance(part, LargeImage)]


class BatchLoader(ABC, Generic[Loaded]):
    """Loads the rows of a batch, and applies `on_bad_row`."""

    def __init__(self, trl: TrainerAdapter) -> None:
        self.trl = trl
        self._skipped = 0
        self._last_good: Loaded | None = None
        self._processing = Lock()  # a tokenizer may not change its padding while another thread uses it

    @abstractmethod
    def inherit_settings(self, earlier: InputSettings) -> None:
        """Read rows by the trainer's settings, and by those of the `earlier` training where it gives none."""

    @abstractmethod
    def _load(self, row: Batch, pending: PendingRow | None) -> Loaded:
        """Read one row, or raise a `RowError`. `pending` is missing if a subclass's own data loader fetched it."""

    def load(self, rows: Sequence[Batch]) -> list[Loaded]:
        """Load each distinct row once. If one process finds a bad row, all raise, so that all take part in saving."""
        loaded: list[Loaded] = []
        with failing_together(RowError):
            for position, row in enumerate(rows):
                if position > 0 and _same_row(row, rows[position - 1]):
                    loaded.append(loaded[-1])
                else:
                    loaded.append(self._load_or_skip(row))
        if self.trl.args.on_bad_row == "skip":
            self.trl.metrics["skipped_rows"] = [max(gather_object([self._skipped]))]
        return loaded

    def _load_or_skip(self, row: Batch) -> Loaded:
        for candidate in _with_substitutes(row):
            try:
                own = dict(candidate)
                self._last_good = loaded = self._load(own, own.pop(PENDING, None))
            except RowError as error:
                fault = _naming_the_row(candidate, error)
                if self.trl.args.on_bad_row != "skip":
                    raise RowError(f"{fault} To pass over such rows, set on_bad_row='skip'.") from error
                self._skipped += 1
                if self._skipped <= MAX_SKIPS_NAMED:
                    logger.warning(f"{fault} It is skipped; the metric skipped_rows counts all such rows.")
            else:
                return loaded

        is_streamed = PENDING not in row or not row[PENDING].dataset.is_indexable
        if is_streamed and self._last_good is not None:  # a stream has no next row to give
            return self._last_good
        raise RowError(f"No readable row was found to take a skipped row's place. {fault}")


def _same_row(row: Batch, other: Batch) -> bool:
    if PENDING in row:
        return row[PENDING] is other[PENDING]
    return same(row, other)


def _with_substitutes(row: Batch) -> Iterator[Batch]:
    """The row, and then those that follow it in its dataset."""
    yield row
    pending: PendingRow | None = row.get(PENDING)
    if pending is None or pending.number is None or not pending.dataset.is_indexable:
        return
    for distance in range(1, min(len(pending.dataset), MAX_SKIPS_IN_A_ROW)):
        yield pending.dataset.row_after(pending.number, distance)


def _naming_the_row(row: Batch, error: RowError) -> str:
    if PENDING in row and row[PENDING].number is not None:
        return f"Row {row[PENDING].number}: {error}"
    return str(error)
