"""Memory budgets: how much a batch of decoding may take, and how much is spare for things that only save time."""

import psutil
import torch

from fastmm.utils import gpu

GPU_RESERVE = 0.5  # this share of a GPU is left to what a step cannot do without
# Host memory is everyone's, so each use gets a fixed amount. Activations get less: they come and go in small pieces,
# which leave holes that the process keeps.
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


def may_keep(device: torch.device, held: int) -> bool:
    """Say whether decoding may hold these bytes, which it has, while the model trains. Only a GPU's graphs repay it."""
    card = gpu.memory(device)
    return card is not None and (held <= KEPT_SHARE * card.total or spare_bytes(device) >= 0)


def turn_budget(device: torch.device) -> float:
    """Return the bytes that one turn of conversations may keep for the next. Both turns' and a batch must fit."""
    return decode_budget(device) / 3


def decode_budget(device: torch.device) -> float:
    """Return the bytes that one batch of decoding may plan to take."""
    card = gpu.memory(device)
    if card is not None:
        return DECODE_SHARE * card.free
    host = psutil.virtual_memory()
    return min(DECODE_SHARE * host.available, HOST_DECODE_SHARE * host.total)
