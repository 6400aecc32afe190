"""Memory budgets: how much a batch of decoding may take, and how much is spare for things that only save time."""

from dataclasses import dataclass

import psutil
import torch

GPU_RESERVE = 0.5  # this share of a GPU is left to what a step cannot do without
# Host memory is everyone's, so each use gets a fixed amount. Activations get less: they come and go in small pieces,
# which leave holes that the process keeps.
CPU_ALLOWANCE = {"weights": 1 << 30, "activations": 1 << 28}
DECODE_SHARE = 0.7  # of the memory that is free
HOST_DECODE_SHARE = 0.25  # and on a CPU, at most this share of all the memory


@dataclass(frozen=True)
class GPUMemory:
    """A GPU's memory, in bytes."""

    free: int  # what PyTorch can still use, which includes what its allocator has cached
    total: int


def gpu_memory(device: torch.device) -> GPUMemory | None:
    """Measure a GPU's memory, or return None for any other device."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return GPUMemory(free + cached, total)


def spare_bytes(device: torch.device, use: str, held: int = 0) -> float:
    """Return the bytes that merged "weights" or kept "activations" may still take, if they have `held` already."""
    gpu = gpu_memory(device)
    if gpu is not None:
        return gpu.free - GPU_RESERVE * gpu.total
    return CPU_ALLOWANCE[use] - held


def decode_budget(device: torch.device) -> float:
    """Return the bytes that one batch of decoding may plan to take."""
    gpu = gpu_memory(device)
    if gpu is not None:
        return DECODE_SHARE * gpu.free
    host = psutil.virtual_memory()
    return min(DECODE_SHARE * host.available, HOST_DECODE_SHARE * host.total)
