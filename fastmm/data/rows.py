"""Datasets as the trainer reads them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import datasets
from datasets import Dataset
from datasets.table import InMemoryTable
from PIL import Image

from fastmm.data.loading import without_decoding
from fastmm.errors import RowError
from fastmm.media.images import load_image
from fastmm.media.sources import describe
from fastmm.prompts.messages import column_media

NUMBER = "fastmm_row"  # the entry that tells a row's place in its dataset
_PICTURES = "fastmm_pictures"  # in a stream's row: the image columns, which are still to be decoded
READ_ERRORS = (OSError, SyntaxError, Image.DecompressionBombError)  # from an image column, which decodes as it is read


class ListDataset(Dataset):
    """A Python list as a `Dataset`. The rows are not converted to Arrow, so they may hold anything."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if not rows:
            raise ValueError("The dataset is an empty list. Give it at least one row.")
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"Row {number} is a {type(row).__name__}. Each row must be a dict with a `prompt`.")
        super().__init__(InMemoryTable.from_pydict({"prompt": [None] * len(rows)}))
        self._rows = rows
        self._columns = dict.fromkeys(column for row in rows for column in row)  # TRL expects each in every row

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self._columns, **self._rows[index]}

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))


def as_dataset(rows: Any) -> Any:
    if isinstance(rows, dict):
        return {name: as_dataset(split) for name, split in rows.items()}
    if isinstance(rows, datasets.IterableDataset):
        # A picture that failed inside a stream would end it, so pictures are left to `with_pictures`.
        rows = without_decoding(rows)
        raw = without_decoding(rows, (datasets.Image,))
        columns = [name for name, kind in (rows.features or {}).items() if kind != raw.features[name]]
        return raw.map(lambda _, number: {NUMBER: number, _PICTURES: columns}, with_indices=True)
    if isinstance(rows, Dataset) and rows.format["type"] != "custom":  # a transform expects what it was written for
        return without_decoding(rows)
    return ListDataset(rows) if isinstance(rows, (list, tuple)) else rows


def with_pictures(row: Mapping[str, Any]) -> dict[str, Any]:
    """A stream's row, with its image columns as pictures."""
    row = dict(row)
    for name in row.pop(_PICTURES, ()):
        cell = row[name]
        row[name] = [load_image(item) for item in cell] if isinstance(cell, list) else cell and load_image(cell)
    return row


def unreadable(rows: Any, number: int, error: Exception) -> RowError:
    """Pillow's message does not name the file, so read the row again without decoding it."""
    names = []
    if isinstance(rows, Dataset) and rows.format["type"] != "custom":
        row = without_decoding(rows.select([number]), (datasets.Image,))[0]
        names = [describe(source) for source in column_media(row).get("image", ())]
    return RowError(f"An image cannot be read ({error}). Repair or replace it: {', '.join(names) or 'see the row'}.")
