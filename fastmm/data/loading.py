"""`load_data`, which turns a file or a dataset in any known layout into TRL's rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from datasets import Dataset, IterableDataset, Value

from fastmm.data.choices import OPTION_COLUMNS
from fastmm.data.files import Record, frame_records, read_records, without_totals
from fastmm.data.layouts import PROMPT_KEYS, has_media, to_row
from fastmm.data.literals import float32_as_decimal
from fastmm.data.messages import Row
from fastmm.data.parts import normal_key
from fastmm.data.placement import prompt_with_media
from fastmm.data.rows import without_decoding, without_media
from fastmm.data.storage import store
from fastmm.utils.errors import RowError

_REWRITTEN_COLUMNS = (*PROMPT_KEYS, "answer", "solution")
_REFERENCE_COLUMNS = ("answer", "answers", "solution", "reward_model", "objects")


def load_data(
    source: str | os.PathLike[str] | Dataset | IterableDataset | pd.DataFrame | Iterable[Mapping[str, object]],
    *,
    verify: bool = True,
    raw_prompts: bool = False,
) -> Dataset | IterableDataset | list[Row]:
    """Return rows for `GRPOTrainer` from a JSONL, JSON, Parquet or CSV file, a `Dataset`, a data frame or a list.

    A list or a data frame gives a list, and an `IterableDataset` another. The rest give a `Dataset`, which is kept on
    disk. No medium is decoded. With `verify`, a row whose tags or placeholders do not match its media is an error now,
    and not when training reaches it. A plain string `prompt` becomes a user's turn; with `raw_prompts`, data without
    media keep it as a string, which gets no chat template.
    """
    if isinstance(source, (str, os.PathLike)):
        path = Path(source).expanduser().absolute()
        return _from_file(path, _Converter(path, verify, raw_prompts))
    converter = _Converter(None, verify, raw_prompts)
    if isinstance(source, Dataset):
        return _from_dataset(source, converter)
    if isinstance(source, IterableDataset):
        return _from_stream(source, converter)
    if isinstance(source, Mapping):
        raise TypeError(f"load_data takes one split, and was given {list(source)}. Choose one, as in dataset['train'].")
    if isinstance(source, pd.DataFrame):
        records = without_totals(list(map(Record, frame_records(source))), "The data frame")
    else:
        records = list(map(Record, source))
    return list(converter.suited_to(records).rows(records))


@dataclass(frozen=True)
class _Converter:
    """Converts the records of one source to rows, and says in each error which record is at fault."""

    path: Path | None
    verify: bool
    raw_prompts: bool

    @property
    def folder(self) -> Path | None:
        return self.path.parent if self.path else None

    def suited_to(self, records: Iterable[Record]) -> "_Converter":
        """Return this converter, without `raw_prompts` if any record has media, which need a chat template."""
        if self.raw_prompts and any(has_media(record.fields, self.folder) for record in records):
            return replace(self, raw_prompts=False)
        return self

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        return (self.row(record, number) for number, record in enumerate(records))

    def row(self, record: Record, number: int) -> Row:
        try:
            row = to_row(record.fields, self.folder, self.raw_prompts)
            if self.verify:
                prompt_with_media(row)
        except RowError as error:
            place = f"Row {number}"
            if self.path:
                place += f" of {self.path}"
            if record.line:
                place += f" (line {record.line})"
            raise RowError(f"{place}: {error}") from None
        return row


def _from_file(path: Path, converter: _Converter) -> Dataset | list[Row]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is not a file. For a hub dataset, pass datasets.load_dataset(name, split=...)."
        )
    if path.suffix.lower() == ".parquet":
        return _from_dataset(Dataset.from_parquet(str(path)), converter)
    status = path.stat()
    records = read_records(path)
    converter = converter.suited_to(records)
    return store(lambda: converter.rows(records), str(path), [str(path), status.st_mtime_ns, status.st_size], {})


def _from_dataset(dataset: Dataset, converter: _Converter) -> Dataset | list[Row]:
    """Convert a `Dataset`. Columns that are not rewritten keep their types, so an image column still gives images."""
    if dataset.format["type"] == "custom":
        raise TypeError("load_data cannot carry a set_transform over. Call it first, or pass list(dataset).")
    path, float32_columns = converter.path, _float32_columns(dataset)
    features = {}
    for column, feature in dataset.features.items():
        is_text = isinstance(feature, Value) and "string" in feature.dtype  # which may spell a list of media
        has_options = normal_key(column) in OPTION_COLUMNS and "decode=" not in repr(feature)  # and no media
        if normal_key(column) not in _REWRITTEN_COLUMNS and not (is_text or has_options or column in float32_columns):
            features[normal_key(column)] = feature
    undecoded = without_media(dataset.with_format(None))

    def records() -> Iterator[Record]:
        return (_record(fields, float32_columns) for fields in undecoded)

    converter = converter.suited_to(records())
    name, identity = str(path or "The dataset"), [dataset._fingerprint, str(path)]
    stored = store(lambda: converter.rows(records()), name, identity, features)
    return stored if isinstance(stored, list) else without_decoding(stored)


def _from_stream(stream: IterableDataset, converter: _Converter) -> IterableDataset:
    float32_columns = _float32_columns(stream)

    def convert(fields: Row, number: int) -> Row:
        record = _record(fields, float32_columns)
        return converter.suited_to([record]).row(record, number)

    return without_decoding(stream).map(convert, with_indices=True)


def _float32_columns(dataset: Dataset | IterableDataset) -> list[str]:
    """Return the columns that may hold a reference as float32. Other lists of floats may be samples or pixels."""
    return [
        name
        for name, feature in (dataset.features or {}).items()
        if "'float32'" in repr(feature) and (isinstance(feature, Value) or name.lower() in _REFERENCE_COLUMNS)
    ]


def _record(fields: Mapping[str, object], float32_columns: list[str]) -> Record:
    return Record({**fields, **{name: float32_as_decimal(fields[name]) for name in fields.keys() & float32_columns}})
