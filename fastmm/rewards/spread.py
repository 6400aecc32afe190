"""Whether the rewards of a group differ, and so can teach anything."""

import torch
from torch import Tensor


def varies(rewards: Tensor) -> Tensor:
    """Whether the rewards along dimension 1 differ, leaving NaN aside."""
    return rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)
