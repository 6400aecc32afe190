"""The global random number generators, in the layout of a checkpoint's `rng_state.pth`."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

RandomState = dict[str, object]


def current(processes: int) -> RandomState:
    state: RandomState = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        state["cuda"] = torch.cuda.get_rng_state_all() if processes > 1 else torch.cuda.get_rng_state()
    return state


def write(states: Sequence[RandomState], checkpoint: Path) -> None:
    """Put the state of each process in the place of those that the checkpoint has."""
    for file in checkpoint.glob("rng_state*.pth"):
        file.unlink()
    for process, state in enumerate(states):
        name = f"rng_state_{process}.pth" if len(states) > 1 else "rng_state.pth"
        torch.save(state, checkpoint / name)


@contextmanager
def forked() -> Iterator[None]:
    """What the block draws has no effect on what is drawn after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
