"""Encoder outputs in host memory, and the hashes of media and of weights that say when one can be used again."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from transformers.utils import ModelOutput

LIMIT = 1 << 30  # bytes of host memory
_SAMPLES = 61  # words that a fingerprint takes of each tensor. A prime, so that they do not all fall in one column


@dataclass(frozen=True)
class _Entry:
    leaves: list[Any]  # with each tensor on the host
    devices: dict[int, torch.device]  # where each tensor came from, by its index in `leaves`
    layout: TreeSpec
    nbytes: int


class HostCache:
    """A least-recently-used cache of nested tensors, which wait on the host and return to their own devices."""

    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(LIMIT, getsizeof=attrgetter("nbytes"))

    @property
    def size(self) -> float:
        """The bytes that are held."""
        return self._entries.currsize

    def get(self, key: Hashable) -> Any:
        """Return what was put under `key`, or None if it is not held."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        leaves = list(entry.leaves)
        for index, device in entry.devices.items():
            leaves[index] = leaves[index].to(device)
        return unflatten(leaves, entry.layout)

    def put(self, key: Hashable, result: object) -> None:
        """Keep a copy of `result`, unless it is larger than the whole cache."""
        leaves, layout = flatten(result)
        devices = {index: leaf.device for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        nbytes = sum(leaves[index].nbytes for index in devices)
        if nbytes <= self._entries.maxsize:
            for index in devices:  # a copy even on the host, since a view would keep a larger tensor alive
                leaves[index] = leaves[index].to("cpu", copy=True)
            self._entries[key] = _Entry(leaves, devices, layout, nbytes)


def flatten(result: object) -> tuple[list[Any], TreeSpec]:
    """Return the leaves of nested tensors, and what `unflatten` needs to nest them again."""
    return tree_flatten((result, _extra_attributes(result)))


def unflatten(leaves: Iterable[object], layout: TreeSpec) -> Any:
    """Undo `flatten`."""
    result, extra_attributes = tree_unflatten(leaves, layout)
    for name, value in extra_attributes.items():
        setattr(result, name, value)
    return result


def digest(media: Mapping[str, object]) -> bytes:
    """Hash the processor's output, so that a file's name does not count, and every pixel and setting does."""
    leaves, layout = tree_flatten(dict(media))
    hashed = hashlib.sha256(str(layout).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            hashed.update(f"{leaf.dtype}{leaf.shape}".encode())
            hashed.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif hasattr(leaf, "tobytes"):
            hashed.update(leaf.tobytes())
        else:
            hashed.update(repr(leaf).encode())
    return hashed.digest()


def fingerprint(tensors: Iterable[Tensor]) -> bytes:
    """Return a hash that changes when a tensor is moved, replaced or overwritten, even through `.data`.

    Each tensor is read once, on its own device, and the host waits once for each device. An exact sum of its bits
    shows a change in any entry, and a sample shows a reordering.
    """
    identities = []
    pieces: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        identities.append((tensor.data_ptr(), tensor._version))
        data = tensor.data
        if hasattr(data, "to_local"):  # this process's shard
            data = data.to_local()
        if type(data) is Tensor and not data.is_meta and data.numel():
            words = _as_words(data)
            pieces[data.device] += [words.sum(0, keepdim=True), words[:: 1 + len(words) // _SAMPLES]]
    return digest({"identities": str(identities), "values": [torch.cat(own) for own in pieces.values()]})


def _as_words(tensor: Tensor) -> Tensor:
    """View a tensor's bytes as 64-bit integers. Only one of an odd size or layout is copied."""
    octets = tensor.contiguous().view(-1).view(torch.uint8)
    if len(octets) % 8 or octets.storage_offset() % 8:
        octets = torch.cat([octets, octets.new_zeros(-len(octets) % 8)])
    return octets.view(torch.int64)


def _extra_attributes(result: object) -> dict[str, object]:
    """Some models set attributes on an output whose class does not declare them, and flattening would lose those."""
    if not isinstance(result, ModelOutput):
        return {}
    return {name: value for name, value in vars(result).items() if name not in result and value is not None}
