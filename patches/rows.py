"""A Python list as a `datasets.Dataset`. The rows are not converted to Arrow, so they may hold anything."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datasets import Dataset
from datasets.table import InMemoryTable


class ListDataset(Dataset):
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
    if type(rows) is dict:
        return {name: as_dataset(split) for name, split in rows.items()}
    return ListDataset(rows) if isinstance(rows, (list, tuple)) else rows
