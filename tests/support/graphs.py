"""A stand-in for a pool of CUDA graphs, as strict as the real one.

A graph is the list of the operators and launches that ran. Like CUDA's, it holds the addresses of what it read, and
keeps none of it alive. Where CUDA would read freed or stale memory, a replay here raises `IllegalAddress`.
"""

import ctypes
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class IllegalAddress(BaseException):
    """On a GPU this ends the process, so no handler may catch it."""


class Graph:
    def __init__(self):
        self.calls = []
        self.peak_bytes = 0  # of the temporaries that were alive at once
        self._live_bytes = 0
        self._temporaries = {}  # storages by address
        self._inputs = {}  # by address: weak references to a storage and to the tensors on it, and a description

    def add(self, function, arguments, options, output=None):
        """Record a call that has just returned `output`."""
        arguments, options = tree_map_only(torch.Tensor, self._by_address, (arguments, options))
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor):
                self._note_output(tensor)
        if function is not None:
            self.calls.append((function, arguments, options, tree_map_only(torch.Tensor, _alias, output)))

    def note_input(self, tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self._temporaries:
            description = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
            _, tensors, _ = self._inputs.setdefault(storage.data_ptr(), (weakref.ref(storage), [], description))
            tensors.append(weakref.ref(tensor))

    def end(self):
        """A capture computes nothing, so whatever Python kept of its results is garbage."""
        for storage in self._temporaries.values():
            storage.fill_(0xFF)

    def replay(self):
        for address, (storage, tensors, description) in self._inputs.items():
            if storage() is None:
                raise IllegalAddress(f"The graph reads {description}, which has been freed.")
            storages = [storage(), *(tensor().untyped_storage() for tensor in tensors if tensor() is not None)]
            if any(now.data_ptr() != address for now in storages):
                raise IllegalAddress(f"The graph reads {description}, which has moved.")
        for function, arguments, options, output in self.calls:
            returned = function(*arguments, **options)
            for held, new in zip(tree_leaves(output), tree_leaves(returned), strict=True):
                if isinstance(held, torch.Tensor) and held.data_ptr() != new.data_ptr():
                    held.copy_(new)

    def _by_address(self, tensor):
        self.note_input(tensor)
        return _alias(tensor)

    def _note_output(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._temporaries and storage.data_ptr() not in self._inputs:
            self._temporaries[storage.data_ptr()] = storage
            self._charge(storage.nbytes())
            weakref.finalize(tensor, _refund, weakref.ref(self), storage.nbytes())

    def _charge(self, size):
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _refund(graph, size):
    if graph() is not None:
        graph()._charge(-size)


def _alias(tensor):
    """The same memory, in a tensor that does not own it."""
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=storage.nbytes() // tensor.itemsize)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
