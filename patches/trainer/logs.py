"""A run's logs: a short line on the terminal, and the `log.jsonl` behind the report."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState, TrainingArguments

from fastmm.patches.trainer.state import Run
from fastmm.report import run_log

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


class RunLogCallback(TrainerCallback):
    """Adds each logged step to the log in `output_dir`, with its latest rows."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: Mapping[str, object], **__: object
    ) -> None:
        run = self._run
        if args.log_completions and state.is_world_process_zero and "train_runtime" not in logs:
            diagnosis = run.diagnosis.messages if run.diagnosis else []
            model = run.policy.structure.base.name_or_path
            entry = run_log.Entry(state.global_step, run_log.finite(logs), run.take_groups(), diagnosis, model)
            run_log.append(Path(args.output_dir), entry)
