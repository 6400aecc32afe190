"""Stores rows as a `Dataset` on disk, without changing any value to suit the type of its column."""

import base64
import datetime
import decimal
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import datasets
from datasets.exceptions import DatasetGenerationError
from datasets.features.features import FeatureType
from datasets.fingerprint import Hasher
from PIL import Image

from fastmm.data.messages import Row
from fastmm.utils.errors import RowError
from fastmm.utils.logging import warn_once

_SCALARS = {bool: "bool", int: "int64", float: "float64", str: "string"}


def store(
    rows: Callable[[], Iterable[Row]], name: str, identity: object, known_features: Mapping[str, FeatureType]
) -> datasets.Dataset | list[Row]:
    """Return the rows as a `Dataset` on disk. `rows()` is read once to learn each column's type, and again to write.

    `name` is what errors call the source. `identity` changes whenever the source does, which invalidates the cache.
    """
    types: defaultdict[str, set[type]] = defaultdict(set)
    digest = Hasher()  # of the converted values, whose paths depend on where media were found
    for row in rows():
        for column, value in row.items():
            types[column].add(_type_of(value))
        digest.update([value for column, value in row.items() if column not in known_features])
    if not types:
        raise RowError(f"{name} has no rows.")
    if not hasattr(datasets, "Json"):
        warn_once(
            "This version of `datasets` cannot store such rows unchanged, so load_data returns a list, in memory."
        )
        return [{**dict.fromkeys(types), **row} for row in rows()]

    features = datasets.Features()
    for column, found in types.items():
        features[column] = known_features.get(column) or _feature(found - {type(None)})

    def write() -> Iterator[Row]:
        for row in rows():
            yield {column: _encoded(row.get(column), feature) for column, feature in features.items()}

    fingerprint = Hasher.hash([identity, digest.hexdigest(), repr(features)])
    try:
        stored = datasets.Dataset.from_generator(write, features, fingerprint=fingerprint)
    except DatasetGenerationError as error:
        raise RowError(f"{name} cannot be stored ({error.__cause__}). Pass its rows as a list.") from error
    for feature in stored.info.features.values():
        if isinstance(feature, datasets.Json):
            feature.decode_example = _decoded  # its own parser reads 0.3 as 0.30000000000000004
    return stored


def _decoded(text: str, token_per_repo_id: object = None) -> object:
    return json.loads(text)


def _type_of(value: object) -> type:
    if type(value) is int and abs(value) >= 2**63:  # too large for Arrow
        return object
    return type(value)


def _feature(types: set[type]) -> FeatureType:
    """Return the feature for a column with values of these types: their one scalar type, or else JSON."""
    if not types:
        return datasets.Value("string")
    if len(types) == 1 and types <= _SCALARS.keys():
        return datasets.Value(_SCALARS[types.pop()])
    return datasets.Json()


def _encoded(value: object, feature: FeatureType) -> object:
    is_json = value is not None and isinstance(feature, datasets.Json)
    return json.dumps(value, default=_as_text) if is_json else value


def _as_text(value: object) -> str:
    if isinstance(value, Image.Image):
        value = datasets.features.image.image_to_bytes(value)
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, (datetime.date, datetime.time, decimal.Decimal)):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
