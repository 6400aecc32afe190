"""Switches off the decoding that `datasets` does as it reads a media column."""

from dataclasses import replace
from typing import TypeVar

from datasets import Audio, Dataset, IterableDataset, Video
from datasets.features.features import FeatureType

AnyDataset = TypeVar("AnyDataset", Dataset, IterableDataset)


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
