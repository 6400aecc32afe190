"""How much memory there is for things that only save time."""

import os

import torch

GPU_RESERVE = 0.5  # this share of a GPU is left to what a step cannot do without
# Host memory is everyone's, so each use gets a fixed amount. Activations get less: they come and go in small pieces,
# which leave holes that the process keeps.
CPU_ALLOWANCE = {"weights": 1 << 30, "activations": 1 << 28}


def memory(device: torch.device) -> tuple[int, int] | None:
    """The bytes that PyTorch can still use on a GPU, and its size."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


def spare(device: torch.device, use: str, held: int = 0) -> float:
    """The bytes that one such use may still take, if it has `held` already."""
    if (room := memory(device)) is not None:
        return room[0] - GPU_RESERVE * room[1]
    return CPU_ALLOWANCE[use] - held


def free(device: torch.device) -> float:
    """The bytes that necessary work may plan to take: most of what is free on a GPU, or a quarter of the host's."""
    if (room := memory(device)) is not None:
        return 0.7 * room[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 4 if hasattr(os, "sysconf") else 1 << 30
