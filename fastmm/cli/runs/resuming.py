"""Deciding whether `fastmm train` starts a new run in its folder, resumes the one that is there, or refuses."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastmm.cli import inputs
from fastmm.cli.flags import LOADING, LORA, PROMPTING
from fastmm.cli.runs.config import RunConfig
from fastmm.cli.runs.older_runs import record_from_files
from fastmm.cli.runs.record import (
    ADAPTIVE_SCHEDULES,
    DATA_SETTINGS,
    PRECISIONS,
    STEP_OF_A_PROCESS,
    RunRecord,
    record_of,
)
from fastmm.patches.trainer.recovery import output_dir
from fastmm.utils.logging import logger

_LOCK = "_run.lock"  # transformers uploads no name that begins with an underscore

_ROW_ORDER = {"seed", "data_seed", "shuffle_dataset", "num_generations", "num_iterations", "dataloader_drop_last"}
_ROW_ORDER |= {"generation_batch_size", "completions_per_step"}

# These can never change, since a checkpoint's weights and optimizer state would not fit.
_FIXED = {*LORA, "full_finetuning", "optim", "optim_args", "optim_target_modules"} - {"lora_dropout"}
_FIXED_BY_ADAPTIVE_SCHEDULE = {"lr_scheduler_type", "lr_scheduler_kwargs", "metric_for_best_model"}
# These define a run, and change only with --resume_from_checkpoint. Any other setting may change freely.
_JOB = {"model", "teacher", "data", "rows", "eval_data", "reward", *DATA_SETTINGS}
_DEFINING = {*_JOB, "precision", "max_length", *LOADING, *PROMPTING, *_ROW_ORDER}
_RUN_LENGTH = {"max_steps", "num_train_epochs"}
# These follow from the machine or from other settings, unless they are given.
_DERIVED = {"bf16", "fp16", "generation_batch_size", "steps_per_generation", "completions_per_step"}
_NEVER_INHERITED = {*_JOB, "reward_code"}


def locked(folder: Path) -> AbstractContextManager[None]:
    """Lock a run's folder against other commands."""
    output_dir.require_writable(folder)
    refusal = f"{folder} is in use by another `fastmm train`. Wait for it or stop it, or choose another --output_dir."
    return inputs.locked(folder / _LOCK, refusal)


def refuse_to_overwrite(folder: Path) -> None:
    """Refuse a folder that holds a model and no checkpoint, since training would destroy that model."""
    if inputs.holds_model(folder) and not output_dir.checkpoints(folder):
        raise ValueError(f"{folder} holds a model, and no checkpoint to resume. Choose another --output_dir.")


def checkpoint_to_resume(config: RunConfig) -> Path | None:
    """The checkpoint that was named, or else the folder's latest. None for a new run."""
    folder, named = Path(config.args.output_dir), named_checkpoint(config.args.resume_from_checkpoint)
    has_checkpoints = bool(output_dir.checkpoints(folder))
    if not isinstance(named, Path):
        remedy = "Copy the folder again, or choose another --output_dir to start anew."
        return output_dir.latest_whole(folder, remedy) if has_checkpoints else None
    if not (named / output_dir.STATE).is_file():
        raise ValueError(
            f"{named} is no checkpoint: it has no {output_dir.STATE}. Name one, such as run/checkpoint-25."
        )
    if has_checkpoints and named.resolve().parent != folder.resolve():
        raise ValueError(
            f"{folder} has checkpoints of its own, which a run from {named} would replace. Leave out "
            "--resume_from_checkpoint to go on with those, or choose another --output_dir."
        )
    return named


def reconcile(
    config: RunConfig, record: RunRecord, checkpoint: Path, reward_names: Sequence[str]
) -> tuple[RunConfig, RunRecord]:
    """The config and the record with which to resume, with the settings that they inherit from the checkpoint's run."""
    earlier = RunRecord.read(checkpoint) or record_from_files(checkpoint, reward_names)
    method = earlier.settings.get("method", config.method.name)
    if method != config.method.name:
        raise ValueError(
            f"{checkpoint.parent} holds a run of --method {method}. To train its model further with "
            f"{config.method.name}, give --model {checkpoint.parent} and another --output_dir."
        )
    kept = _inherited_flags(earlier, record)
    config = config.with_flags(kept)
    if step := _same_step(config, earlier, record.given):
        config = config.with_flags(step)
        kept = {name: value for name, value in kept.items() if name not in step}
        earlier = replace(earlier, settings=earlier.settings | step)
        logger.info(f"With another number of processes, a step keeps its size by {_listed(step)}.")
    settings = record_of(config, record.settings["rows"], record.contents).settings
    record = replace(record, settings=settings, began_in_script=earlier.began_in_script)
    _check_changes(config, checkpoint, earlier, record)
    if "data" not in earlier.contents:
        logger.info(f"{checkpoint} has no digest of its data, so --data is taken to be what it trained on.")
    if kept:
        logger.info(f"The run keeps its own {_listed(kept)}.")
    return config, record


