"""All that fastmm asks of a GPU, apart from tensors.

Other modules call these functions through this module, as in `gpu.is_gpu(device)`. So a test that replaces them takes
every GPU branch on a CPU: see `tests/support/gpu_mode.py`.
"""

import gc
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction

Work = Callable[[], object]
_TIMINGS = 5
_REPEATS = 4  # in a timed graph, since a replay takes longer to start than a short kernel to run
_FIRST_TENSOR_CORES = {torch.float16: (7, 5), torch.bfloat16: (8, 0)}  # compute capabilities
_pools: "WeakSet[GraphPool]" = WeakSet()


@dataclass(frozen=True)
class Card:
    """A model of GPU."""

    name: str
    generation: int  # the major compute capability: 7 for a T4, 8 for an A40, 9 for an H100


@dataclass(frozen=True)
class Memory:
    """A GPU's memory, in bytes."""

    free: int  # what PyTorch can still use, which includes what its allocator has cached, but for graphs
    total: int


def is_gpu(device: torch.device) -> bool:
    """Whether the device is a GPU."""
    return device.type == "cuda"


def default_device() -> torch.device:
    """Return the current GPU if there is one, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_available() -> bool:
    """Whether this machine has a GPU."""
    return is_gpu(default_device())


def card(device: torch.device) -> Card:
    """Describe a GPU."""
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, properties.major)


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has NVIDIA's instructions for matrix products in this dtype."""
    if torch.version.hip or dtype not in _FIRST_TENSOR_CORES:
        return False
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _FIRST_TENSOR_CORES[dtype]


def memory(device: torch.device) -> Memory | None:
    """Measure a GPU's memory, or return None for any other device."""
    if not is_gpu(device):
        return None
    free, total = torch.cuda.mem_get_info(device)
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (counts[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    in_graphs = sum(pool.nbytes for pool in _pools if pool.device == device)
    return Memory(free + reserved - allocated - in_graphs, total)


def launch(kernel: "JITFunction", grid: tuple[int, ...], first: Tensor, *others: object, **options: object) -> None:
    """Launch a Triton kernel on the device of its first argument, which need not be the current one."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *others, **options)


class GraphPool:
    """CUDA graphs that share their memory. They run one at a time, and are freed together, with the pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nbytes = 0  # set aside for the graphs' temporaries, which PyTorch counts as cached
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        _pools.add(self)

    def capture(self, work: Work) -> Work:
        """Record `work`, which has run before, and return its replay. Its Python runs now, and its kernels do not.

        After an error the device is as it was, and the pool takes no more graphs.
        """
        with self.capturing() as replay:
            work()
        return replay

    @contextmanager
    def capturing(self) -> Iterator[Work]:
        """Record this device's work in the block, as `capture` does. The replay can be called after the block."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.stream(_side_stream(self.device)), _own_workspaces():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the pool cannot use what is cached, and a capture cannot free it
            reserved = torch.cuda.memory_reserved()
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                with _undisturbed():
                    yield graph.replay
            finally:
                self._end(graph)
            self.nbytes += torch.cuda.memory_reserved() - reserved
        self._graphs.append(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """End a capture. If it failed, also reset PyTorch's allocator and generator, which stay in capture mode."""
        try:
            graph.capture_end()
        except RuntimeError:
            stop = getattr(torch._C, "_cuda_endAllocateToPool", None) or torch._C._cuda_endAllocateCurrentStreamToPool  # type: ignore[attr-defined]
            with suppress(RuntimeError):  # a release that has done so itself
                stop(torch.cuda.current_device(), self._handle)
                torch._C._cuda_releasePool(torch.cuda.current_device(), self._handle)
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            raise


def seconds(work: Work, device: torch.device) -> float:
    """Time `work` inside a CUDA graph, as decoding runs it: without the Python that launches it."""

    def repeatedly() -> None:
        for _ in range(_REPEATS):
            work()

    replay = GraphPool(device).capture(repeatedly)
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMINGS + 1)]
        replay()
        events[0].record()
        for event in events[1:]:
            replay()
            event.record()
        events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1000 / _REPEATS


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Have cuBLAS take a workspace from the capture's own pool.

    It keeps one for each stream, in the pool of whichever graph came first, and any graph that dies may free it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Guard a capture: a synchronisation raises before it spoils it, and no garbage collection frees another graph."""
    mode, was_collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    gc.disable()
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        if was_collecting:
            gc.enable()
