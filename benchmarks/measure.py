"""What the benchmarks share: process isolation, timing, peak memory and tables."""

import gc
import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def in_own_process(function: Callable[..., Result], *args: object) -> Result:
    """Call `function` in a fresh interpreter, which has its own imports and its own peak memory.

    What it prints goes to standard error.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_printing_to_stderr, function, *args).result()


def _printing_to_stderr(function: Callable[..., Result], *args: object) -> Result:
    with redirect_stdout(sys.stderr):
        return function(*args)


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def time_once(function: Callable[[], object]) -> float:
    """The seconds that one call takes, with the work that it queues on the GPU."""
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def median_seconds(function: Callable[[], object], repeats: int) -> float:
    """The median of `repeats` calls, after one to warm up."""
    function()
    return statistics.median(time_once(function) for _ in range(repeats))


def peak_bytes() -> int:
    """On a GPU, the most that was allocated. Otherwise the process's peak resident size, on Linux."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def peak_reserved_bytes() -> int:
    """The most GPU memory that the allocator held, which includes the pools of CUDA graphs. It is 0 on a CPU."""
    return torch.cuda.max_memory_reserved() if DEVICE == "cuda" else 0


def reset_peak() -> int:
    """Let `peak_bytes` start again from what is in use now, and return that."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def release_memory() -> None:
    """Give the GPU memory of objects that are no longer referenced back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def cap_gpu_memory(cap: int) -> None:
    """Make this process behave as on a card of `cap` bytes. It does nothing on a CPU or on a smaller card.

    The allocator enforces the cap. fastmm and Unsloth plan their memory from what PyTorch says about the card, so each
    of those answers describes the smaller card too.
    """
    if DEVICE == "cpu":
        return
    real_info = torch.cuda.mem_get_info
    _, total = real_info()
    if total <= cap:
        return
    torch.cuda.set_per_process_memory_fraction(cap / total)

    def capped_info(device: torch.types.Device = None) -> tuple[int, int]:
        free, _ = real_info(device)
        return min(free, cap - torch.cuda.memory_reserved(device)), cap

    torch.cuda.mem_get_info = capped_info
    # Unsloth multiplies the total by this fraction, which would apply the cap twice.
    torch.cuda.get_per_process_memory_fraction = lambda device=None: 1.0
    # Unsloth sizes some of its buffers and caches as a share of this.
    properties_class = type(torch.cuda.get_device_properties(0))
    properties_class.total_memory = property(lambda _: cap)  # type: ignore[assignment]


def machine() -> str:
    """The device and the versions, for the line above a table."""
    if DEVICE == "cuda":
        device = torch.cuda.get_device_name()
    else:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        device = f"CPU: {names[0]}, {os.cpu_count()} cores"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))
    return f"{device}; {versions}"


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    return "\n".join(map(table_row, (header, ["---"] * len(header), *rows)))