def _same_step(config: RunConfig, earlier: RunRecord, given: Sequence[str]) -> dict[str, int]:
    """The batch settings that the command leaves open, set so that its processes take a step of the earlier size."""
    args, size = config.args, earlier.settings.get("completions_per_step")
    if size is None or earlier.processes == args.world_size or size % args.world_size:
        return {}
    of_a_process = size // args.world_size
    micro_batch = math.gcd(of_a_process, args.per_device_train_batch_size)
    sizes = zip(STEP_OF_A_PROCESS, (micro_batch, of_a_process // micro_batch), strict=True)
    step = {name: value for name, value in sizes if value != getattr(args, name)}
    return step if step.keys().isdisjoint(given) else {}


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _inherited_flags(earlier: RunRecord, now: RunRecord) -> dict[str, Any]:
    """The earlier run's value of each setting that neither command gives, where today's default differs.

    A prompt setting is inherited whenever this command leaves it out, even if the earlier one gave it.
    """
    given = {*now.given, *(_RUN_LENGTH if _RUN_LENGTH & set(now.given) else ())}  # either one sets the length
    flags = {}
    for name in earlier.differences(now):
        is_left_out = name not in given and (name not in earlier.given or name in PROMPTING)
        if is_left_out and name == "precision":
            flags[PRECISIONS[earlier.settings[name]]] = True
        elif is_left_out and name not in _DERIVED | _NEVER_INHERITED:
            flags[name] = earlier.settings[name]
    return flags


def _check_changes(config: RunConfig, checkpoint: Path, earlier: RunRecord, now: RunRecord) -> None:
    """Log the settings that change on resuming. Refuse if one may not change, or if no step is left to use it."""
    named = {*earlier.given, *now.given}
    changed = [name for name in earlier.differences(now) if name in named or name not in _DERIVED - _DEFINING]
    is_adaptive = any(record.settings.get("lr_scheduler_type") in ADAPTIVE_SCHEDULES for record in (earlier, now))
    unchangeable = _FIXED | (_FIXED_BY_ADAPTIVE_SCHEDULE if is_adaptive else set())
    fixed = [name for name in changed if name in unchangeable or (name == "model" and earlier.began_in_script)]
    is_asked_to_resume = named_checkpoint(config.args.resume_from_checkpoint)
    defining = [] if is_asked_to_resume else [name for name in changed if name in _DEFINING]
    steps = steps_if_finished(config, checkpoint)
    unused = [name for name in changed if name not in _RUN_LENGTH] if steps else []

    refused = list(dict.fromkeys([*fixed, *defining, *unused]))
    if not refused:
        if changed:
            logger.info(f"The run has had {_describe_changes(changed, earlier, now, 'and goes on with')}.")
        return
    found = f"{checkpoint.parent} holds a run with {_describe_changes(refused, earlier, now, 'and this one has')}."
    ways = "Repeat the earlier command to go on with that run, or choose another --output_dir to start anew."
    if "completions_per_step" in refused and earlier.processes != now.processes:
        found += (
            f" The batch settings are for each process, and it had {earlier.processes} where this has {now.processes}:"
            " give --processes, or a --gradient_accumulation_steps that makes the same step."
        )
    needs = ["--resume_from_checkpoint"] if defining else []
    needs += [f"a --max_steps above the {steps} that it has finished"] if steps else []
    if not fixed:
        ways += f" To go on with the new settings, add {' and '.join(needs)}."
    raise ValueError(f"{found} {ways}")


def named_checkpoint(given: object) -> Path | bool:
    """The value of --resume_from_checkpoint: a path, True for the latest, or False."""
    value = str(given or False)
    return value.lower() == "true" if value.lower() in ("true", "false") else Path(value).expanduser()


def steps_if_finished(config: RunConfig, checkpoint: Path) -> int | None:
    """The checkpoint's step, if the command asks for no more."""
    args, state = config.args, json.loads((checkpoint / output_dir.STATE).read_bytes())
    steps = state["global_step"]
    is_finished = steps >= args.max_steps if args.max_steps > 0 else state["epoch"] >= args.num_train_epochs - 1e-9
    return steps if is_finished else None


def _describe_changes(names: Sequence[str], earlier: RunRecord, now: RunRecord, joint: str) -> str:
    """The differences in these settings as a phrase, with `joint` between the earlier values and the new ones."""
    values = [name for name in names if earlier.settings.get(name) != now.settings.get(name)]
    before, after = (", ".join(f"{name}={side.settings[name]!r}" for name in values) for side in (earlier, now))
    files = [f"--{name.removesuffix('_code')}" for name in names if name not in values]
    if not set(values).isdisjoint(DATA_SETTINGS):  # which explain why the rows differ
        files = [name for name in files if name not in ("--data", "--eval_data")]
    parts = [f"other content in the files of {' and '.join(files)}"] if files else []
    return ", and with ".join([*parts, f"{before}, {joint} {after}"] if values else parts)
