"""Capturing a decode step as a CUDA graph, whose replay launches the step's many small kernels as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastmm.notices import warn_once

Step = Callable[[], None]
Capture = Callable[[Step], Step]  # takes a step, and returns its replay


class CudaGraphRunner:
    """Captures steps, and compares each graph with the eager step before use. After one failure, it captures none."""

    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture

    @classmethod
    def for_model(cls, model: nn.Module) -> "CudaGraphRunner":
        """Return a runner that captures if the whole model is on one GPU, and otherwise runs steps eagerly."""
        devices = {weight.device for weight in model.parameters()}
        if len(devices) == 1 and devices.pop().type == "cuda":
            return cls(_capture_cuda_graph)
        return cls(None)

    @property
    def enabled(self) -> bool:
        """Whether steps are captured."""
        return self._capture is not None

    def step_and_capture(self, step: Step, state: Sequence[Tensor]) -> Step:
        """Run `step` once, and return the fastest way to run it again. It may change nothing but `state`."""
        if self._capture is None:
            step()
            return step
        before = _snapshot(state)
        step()
        expected = _snapshot(state)
        try:
            _restore(state, before)
            replay = self._capture(step)
            _restore(state, before)
            replay()
            if _agree(state, expected):
                return replay
            problem = "its replay differs from the eager step"
        except RuntimeError as error:
            problem = str(error).strip().partition("\n")[0]
        warn_once(f"Decoding runs without CUDA graphs, which is slower: {problem}")
        _restore(state, expected)
        self._capture = None
        return step


def _capture_cuda_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with _forbidding_syncs():  # a capture that meets a sync fails halfway, so find that out in an ordinary run
        step()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _snapshot(state: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in state]


def _restore(state: Sequence[Tensor], snapshot: Sequence[Tensor]) -> None:
    for tensor, saved in zip(state, snapshot, strict=True):
        tensor.copy_(saved)


def _agree(state: Sequence[Tensor], snapshot: Sequence[Tensor]) -> bool:
    for tensor, saved in zip(state, snapshot, strict=True):
        if not torch.allclose(tensor, saved, rtol=1e-3, atol=1e-3, equal_nan=True):
            return False
    return True
