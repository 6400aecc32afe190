"""Long rows: each phase's peak beside the memory plan's, under the cap of a smaller card, and the time of a step."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
import turns
from measure import DEVICE, cap_gpu_memory, in_own_process, peak_bytes, peak_reserved_bytes, reset_peak
from phases import PHASES

from gpu_parts.checkpoints import random_checkpoint
from gpu_parts.context import Context, format_precision, gpu_is_smaller_than, half_dtypes
from support import sized_runs
from support.shapes import QWEN3_VL_2B
from support.sized_runs import A40_REPORT, PLAN_TOLERANCE, Run, rows_of

HOST_OVERHEAD = 6e9  # bytes of a process, beside what it offloads


@dataclass(frozen=True)
class Measured:
    peaks: Mapping[str, int]  # bytes, by phase
    reserved: int
    seconds: Mapping[str, float]  # of the last step, by phase


def run_long(context: Context) -> None:
    """One step of each. Long completions are scored a row at a time, since four would take up to 59 GB of the host."""
    sizes = [rows_of(16_384, 15, torch.float16), rows_of(49_152, 24)]
    runs = [A40_REPORT, *(run for kinds in sizes for run in kinds.values()), rows_of(65_536, 24)["text"]]
    runs = [replace(run, steps=1, batch=1 if run.completion > run.prompt else run.batch) for run in runs]
    room = _Room()
    with ThreadPoolExecutor(len(runs) if context.step_options.together else 1) as pool:
        list(pool.map(lambda run: _compare(context, run, room=room), runs[:2] if context.small else runs))


def time_lengths(context: Context) -> None:
    """A small model on rows of 2K and of 20K tokens, of which half are the prompt's. Every token is decoded."""
    for tokens in (2048, 20_480):
        run = Run(QWEN3_VL_2B, 15e9, tokens // 2, tokens // 2, dtype=torch.float16, steps=2 if tokens < 4096 else 1)
        _compare(context, run, is_timed=True)


def _compare(context: Context, run: Run, is_timed: bool = False, room: "_Room | None" = None) -> None:
    what = f"{run}, {format_precision(4 if run.loading['load_in_4bit'] else None, run.dtype)}"
    if context.small:
        run = replace(run, prompt=40 + run.prompt // 1024, completion=4, pictures=0, steps=1)
        what = f"a few tokens of a tiny model, in place of {what}"
    elif run.dtype not in half_dtypes() or gpu_is_smaller_than(0.98 * run.card):
        context.add_row(what, outcome="skipped: this GPU is too small or too old")
        return
    with context.attempt(what):
        with _building:
            folder = random_checkpoint(context, run.shape)
            planned = sized_runs.planned(run, folder)
        host = planned.pop("host") + HOST_OVERHEAD
        if host > psutil.virtual_memory().total:
            context.add_row(what, outcome=f"skipped: it needs {host / 1e9:.0f} GB of host memory")
            return
        turns.leave()
        with room.taking(run.card, host) if room else nullcontext():
            measured = in_own_process(_measure, run, folder, is_timed)
        is_near = all(abs(planned[name] / peak - 1) <= PLAN_TOLERANCE for name, peak in measured.peaks.items())
        ours = (
            f"{_format_peaks({name: measured.peaks[name] for name in planned})}; {measured.reserved / 1e9:.1f} reserved"
        )
        context.add_verdict(what, "the plan", _format_peaks(planned), ours, is_near or context.small)
        if is_timed:
            phases = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in measured.seconds.items())
            context.add_row(f"{what}, by phase", ours=phases)


def _measure(run: Run, folder: Path, is_timed: bool) -> Measured:
    """In a process of its own. A run that is only measured decodes one token in 256."""
    turns.share()
    cap_gpu_memory(int(run.card))
    model, processor = sized_runs.load(run, folder)
    reserved = []

    def take_peak() -> int:
        peak = peak_bytes()
        reserved.append(peak_reserved_bytes())
        reset_peak()
        return peak

    if is_timed:
        turns.take()
    peaks, trainer = sized_runs.train(run, model, processor, take_peak, skips_tokens=not is_timed)
    log = trainer.state.log_history[run.steps - 1]
    assert log["completions/min_length"] == run.completion, "a completion ended early"
    return Measured(peaks, max(reserved), {name: log[f"seconds/{name}"] for name in PHASES})


_building = threading.Lock()  # a model without weights is built by patching torch for the whole process


class _Room:
    """Lets as many runs go at once as the card and the host have memory for, and always one."""

    def __init__(self) -> None:
        self._card = torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else 0.0
        self._host = float(psutil.virtual_memory().available)
        self._running = 0
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, card: float, host: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running or (card <= self._card and host <= self._host))
            self._add(card, host, 1)
        try:
            yield
        finally:
            with self._changed:
                self._add(card, host, -1)
                self._changed.notify_all()

    def _add(self, card: float, host: float, sign: int) -> None:
        self._card -= sign * card
        self._host -= sign * host
        self._running += sign


def _format_peaks(peaks: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size / 1e9:.2f}" for name, size in peaks.items()) + " GB"
