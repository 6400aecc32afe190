"""What frozen towers made of media that may come again, as they do in each epoch and each evaluation."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.utils import ModelOutput

LIMIT = 1 << 30  # bytes of host memory


class HostCache:
    """Holds results on the host, and drops the one that has gone unused the longest."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[list[Any], list[Any], Any]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        leaves, devices, layout = self._entries[key]
        moved = [leaf if device is None else leaf.to(device) for leaf, device in zip(leaves, devices, strict=True)]
        result, added = tree_unflatten(moved, layout)
        for name, value in added.items():
            setattr(result, name, value)
        return result

    def put(self, key: Hashable, result: Any) -> None:
        leaves, layout = tree_flatten((result, _added_to(result)))
        if _bytes(leaves) > LIMIT or key in self._entries:
            return
        devices = [leaf.device if isinstance(leaf, Tensor) else None for leaf in leaves]
        # A copy even on the host, since a view would keep a larger tensor alive.
        stored = [leaf.to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._entries[key] = stored, devices, layout
        self.size += _bytes(stored)
        while self.size > LIMIT:
            self.size -= _bytes(self._entries.popitem(last=False)[1][0])


def digest(media: Mapping[str, Any]) -> bytes:
    """Of the processor's output, so that the file's name does not count, and every pixel and setting does."""
    leaves, layout = tree_flatten(dict(media))
    hashed = hashlib.sha256(str(layout).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            hashed.update(f"{leaf.dtype}{leaf.shape}".encode())
            hashed.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            hashed.update(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
    return hashed.digest()


def _added_to(result: Any) -> dict[str, Any]:
    """Some models set attributes on an output whose class does not declare them, and flattening would lose those."""
    attributes = vars(result) if isinstance(result, ModelOutput) else {}
    return {name: value for name, value in attributes.items() if name not in result and value is not None}


def _bytes(leaves: list[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
