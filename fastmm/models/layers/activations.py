"""What `use_gradient_checkpointing="unsloth"` does with a layer's activations.

On a CPU they are kept up to a memory budget. Otherwise the layer is checkpointed, and on a GPU its input is offloaded
to host memory.
"""

from collections import Counter
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fastmm.utils import gpu, memory

MIN_BYTES = 1 << 20  # a smaller input is not worth offloading
ACTIVATIONS_PER_INPUT = 48  # a layer's memory in the forward and backward, as a rough multiple of its input's


class ActivationBudget:
    """Counts the bytes of the activations that one model keeps, and says whether another layer's would fit."""

    def __init__(self) -> None:
        self.held = 0  # bytes
        self._references: Counter[int] = Counter()  # by the address of a storage, which several tensors may share

    def fits(self, layer_input: Tensor) -> bool:
        """Whether the activations of a layer with this input can be kept."""
        if gpu.is_gpu(layer_input.device):
            return False
        return self.held + ACTIVATIONS_PER_INPUT * layer_input.nbytes <= memory.CPU_ALLOWANCE["activations"]

    def counting(self) -> AbstractContextManager[None]:
        """Count what autograd saves inside the block, for as long as it holds it."""
        return saved_tensors_hooks(partial(_CountedTensor, self), _CountedTensor.unpack)

    def add(self, tensor: Tensor) -> None:
        """Count a saved tensor."""
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address not in self._references:
            self.held += storage.nbytes()
        self._references[address] += 1

    def remove(self, tensor: Tensor) -> None:
        """Stop counting a saved tensor."""
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        self._references[address] -= 1
        if not self._references[address]:
            del self._references[address]
            self.held -= storage.nbytes()


def offloading() -> AbstractContextManager[None]:
    """Move what autograd saves inside the block from a GPU to host memory."""
    return saved_tensors_hooks(_offload, _reload)


class _CountedTensor:
    """A saved tensor, which counts against the budget until its graph drops it. Weights are not counted."""

    def __init__(self, budget: ActivationBudget, tensor: Tensor) -> None:
        self._budget = budget
        self._tensor = tensor.detach()
        self._is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if not self._is_weight:
            budget.add(self._tensor)

    def unpack(self) -> Tensor:
        return self._tensor

    def __del__(self) -> None:
        if not self._is_weight:
            self._budget.remove(self._tensor)


def _offload(tensor: Tensor) -> tuple[Tensor, torch.device]:
    if tensor.nbytes < MIN_BYTES or not gpu.is_gpu(tensor.device):
        return tensor.detach(), tensor.device
    # Both copies run on the stream that made the tensor, so they are ordered with its uses.
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _reload(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)
