"""Keeping a GPU's tensors on the host until they are needed: what autograd saves, and keys with their gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PINNED_BYTES = 1 << 25  # in one piece. PyTorch rounds pinned memory up to a power of two, which would waste up to half


def host_tensor(like: Tensor, pinned: bool = False) -> Tensor:
    """Allocate on the host. All offloading allocates here, so that a test can tell the two memories apart."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=pinned and like.is_cuda)


@dataclass(frozen=True)
class Parked:
    """A tensor that waits in pinned memory. Both copies run on its own stream, so neither waits for the device."""

    pieces: list[Tensor]
    shape: torch.Size
    strides: tuple[int, ...]  # which some backward kernels rely on
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Parked | None":
        """Park a tensor, or return None for one with gaps or repeats, which is a view of something else."""
        in_memory = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        if not in_memory.is_contiguous():
            return None
        pieces = in_memory.view(-1).split(PINNED_BYTES // tensor.itemsize)
        copies = [host_tensor(piece, pinned=True).copy_(piece, non_blocking=True) for piece in pieces]
        return cls(copies, tensor.shape, tensor.stride(), tensor.device)

    def fetch(self) -> Tensor:
        """Return a copy on the device."""
        flat = torch.empty(self.shape.numel(), dtype=self.pieces[0].dtype, device=self.device)
        for part, piece in zip(flat.split(len(self.pieces[0])), self.pieces, strict=True):
            part.copy_(piece, non_blocking=True)
        return flat.as_strided(self.shape, self.strides)


def with_host_copy(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tensor, for use on the device, and a copy on the host. Both are differentiable.

    They are one node of the graph, so the copy's gradient stays on the host until the tensor's own has arrived.
    """
    return _WithHostCopy.apply(tensor)


def to_host(tensor: Tensor) -> Tensor:
    """Return a differentiable copy on the host."""
    return with_host_copy(tensor)[1]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy of a host's tensor on the device. Its gradient goes back to the host."""
    return _ToDevice.apply(tensor, device)


class _WithHostCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.device = tensor.device
        ctx.set_materialize_grads(False)
        return tensor.detach(), host_tensor(tensor).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, host_grad: Tensor | None) -> Tensor | None:
        if host_grad is None:
            return grad
        fetched = _device_copy(host_grad, ctx.device)
        return fetched if grad is None else fetched.add_(grad)


class _ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Tensor:
        return _device_copy(tensor, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return host_tensor(grad).copy_(grad), None


def _device_copy(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
