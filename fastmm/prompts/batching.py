"""Batches the model inputs of rows that were processed one at a time, as each family's processor would."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastmm.utils.errors import RowError

# MiniCPM-V lays all patches side by side in one strip, and gives the images' shapes in another input.
_STRIPS = {"pixel_values": "target_sizes", "pixel_values_videos": "target_sizes_videos"}


def batched(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return one batch of the rows' inputs, each padded with zeros as far as its rows differ."""
    columns = defaultdict(list)
    for row in rows:
        if "audio_input_features" in row:  # Phi-4-multimodal omits the mask for one sound, but a batch needs it
            mask = torch.ones_like(row["audio_input_features"][..., 0], dtype=torch.bool)
            row = {"audio_attention_mask": mask, **row}
        for name, value in row.items():
            columns[name].append(value)
    batch: dict[str, Any] = {}
    for name, values in columns.items():
        if _STRIPS.get(name) in columns:
            batch[name] = torch.cat(values, -1)
        else:
            batch[name] = _joined(name, values)
    return batch


def _joined(name: str, values: Sequence[Any]) -> object:
    first = values[0]
    if isinstance(first, list):
        return list(chain.from_iterable(values))
    if isinstance(first, Tensor) and first.ndim:
        return _pad_and_concatenate(values)
    if any(value != first for value in values):
        raise RowError(f"The rows of a batch differ in `{name}`. Give them one value, or use a batch size of 1.")
    return first


def _pad_and_concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis, with the others padded on the right."""
    largest = torch.tensor([tensor.shape for tensor in tensors]).amax(0).tolist()
    padded = []
    for tensor in tensors:
        widths = []
        for axis in range(tensor.ndim - 1, 0, -1):  # `pad` starts at the last axis
            widths += [0, largest[axis] - tensor.shape[axis]]
        padded.append(pad(tensor, widths))
    return torch.cat(padded)
