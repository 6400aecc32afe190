"""Trainer callbacks that say where a run's time goes: compiling and autotuning, Python's functions, and GPU kernels."""

import cProfile
import logging
import pstats
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from measure import DEVICE, machine, synchronize
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

if TYPE_CHECKING:
    from triton.knobs import CompileTimes

TOP_FUNCTIONS = 70
TOP_KERNELS = 40


@dataclass
class WarmUp:
    """fastmm's one-off work so far: Triton's compilations, and the autotuning of each kernel."""

    compilations: int = 0
    compile_seconds: float = 0.0
    autotunings: int = 0
    autotune_seconds: float = 0.0  # with the compilations that they cause
    seconds: float = 0.0  # of both, with nothing counted twice

    def __str__(self) -> str:
        compilations = f"{self.compilations} compilations in {self.compile_seconds:.1f} s"
        autotunings = f"{self.autotunings} autotunings in {self.autotune_seconds:.1f} s"
        return f"{self.seconds:.1f} s, with {compilations} and {autotunings}"


class FastmmWatch(transformers.TrainerCallback):
    """Records fastmm's warm-up at the end of each step, and its notices of a slower path. It begins at `start`."""

    def __init__(self) -> None:
        self.warm_ups: list[WarmUp] = []
        self.slow_notices: list[str] = []
        self._so_far = WarmUp()
        self._is_autotuning = False

    def start(self) -> None:
        from fastmm.kernels.autotune import Kernel
        from fastmm.utils.logging import logger

        logger.addFilter(self._note_notice)
        with suppress(ImportError):  # Triton 3.2 has no listener, so its compilations count only within autotuning
            from triton import knobs

            knobs.compilation.listener = self._note_compilation
        autotune = Kernel._autotune

        def timed_autotune(*args: Any, **kwargs: Any) -> Any:
            if self._is_autotuning:  # one kernel's reference may call another kernel
                return autotune(*args, **kwargs)
            self._is_autotuning = True
            start = time.perf_counter()
            try:
                return autotune(*args, **kwargs)
            finally:
                self._is_autotuning = False
                self._note_autotuning(time.perf_counter() - start)

        Kernel._autotune = timed_autotune  # type: ignore[method-assign]

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.warm_ups.append(replace(self._so_far))

    def _note_autotuning(self, seconds: float) -> None:
        self._so_far.autotunings += 1
        self._so_far.autotune_seconds += seconds
        self._so_far.seconds += seconds

    def _note_compilation(self, *, times: "CompileTimes", cache_hit: bool, **_: object) -> None:
        if cache_hit:
            return
        seconds = times.total / 1e6
        self._so_far.compilations += 1
        self._so_far.compile_seconds += seconds
        if not self._is_autotuning:
            self._so_far.seconds += seconds

    def _note_notice(self, record: logging.LogRecord) -> bool:
        if "slow" in record.getMessage():
            self.slow_notices.append(record.getMessage())
        return True


class StepProfiler(transformers.TrainerCallback):
    """Runs the step after `timed_steps` under cProfile and the next under torch.profiler, and writes both to a file."""

    STEPS = 2

    def __init__(self, timed_steps: int, file: Path) -> None:
        self._timed_steps = timed_steps
        self._file = file
        self._python = cProfile.Profile()
        self._torch = profile(activities=[ProfilerActivity.CUDA if DEVICE == "cuda" else ProfilerActivity.CPU])
        self._start = 0.0

    def on_step_end(self, args: object, state: transformers.TrainerState, *_: object, **kwargs: object) -> None:
        synchronize()
        seconds = time.perf_counter() - self._start
        extra_steps = state.global_step - self._timed_steps
        if extra_steps == 0:
            self._python.enable()
        elif extra_steps == 1:
            self._python.disable()
            self._write_functions(seconds)
            self._torch.start()
        elif extra_steps == 2:
            self._torch.stop()
            self._write_kernels(seconds)
        self._start = time.perf_counter()

    def _write_functions(self, seconds: float) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("w", encoding="utf-8") as file:
            print(f"{machine()}\n\nA step under cProfile took {seconds:.2f} s.", file=file)
            statistics = pstats.Stats(self._python, stream=file).strip_dirs()
            for order in ("cumulative", "tottime"):
                statistics.sort_stats(order).print_stats(TOP_FUNCTIONS)

    def _write_kernels(self, seconds: float) -> None:
        """From the raw events. `key_averages` builds a tree of them in Python, and a step has hundreds of thousands."""
        device_type = DeviceType.CUDA if DEVICE == "cuda" else DeviceType.CPU
        calls: Counter[str] = Counter()
        nanoseconds: Counter[str] = Counter()
        recording: Any = self._torch.profiler
        for event in recording.kineto_results.events():
            if event.device_type() == device_type:
                name = event.name()
                calls[name] += 1
                nanoseconds[name] += event.duration_ns()
        kind = "CUDA kernels and copies" if DEVICE == "cuda" else "CPU operators, nested ones included"
        total = f"{calls.total()} {kind}, in {nanoseconds.total() / 1e9:.2f} s"
        with self._file.open("a", encoding="utf-8") as file:
            print(f"A step under torch.profiler took {seconds:.2f} s, and ran {total}.\n", file=file)
            print(f"{'total ms':>10} {'calls':>8} {'mean us':>9}  name", file=file)
            for name, spent in nanoseconds.most_common(TOP_KERNELS):
                print(f"{spent / 1e6:10.1f} {calls[name]:8} {spent / calls[name] / 1e3:9.1f}  {name[:200]}", file=file)
