"""What the benchmarks share: isolation, peak memory and reporting."""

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
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *args: Any) -> Result:
    """A fresh interpreter has its own imports and its own peak memory. What it prints goes to standard error."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, function, *args).result()


def _quietly(function: Callable[..., Result], *args: Any) -> Result:
    with redirect_stdout(sys.stderr):
        return function(*args)


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(function: Callable[[], object], repeats: int) -> float:
    """The median of `repeats` calls, after one to warm up."""
    times = []
    for _ in range(1 + repeats):
        synchronize()
        start = time.perf_counter()
        function()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def peak_bytes() -> int:
    """On a GPU, the most that was allocated. Otherwise the process's peak resident size, on Linux."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Let `peak_bytes` start again from what is in use now, and return that."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def machine() -> str:
    if torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        device = f"CPU: {names[0]}, {os.cpu_count()} cores"
    return f"{device}; " + ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
