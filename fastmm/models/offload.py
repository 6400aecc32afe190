"""Moving checkpointed activations to host memory, when the GPU needs the room."""

from typing import Any

import torch
from torch import Tensor, nn

MIN_BYTES = 1 << 20
RESERVE_SHARE = 0.25  # of the device stays free for the backward,
RESERVE_INPUTS = 48  # or this many times a layer's input: about what recomputing and differentiating a layer takes


class Offloading:
    """Hooks for a checkpointed layer. All that such a layer saves is its input, so that is all that they see."""

    def __init__(self) -> None:
        self.enabled = True
        self._entered: list[Any] = []

    def before(self, layer: nn.Module, args: Any) -> None:
        wanted = self.enabled and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
        hooks = torch.autograd.graph.saved_tensors_hooks(_put_away, _bring_back) if wanted else None
        self._entered.append(hooks)
        if hooks is not None:
            hooks.__enter__()

    def after(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self._entered and (hooks := self._entered.pop()) is not None:
            hooks.__exit__()


def memory(device: torch.device) -> tuple[int, int] | None:
    """The bytes that PyTorch can still use on a GPU, and its size."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


def _put_away(tensor: Tensor) -> tuple[Tensor, torch.device]:
    room = memory(tensor.device) if tensor.nbytes >= MIN_BYTES else None
    if room is None or room[0] >= max(RESERVE_SHARE * room[1], RESERVE_INPUTS * tensor.nbytes):
        return tensor.detach(), tensor.device
    # Both copies run on the stream that made the tensor, so they are ordered with its uses.
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _bring_back(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
