"""Memory budgets: how much a batch of decoding may take, and how much is spare for things that only save time."""

import psutil
import torch

from fastmm.utils import gpu

GPU_RESERVE = 0.5  # the share of a GPU that optional copies and caches leave free
# Host memory is shared with other programs, so each use gets a fixed amount. Activations get less, because they
# fragment the heap.
CPU_ALLOWANCE = {"weights": 1 << 30, "activations": 3 << 28}
KEPT_SHARE = 1 / 16  # of a GPU: what decoding may always hold between rollouts
DECODE_SHARE = 0.7  # of the memory that is free
HOST_DECODE_SHARE = 0.25  # and on a CPU, at most this share of all the memory


def spare_bytes(device: torch.device) -> float:
    """Return the bytes that decoding's copies of weights may take."""
    card = gpu.memory(device)
    if card is not None:
        return card.free - GPU_RESERVE * card.total
    return CPU_ALLOWANCE["weights"]


def keepable_bytes(card: gpu.Memory) -> float:
    """Return the size of the largest running batch that may be kept, on a card that does not hold it yet."""
    return max(KEPT_SHARE * card.total, card.free - GPU_RESERVE * card.total)


def decode_budget(device: torch.device) -> float:
    """Return the bytes that one batch of decoding may plan to take."""
    card = gpu.memory(device)
    if card is not None:
        return DECODE_SHARE * card.free
    host = psutil.virtual_memory()
    return min(DECODE_SHARE * host.available, HOST_DECODE_SHARE * host.total)
