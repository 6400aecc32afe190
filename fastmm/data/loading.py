"""`load_data`: a file or a dataset, in any known layout, to TRL's rows."""

import base64
import datetime
import decimal
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError
from PIL import Image

from fastmm.data.files import Records, read_records
from fastmm.data.layouts import MEDIA_KEYS, PROMPT_KEYS, normal_key, to_row
from fastmm.errors import RowError
from fastmm.notices import warn_once
from fastmm.prompts.messages import prompt_with_media

_SCALARS = {bool: "bool", int: "int64", float: "float64", str: "string"}
_CODED = (datasets.Image, datasets.Audio, datasets.Video)


def load_data(source: Any, *, verify: bool = True) -> Any:
    """Return rows for `GRPOTrainer` from a JSONL, JSON, Parquet or CSV file, a `Dataset`, or a list of dicts.

    A list gives a list, and an `IterableDataset` another. The rest give a `Dataset`, which is kept on disk. No medium
    is opened. With `verify`, a row whose tags or placeholders do not match its media is an error now, and not when
    training reaches it.
    """
    if isinstance(source, (str, os.PathLike)):
        path = Path(source).expanduser().absolute()
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} is not a file. For a hub dataset, pass datasets.load_dataset(name, split=...)."
            )
        if path.suffix.lower() == ".parquet":
            return _from_dataset(datasets.Dataset.from_parquet(str(path)), path, verify)
        return _stored(
            lambda: read_records(path), path, verify, {}, [str(path), path.stat().st_mtime_ns, path.stat().st_size]
        )
    if isinstance(source, datasets.Dataset):
        return _from_dataset(source, None, verify)
    if isinstance(source, datasets.IterableDataset):
        source = without_decoding(source)
        return source.map(
            lambda record, at: _converted(record, None, None, at, _has_media([record]), verify), with_indices=True
        )
    if isinstance(source, Mapping):
        raise TypeError(f"load_data takes one split, and was given {list(source)}. Choose one, as in dataset['train'].")
    records = list(source)
    return list(_rows(lambda: ((None, record) for record in records), None, verify))


def without_decoding(dataset: Any, kinds: tuple[Any, ...] = (datasets.Audio, datasets.Video)) -> Any:
    """The dataset with its columns of these kinds giving `{bytes, path}`. Decoding sound would need torchcodec."""

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, kinds):
            return replace(feature, decode=False)
        if isinstance(getattr(feature, "feature", None), kinds):  # a list of them
            return type(feature)(undecoded(feature.feature))
        return feature

    for name, feature in (dataset.features or {}).items():
        if getattr(getattr(feature, "feature", feature), "decode", False) and undecoded(feature) != feature:
            dataset = dataset.cast_column(name, undecoded(feature))
    return dataset


def _from_dataset(dataset: datasets.Dataset, path: Path | None, verify: bool) -> Any:
    """Columns other than the prompt keep their types, so an image column still gives pictures."""
    if dataset.format["type"] == "custom":
        raise TypeError("load_data cannot carry a set_transform over. Call it first, or pass list(dataset).")
    rewritten = (*PROMPT_KEYS, "answer", "solution")
    types = {normal_key(name): kind for name, kind in dataset.features.items() if normal_key(name) not in rewritten}
    raw = without_decoding(dataset.with_format(None), _CODED)
    stored = _stored(lambda: ((None, record) for record in raw), path, verify, types, [dataset._fingerprint, str(path)])
    return stored if isinstance(stored, list) else without_decoding(stored)


def _stored(
    read: Callable[[], Records], path: Path | None, verify: bool, types: dict[str, Any], identity: list[Any]
) -> Any:
    """Read the records once to learn each column's type, and again to write them."""
    if not hasattr(datasets, "Json"):
        warn_once(
            "This version of `datasets` cannot store such rows unchanged, so load_data returns a list, in memory."
        )
        return list(_rows(read, path, verify))
    seen: defaultdict[str, set[type]] = defaultdict(set)
    digest = datasets.fingerprint.Hasher()
    for row in _rows(read, path, verify):
        for name, value in row.items():
            seen[name].update(
                [] if value is None else [object if type(value) is int and abs(value) >= 2**63 else type(value)]
            )
        digest.update([row["prompt"], *(row.get(name) for name in MEDIA_KEYS if name not in types)])
    if not seen:
        raise RowError(f"{path or 'The dataset'} has no rows.")
    features = datasets.Features({name: types.get(name) or _feature(kinds) for name, kinds in seen.items()})
    as_json = [name for name, feature in features.items() if isinstance(feature, datasets.Json)]

    def write() -> Iterator[dict[str, Any]]:
        for row in _rows(read, path, verify=False):
            dumped = {name: json.dumps(row[name], default=_as_text) for name in as_json if row.get(name) is not None}
            yield {**dict.fromkeys(features), **row, **dumped}

    fingerprint = datasets.fingerprint.Hasher.hash([identity, digest.hexdigest(), repr(features)])
    try:
        return datasets.Dataset.from_generator(write, features, fingerprint=fingerprint)
    except DatasetGenerationError as error:
        raise RowError(
            f"{path or 'The dataset'} cannot be stored ({error.__cause__}). Pass its rows as a list."
        ) from error


def _rows(read: Callable[[], Records], path: Path | None, verify: bool) -> Iterator[dict[str, Any]]:
    with_media = _has_media(record for _, record in read())
    for number, (line, record) in enumerate(read()):
        yield _converted(record, path, line, number, with_media, verify)


def _converted(
    record: Any, path: Path | None, line: int | None, number: int, with_media: bool, verify: bool
) -> dict[str, Any]:
    try:
        row = to_row(record, path and path.parent, with_media)
        if verify:
            prompt_with_media(row)
    except RowError as error:
        place = (f" of {path}" if path else "") + (f" (line {line})" if line else "")
        raise RowError(f"Row {number}{place}: {error}") from None
    return row


def _has_media(records: Iterable[Any]) -> bool:
    return any(normal_key(key) in MEDIA_KEYS for record in records if isinstance(record, Mapping) for key in record)


def _feature(kinds: set[type]) -> Any:
    """A column of one scalar type keeps it. Any other holds JSON, so that no value is changed to suit another."""
    (only,) = kinds if len(kinds) == 1 else (object if kinds else str,)
    return datasets.Value(_SCALARS[only]) if only in _SCALARS else datasets.Json()


def _as_text(value: Any) -> str:
    if isinstance(value, Image.Image):
        value = datasets.features.image.image_to_bytes(value)
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, (datetime.date, datetime.time, decimal.Decimal)):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
