"""Tensors that may be shards of a weight that is split between processes. A plain tensor passes through unchanged."""

import sys

import torch
from torch import Tensor


def is_shard(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if any shard exists
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This process's part, without a graph."""
    tensor = tensor.detach()
    return tensor.to_local() if is_shard(tensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """The whole tensor, without a graph. For a shard, every process must call this."""
    tensor = tensor.detach()
    if not is_shard(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy a whole value into `target`. For a shard, every process must call this, and the first one's value counts."""
    if is_shard(target):
        from torch.distributed.tensor import distribute_tensor

        value = local(distribute_tensor(value, target.device_mesh, target.placements))  # type: ignore[attr-defined]
    local(target).copy_(value)
