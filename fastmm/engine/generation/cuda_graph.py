"""Capturing a decode step as a CUDA graph, whose replay launches the step's many small kernels as one.

A graph holds addresses, and a replay over freed memory ends the process. So the graphs of a batch share one pool, are
captured together and dropped together, and keep alive every tensor from outside the pool that an operator read.
A model on several GPUs has a pool on each, and several graphs for a step: see `split_capture.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmm.engine.generation.split_capture import SplitGraph, capture_split
from fastmm.models.devices import DevicePlacement
from fastmm.utils import gpu
from fastmm.utils.logging import warn_once


@dataclass(frozen=True)
class DecodeStep:
    """A decode step for one batch size, with the tensors that must be restored to undo it."""

    rows: int
    run: Callable[[], object]
    results: Sequence[Tensor]  # what it samples
    state: Sequence[Tensor]  # all that it changes, `results` included

    def dry_run(self, run: Callable[[], object]) -> list[Tensor]:
        """Return the results of `run`, which is the eager step or its replay, and undo its changes."""
        with restoring(self.state):
            run()
            return [tensor.clone() for tensor in self.results]


class CudaGraphs:
    """A graph for each bucket of rows. After one failure, steps run eagerly."""

    def __init__(self, placement: DevicePlacement) -> None:
        self._devices = placement.devices
        are_gpus = list(map(gpu.is_gpu, self._devices))
        is_offloaded = placement.is_offloaded
        self.enabled = all(are_gpus) and not is_offloaded
        if is_offloaded or any(are_gpus) != all(are_gpus):
            warn_once(
                "Some weights are kept on the host or on disk, so decoding is slower: it has no CUDA graphs, and an "
                "offloaded layer is not fused. To fit the model, load it in fewer bits or give device_map more GPUs."
            )
        self.clear()

    def __len__(self) -> int:
        return len(self._replays)

    @property
    def nbytes(self) -> int:
        """The memory that the graphs hold, on all devices."""
        between = [replay for replay in self._replays.values() if isinstance(replay, SplitGraph)]
        return sum(pool.nbytes for pool in self._pools.values()) + sum(graph.nbytes for graph in between)

    def clear(self) -> None:
        """Drop every graph."""
        self._replays: dict[int, Callable[[], object]] = {}
        self._pools: dict[torch.device, gpu.GraphPool] = {}
        self._inputs: dict[int, UntypedStorage] = {}  # by address

    def run(self, rows: int, step: Callable[[], object]) -> None:
        """Replay the graph for this many rows, or call `step` if there is none."""
        self._replays.get(rows, step)()

    def capture(self, steps: Iterator[DecodeStep]) -> None:
        """Replace all the graphs. The largest step comes first, so that the others fit in the memory that it frees."""
        self.clear()
        self._pools = {device: gpu.GraphPool(device) for device in self._devices}
        for step in steps:
            problem = self._capture(step)
            if problem is not None:
                warn_once(f"Decoding runs without CUDA graphs, which is slower: {problem}")
                self.enabled = False
                self.clear()
                return

    def is_current(self, step: DecodeStep) -> bool:
        """Whether a replay still matches the eager step. A graph freezes the Python values that its capture saw."""
        return _agree(step.dry_run(self._replays[step.rows]), step.dry_run(step.run))

    def _capture(self, step: DecodeStep) -> str | None:
        """Add a step's graph. Return None, or the reason why it cannot be captured."""
        expected = step.dry_run(step.run)  # which also compiles and autotunes its kernels

        def watched_step() -> None:
            with _without_cached_casts(), _KeepInputsAlive(self._inputs):
                step.run()

        try:
            with restoring(step.state):
                replay = self._replays[step.rows] = self._record(watched_step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0]
        return None if _agree(step.dry_run(replay), expected) else "its replay differs from the eager step"

    def _record(self, work: gpu.Work) -> gpu.Work:
        if len(self._pools) > 1:
            return capture_split(work, self._pools)
        return self._pools[self._devices[0]].capture(work)


@contextmanager
def restoring(state: Sequence[Tensor]) -> Iterator[None]:
    """Put these tensors' values back after the block, in place."""
    saved = [tensor.clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, copy in zip(state, saved, strict=True):
            tensor.copy_(copy)


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    pairs = zip(found, expected, strict=True)
    return all(torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3, equal_nan=True) for ours, theirs in pairs)


class _KeepInputsAlive(TorchDispatchMode):
    """Adds to `held` each storage that an operator in the `with` block reads, unless the block allocated it."""

    def __init__(self, held: dict[int, UntypedStorage]) -> None:
        super().__init__()
        self._held = held
        self._made: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for storage in _storages((args, kwargs)):
            if storage.data_ptr() not in self._made:
                self._held[storage.data_ptr()] = storage
        output = operator(*args, **kwargs or {})
        self._made.update(storage.data_ptr() for storage in _storages(output) if storage.data_ptr() not in self._held)
        return output


def _storages(values: object) -> list[UntypedStorage]:
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)]


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Empty autocast's cache on both sides of a capture.

    A graph must cast a trained weight itself, or it would go on reading the weight as it once was. And a cast that was
    only recorded has no values that an eager step could use.
    """
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
