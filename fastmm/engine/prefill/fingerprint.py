"""A hash of weights' values. Writing through `.data`, as EMA and loading code do, changes no version counter."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from fastmm.engine.prefill.host_cache import digest

_SAMPLES = 61  # words of each tensor. A prime, so that they do not all fall in one column.


def fingerprint(tensors: Iterable[Tensor]) -> bytes:
    """Return a hash that changes when a tensor is moved, replaced or overwritten.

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
