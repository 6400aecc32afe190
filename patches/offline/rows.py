"""The rows of a batch on their way from the data loader to the trainer, while their media are decoded."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from accelerate.utils import send_to_device

from fastmm.patches.trainer.adapter import Batch, TrainerAdapter
from fastmm.patches.trainer.rows import BatchLoader, input_settings, large_images
from fastmm.prompts.settings import InputSettings, recorded_inputs
from fastmm.sft.examples import Dialogue, EncodedDialogue, RowCollator
from fastmm.training.prefetch import PendingRow

_read_ahead: WeakKeyDictionary[Iterator[Any], deque[Any]] = WeakKeyDictionary()  # by the epoch's iterator


class DialogueLoader(BatchLoader[EncodedDialogue]):
    """Turns rows into examples with the trainer's collator."""

    def __init__(self, trl: TrainerAdapter, collator: RowCollator) -> None:
        super().__init__(trl)
        self.collator = collator
        self.inherit_settings(recorded_inputs(trl.processor))

    def inherit_settings(self, earlier: InputSettings) -> None:
        self.collator.inherit_settings(earlier, **input_settings(self.trl.args))
        self.collator.reader.record()

    def prefetch(self, row: Batch) -> Dialogue | EncodedDialogue:
        """Decode a row in a background thread."""
        dialogue = self.collator.decode(row)
        return self._encode(dialogue) if large_images(dialogue.conversation) else dialogue

    def _load(self, row: Batch, pending: PendingRow | None) -> EncodedDialogue:
        assert pending is not None
        prefetched = pending.prefetched.result()
        encoded = self._encode(prefetched) if isinstance(prefetched, Dialogue) else prefetched
        return replace(encoded, number=pending.number)

    def _encode(self, dialogue: Dialogue) -> EncodedDialogue:
        with self._processing:
            return self.collator.encode(dialogue)


class PendingBatch(Mapping[str, Any]):
    """What the data loader yields. To a caller it is the collator's batch, of which each part is made on first use."""

    def __init__(self, loader: DialogueLoader, rows: list[Batch]) -> None:
        self._loader, self._pending = loader, rows
        self._device: object = "cpu"

    def to(self, device: object, **_: object) -> "PendingBatch":
        """accelerate calls this in place of moving each entry."""
        self._device = device
        return self

    @cached_property
    def rows(self) -> list[EncodedDialogue]:
        return self._loader.load(self._pending)

    @cached_property
    def tokens(self) -> Batch:
        return send_to_device(self._loader.collator.tokens(self.rows), self._device)

    @cached_property
    def media(self) -> Batch:
        return send_to_device(self._loader.collator.media(self.rows, self.tokens["input_ids"]), self._device)

    def __getitem__(self, name: str) -> Any:
        return self.tokens[name] if name in self.tokens else self.media[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.tokens
        yield from self.media

    def __len__(self) -> int:
        return len(self.tokens) + len(self.media)


def next_batches(epoch: Iterator[Any], count: int, reads_ahead: bool) -> list[Any]:
    """Return a step's batches. With `reads_ahead`, as many more are fetched, and decoded while this step trains."""
    if not reads_ahead:
        return list(islice(epoch, count))
    fetched = _read_ahead.setdefault(epoch, deque())
    fetched.extend(islice(epoch, max(0, 2 * count - len(fetched))))
    return [fetched.popleft() for _ in range(min(count, len(fetched)))]
