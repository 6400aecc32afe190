"""Replaying a decoding step as a CUDA graph, which launches its many small kernels as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fastmm.notices import warn_once

Step = Callable[[], None]
Recorder = Callable[[Step], Step]


class CudaGraphRunner:
    """Each recording is compared with the eager step before it is used. After one failure, none is made again."""

    def __init__(self, record: Recorder | None) -> None:
        self._record = record

    @property
    def enabled(self) -> bool:
        return self._record is not None

    def step_and_record(self, step: Step, state: Sequence[Tensor]) -> Step:
        """Run `step` once, and return the fastest way to run it again. It may change nothing but `state`."""
        if self._record is None:
            step()
            return step
        before = [tensor.clone() for tensor in state]
        step()
        expected = [tensor.clone() for tensor in state]
        try:
            _restore(state, before)
            replay = self._record(step)
            _restore(state, before)
            replay()
            agrees = all(torch.allclose(*pair, 1e-3, 1e-3, True) for pair in zip(state, expected, strict=True))
            problem = None if agrees else "its replay differs from the eager step"
        except RuntimeError as error:
            problem = str(error).strip().partition("\n")[0]
        if problem is None:
            return replay
        warn_once(f"Decoding runs without CUDA graphs, which is slower: {problem}")
        _restore(state, expected)
        self._record = None
        return step


def recorder_for(model: torch.nn.Module) -> Recorder | None:
    devices = {weight.device for weight in model.parameters()}
    return _cuda_graph if len(devices) == 1 and devices.pop().type == "cuda" else None


def _cuda_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with _without_waiting():  # a capture that meets a wait fails halfway, so find that out in an ordinary run
        step()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


@contextmanager
def _without_waiting() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _restore(state: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.copy_(value)
