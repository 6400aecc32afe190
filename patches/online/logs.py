"""A run's logs: a short line on the terminal, TRL's table of completions, and the `log.jsonl` behind the report."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState, TrainingArguments

from fastmm.data.messages import media_parts
from fastmm.media.sources import describe, without_secrets
from fastmm.patches.grpo.dynamic_sampling import ScoredRollout
from fastmm.patches.online.state import SAMPLES, RunState
from fastmm.report import run_log
from fastmm.report.groups import Group, add_completion, new_group
from fastmm.rewards.comparison import reference_of

# The metrics of the short line, each with its label and its format.
_SHORT = {
    "reward": ("reward", ".3f"),
    "reward_std": ("spread", ".3f"),
    "completions/mean_length": ("length", ".1f"),
    "kl": ("kl", ".4f"),
    "loss": ("loss", ".4f"),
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
    prefix = "eval_" if "eval_reward" in logs else ""
    if f"{prefix}reward" not in logs:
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


def add_to_trls_table(run: RunState) -> None:
    """Add each completion's row number, media and reference answer to TRL's table."""
    if run.trl.args.log_completions:
        parts = [media_parts(row.fields.get("prompt", "")) for row in run.rows]
        columns: dict[str, list[Any]] = {
            "row": [row.number for row in run.rows],
            "media": [", ".join(describe(part.get(part["type"])) for part in own) for own in parts],
            "reference": [reference_of(row.fields, run.trl.reward_functions) for row in run.rows],
        }
        run.trl.log_columns(columns)


def gather_with_media_named(gather: Callable[[Any], Any], entries: object) -> object:
    """Gather for TRL's table, which cannot store a video or a sound, with the name of each in its place."""
    return gather(_with_media_named(entries))


def _with_media_named(entry: object) -> object:
    if isinstance(entry, list):
        return [_with_media_named(item) for item in entry]
    if not isinstance(entry, dict):
        return entry
    kind = entry.get("type")
    if kind in ("video", "audio"):
        return {"type": kind, kind: describe(entry.get(kind))}
    if kind == "image" and isinstance(entry.get(kind), str):
        return {**entry, kind: without_secrets(entry[kind])}
    if "content" in entry:
        return {**entry, "content": _with_media_named(entry["content"])}
    return entry


def note_groups(run: RunState, rollout: ScoredRollout) -> None:
    """Keep the rollout as plain data, in case this step is logged. Every process must call this."""
    trl = run.trl
    if not trl.args.log_completions:
        return
    start = trl.accelerator.process_index * len(rollout.rows)
    size = trl.group_size if trl.is_training else trl.evaluation_group_size
    rewards, advantages = rollout.rewards.tolist(), rollout.batch["advantages"].flatten().tolist()
    pieces: dict[int, Group] = {}
    for index, (row, sample) in enumerate(zip(rollout.rows, rollout.batch[SAMPLES], strict=True)):
        place = (start + index) // size
        if place not in pieces:
            reference = reference_of(row.fields, trl.reward_functions)
            pieces[place] = new_group(row.number, row.fields.get("prompt", ""), sample.prompt.parts, reference)
        completion = sample.completion
        text = f"({len(completion.frames)} frames)" if completion.frames else _decoded(run, completion.tokens)
        by_name = dict(zip(trl.reward_names, rewards[start + index], strict=True))
        add_completion(pieces[place], text, "length" if trl.is_truncated(completion) else "stop", by_name)
        pieces[place]["advantages"].append(advantages[index])
    gathered = groupby(gather_object(list(pieces.items())), lambda piece: piece[0])
    run.logged_groups = [_as_one([group for _, group in same_place]) for _, same_place in gathered]


def _decoded(run: RunState, tokens: list[int]) -> str:
    return run.trl.tokenizer.decode(tokens, skip_special_tokens=True)


def _as_one(pieces: list[Group]) -> Group:
    """Join the parts of a group that several processes have shared."""
    group, *others = pieces
    for other in others:
        group["completions"] += other["completions"]
        group["finish_reasons"] += other["finish_reasons"]
        group["advantages"] += other["advantages"]
        for name, rewards in other["rewards"].items():
            group["rewards"][name] += rewards
    return group


class RunLogCallback(TrainerCallback):
    """Adds each logged step to the log in `output_dir`, with the latest rollout."""

    def __init__(self, run: RunState) -> None:
        self._run = run

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: Mapping[str, object], **__: object
    ) -> None:
        run = self._run
        groups, run.logged_groups = run.logged_groups, []
        if args.log_completions and state.is_world_process_zero and "train_runtime" not in logs:
            diagnosis = run.diagnosis.messages if run.diagnosis else []
            model = run.policy.structure.base.name_or_path
            entry = run_log.Entry(state.global_step, run_log.finite(logs), groups, diagnosis, model)
            run_log.append(Path(args.output_dir), entry)
