"""Saving and restoring the global random number generators of Python, NumPy, the CPU and every GPU."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]  # with the keys of a checkpoint's `rng_state.pth`


def get_random_state() -> RandomState:
    state: RandomState = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def set_random_state(state: RandomState) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if "cuda" in state:
        torch.cuda.set_rng_state_all(state["cuda"])


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restore the generators after the block, so that its draws and seeds do not affect later ones."""
    state = get_random_state()
    try:
        yield
    finally:
        set_random_state(state)
