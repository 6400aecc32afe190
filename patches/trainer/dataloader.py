"""Building a trainer's data loader over a `PrefetchingDataset`."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, Dataset
from transformers import Trainer

from fastmm.data.messages import Row
from fastmm.patches.trainer.dealing import keep_related_rows_together
from fastmm.training.prefetch import PrefetchingDataset
from fastmm.utils.scoped import override_attrs

# The rows are fetched in the main process, and keep all their columns.
_LOADER_SETTINGS = {
    "dataloader_num_workers": 0,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_persistent_workers": False,
    "dataloader_pin_memory": False,
    "remove_unused_columns": False,
}


def prefetching(
    trainer: Trainer,
    prefetch: Callable[[Dataset[Row]], PrefetchingDataset],
    finish: Callable[[list[Row]], object],
    build: Callable[..., DataLoader[Row]],
    dataset: Dataset[Row],
    *args: object,
    **kwargs: Any,
) -> DataLoader[Row]:
    """Let transformers `build` its loader over a `PrefetchingDataset`. `finish` makes a batch of its rows."""
    wrapped = prefetch(dataset)
    if sampler_of := kwargs.get("sampler_fn"):  # it may need a column of lengths
        kwargs["sampler_fn"] = lambda _: sampler_of(dataset)
    overrides = [(trainer.args, name, value) for name, value in _LOADER_SETTINGS.items()]
    with override_attrs([*overrides, (trainer, "data_collator", lambda rows: finish(wrapped.collate(rows)))]):
        loader = build(wrapped if wrapped.is_indexable else dataset, *args, **kwargs)
    if kwargs.get("is_training"):
        keep_related_rows_together(trainer, loader, dataset)
    return loader
