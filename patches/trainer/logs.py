"""A run's logs: a short line and the expected finish on the terminal, and the `log.jsonl` behind the report."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState, TrainingArguments

from fastmm.patches.trainer.state import Run
from fastmm.report import picture_files, run_log

TIMED_STEPS = 3  # after the first, which also warms up
LOGS_BETWEEN_PRUNING = 50

# The metrics of the short line, each with its label and its format.
_SHORT = {
    "reward": ("reward", ".3f"),
    "reward_std": ("spread", ".3f"),
    "completions/mean_length": ("length", ".1f"),
    "kl": ("kl", ".4f"),
    "loss": ("loss", ".4f"),
    "rewards/margins": ("margin", ".3f"),
    "rewards/accuracies": ("preferred", ".3f"),
    "mean_token_accuracy": ("token accuracy", ".3f"),
    "dynamic_sample/replaced_groups": ("replaced", ".3g"),
}


def shorten_lines(callbacks: list[TrainerCallback]) -> None:
    """Make the printing callbacks show only a few metrics. All still reach the history and the trackers."""
    for callback in callbacks:
        if type(callback) in (PrinterCallback, ProgressCallback):
            vars(callback)["on_log"] = partial(_print_short_line, callback.on_log)


def _print_short_line(
    print_all: Callable[..., None], args: TrainingArguments, state: TrainerState, *others: object, **kwargs: Any
) -> None:
    logs = kwargs.get("logs") or {}
    prefix = "eval_" if "eval_loss" in logs else ""
    if f"{prefix}loss" not in logs:
        print_all(args, state, *others, **kwargs)
    elif state.is_world_process_zero:
        figures = run_log.finite(logs)
        line = [f"{'eval' if prefix else 'step'} {state.global_step}"]
        line += [
            f"{label} {round(figures[prefix + name], 4) + 0.0:{form}}"  # which turns -0 into 0
            for name, (label, form) in _SHORT.items()
            if prefix + name in figures
        ]
        seconds = sum(value for name, value in figures.items() if name.startswith("seconds/"))
        tqdm.write("  ".join([*line, f"{seconds:.1f} s"] if seconds else line))


class FinishCallback(TrainerCallback):
    """Prints once, after the first steps, when the run is expected to finish."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None  # this process's first step, and the time at which it ended

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._first = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._first = self._first or (state.global_step, time.monotonic())
        first_step, began = self._first
        timed, left = state.global_step - first_step, state.max_steps - state.global_step
        if timed == _steps_to_time(args) and left > 0 and state.is_world_process_zero:
            tqdm.write(expected_finish((time.monotonic() - began) / timed, left, datetime.now()))


def _steps_to_time(args: TrainingArguments) -> int:
    """A number of steps that holds whole rollouts, since a step that reuses one is far quicker."""
    micro_batches = (getattr(args, "steps_per_generation", None) or 1) * getattr(args, "num_iterations", 1)
    cycle = math.ceil(micro_batches / args.gradient_accumulation_steps)
    return cycle * math.ceil(TIMED_STEPS / cycle)


def expected_finish(step_seconds: float, steps_left: int, now: datetime) -> str:
    seconds = step_seconds * steps_left
    hours, minutes = divmod(round(seconds / 60), 60)
    span = f"{hours} h {minutes} min" if hours else f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"
    finish = now + timedelta(seconds=seconds)
    clock = f"{finish:%H:%M}" if finish.date() == now.date() else f"{finish:%H:%M on %d %b}"
    return f"Expected to finish at {clock}, in {span}: {steps_left:,} more at {step_seconds:.1f} s a step."


def peak_memory(devices: Sequence[torch.device]) -> dict[str, int]:
    """The most bytes that PyTorch has reserved on any one GPU, or without one, that this process has held."""
    if reserved := [torch.cuda.max_memory_reserved(device) for device in devices if device.type == "cuda"]:
        return {"GPU": max(reserved)}
    if sys.platform == "win32":
        return {"process": psutil.Process().memory_info().peak_wset}
    import resource  # which Windows lacks

    unit = 1 if sys.platform == "darwin" else 1024
    return {"process": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


class RunLogCallback(TrainerCallback):
    """Adds each logged step to the log in `output_dir`, with its latest rows, the diagnosis and the peak memory."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._logs = 0

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: Mapping[str, object], **__: object
    ) -> None:
        if args.log_completions and state.is_world_process_zero and "train_runtime" not in logs:
            self._append(args, run_log.Entry(state.global_step, run_log.finite(logs), self._run.take_groups()))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if args.log_completions and state.is_world_process_zero:
            if self._run.diagnosis is not None:
                self._run.diagnosis.conclude()  # its own callback comes after this one
            self._append(args, run_log.Entry(state.global_step, {}, self._run.take_groups(), is_end=True))

    def _append(self, args: TrainingArguments, entry: run_log.Entry) -> None:
        run, folder = self._run, Path(args.output_dir)
        entry.model = run.policy.structure.base.name_or_path
        entry.peak_memory = peak_memory([args.device, *run.policy.structure.placement.devices])
        if run.diagnosis is not None:
            entry.diagnosis, entry.diagnosis_steps = run.diagnosis.messages, run.diagnosis.steps
        run_log.append(folder, entry)
        self._logs += 1
        if self._logs % LOGS_BETWEEN_PRUNING == 0:
            picture_files.prune(folder / run_log.PICTURES, run_log.MAX_PICTURE_BYTES)
