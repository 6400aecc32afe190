"""Undoes what the types of a dataset's columns do to its values: decoding media, and widening 32-bit floats."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from datasets import Audio, Dataset, IterableDataset, Value, Video
from datasets.features.features import FeatureType

AnyDataset = TypeVar("AnyDataset", Dataset, IterableDataset)
_REFERENCES = ("answer", "answers", "solution", "reward_model", "objects")


def without_decoding(dataset: AnyDataset, kinds: tuple[type[FeatureType], ...] = (Audio, Video)) -> AnyDataset:
    """Return the dataset with its columns of these kinds giving `{bytes, path}`. Decoding sound needs torchcodec."""
    for name, feature in (dataset.features or {}).items():
        item: FeatureType = getattr(feature, "feature", feature)  # a column may hold a list of media
        if not isinstance(item, kinds) or not item.decode:
            continue
        undecoded = replace(item, decode=False)
        if item is not feature:
            undecoded = type(feature)(undecoded)
        dataset = dataset.cast_column(name, undecoded)
    return dataset


def narrow_float_columns(dataset: Dataset | IterableDataset) -> list[str]:
    """Return the columns that may hold a reference in 32 bits. Other lists of floats may be samples or pixels."""
    return [
        name
        for name, feature in (dataset.features or {}).items()
        if "'float32'" in repr(feature) and (isinstance(feature, Value) or name.lower() in _REFERENCES)
    ]


def with_decimals(fields: Mapping[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """Return the fields with each 32-bit float in `columns` as the decimal that it stands for, such as 2.7."""
    return {name: _decimal(value) if name in columns else value for name, value in fields.items()}


def _decimal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decimal, value))
    if isinstance(value, dict):
        return {key: _decimal(item) for key, item in value.items()}
    return float(str(np.float32(value))) if isinstance(value, float) and float(np.float32(value)) == value else value
