"""Whether `fastmm train` starts anew in its folder, goes on with the run that is there, or refuses."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastmm.cli.flags import Loading, Lora
from fastmm.cli.inputs import holds_model
from fastmm.cli.runs.config import Command
from fastmm.cli.runs.record import ADAPTIVE_SCHEDULES, PRECISIONS, RunRecord
from fastmm.patches.trainer.recovery import output_dir
from fastmm.utils.logging import logger

_LOCK = "_run.lock"  # transformers uploads no name that begins with an underscore

_OF_PROMPTS = {"video_fps", "video_max_frames", "video_max_pixels", "use_audio_in_video", "use_vision"}
_OF_PROMPTS |= {"chat_template_kwargs", "max_prompt_length"}
_OF_ORDER = {"seed", "data_seed", "shuffle_dataset", "num_generations", "num_iterations", "dataloader_drop_last"}
_OF_ORDER |= {"generation_batch_size", "completions_per_step"}

# A checkpoint's weights and optimizer state fit only its own value of these.
_FIXED = {*Lora.__dataclass_fields__, "full_finetuning", "optim", "optim_args", "optim_target_modules"} - {
    "lora_dropout"
}
_FIXED_BY_ADAPTIVE_SCHEDULE = {"lr_scheduler_type", "lr_scheduler_kwargs", "metric_for_best_model"}
# Another value of these makes another run, so it takes --resume_from_checkpoint. Any other new value is just used.
_DEFINING = {"model", "data", "rows", "eval_data", "reward", "precision", *Loading.__dataclass_fields__}
_DEFINING |= _OF_PROMPTS | _OF_ORDER
_OF_LENGTH = {"max_steps", "num_train_epochs"}
# These follow from the machine or from other settings, unless they are given.
_DERIVED = {"bf16", "fp16", "generation_batch_size", "steps_per_generation", "completions_per_step"}
_NOT_FLAGS = {"model", "data", "rows", "eval_data", "reward", "reward_code"}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of a run's folder. The system ends the lock with the process, however that ends."""
    output_dir.require_writable(folder)
    with ExitStack() as stack:
        try:
            with suppress(NotImplementedError):  # the file system has no locks
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise ValueError(
                f"{folder} is in use by another `fastmm train`. Wait for it or stop it, or choose another --output_dir."
            ) from None
        yield


def refuse_to_overwrite(folder: Path) -> None:
    """Refuse a folder whose model no checkpoint could give again."""
    if holds_model(folder) and not output_dir.checkpoints(folder):
        raise ValueError(f"{folder} holds a model, and no checkpoint to resume. Choose another --output_dir.")


def checkpoint_to_resume(command: Command) -> Path | None:
    """The checkpoint that was named, or else the folder's latest. None for a new run."""
    folder, named = Path(command.args.output_dir), _named_checkpoint(command)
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


def kept_flags(earlier: RunRecord, now: RunRecord) -> dict[str, Any]:
    """The flags that give a run its own value of each setting that neither command names, where the default is another.

    What the model sees is kept whenever this command does not name it.
    """
    given = {*now.given, *(_OF_LENGTH if _OF_LENGTH & set(now.given) else ())}  # either one sets the length
    flags = {}
    for name in earlier.differences(now):
        is_left_out = name not in given and (name not in earlier.given or name in _OF_PROMPTS)
        if is_left_out and name == "precision":
            flags[PRECISIONS[earlier.settings[name]]] = True
        elif is_left_out and name not in _DERIVED | _NOT_FLAGS:
            flags[name] = earlier.settings[name]
    return flags


def check_changes(command: Command, checkpoint: Path, earlier: RunRecord, now: RunRecord) -> None:
    """Name the settings that are new in a resumed run, or refuse it if one of them cannot or would not be used."""
    named = {*earlier.given, *now.given}
    changed = [name for name in earlier.differences(now) if name in named or name not in _DERIVED - _DEFINING]
    is_adaptive = any(record.settings.get("lr_scheduler_type") in ADAPTIVE_SCHEDULES for record in (earlier, now))
    unchangeable = _FIXED | (_FIXED_BY_ADAPTIVE_SCHEDULE if is_adaptive else set())
    fixed = [name for name in changed if name in unchangeable or (name == "model" and earlier.began_in_script)]
    defining = [] if _named_checkpoint(command) else [name for name in changed if name in _DEFINING]
    steps = _steps_if_finished(command, checkpoint)
    idle = [name for name in changed if name not in _OF_LENGTH] if steps else []

    refused = list(dict.fromkeys([*fixed, *defining, *idle]))
    if not refused:
        if changed:
            logger.info(f"The run has had {_compared(changed, earlier, now, 'and goes on with')}.")
        return
    found = f"{checkpoint.parent} holds a run with {_compared(refused, earlier, now, 'and this one has')}."
    ways = "Repeat the earlier command to go on with that run, or choose another --output_dir to start anew."
    needs = ["--resume_from_checkpoint"] if defining else []
    needs += [f"a --max_steps above the {steps} that it has finished"] if steps else []
    if not fixed:
        ways += f" To go on with the new settings, add {' and '.join(needs)}."
    raise ValueError(f"{found} {ways}")


def _named_checkpoint(command: Command) -> Path | bool:
    value = str(command.args.resume_from_checkpoint or False)
    return value.lower() == "true" if value.lower() in ("true", "false") else Path(value).expanduser()


def _steps_if_finished(command: Command, checkpoint: Path) -> int | None:
    """The checkpoint's step, if the command asks for no more."""
    args, state = command.args, json.loads((checkpoint / output_dir.STATE).read_bytes())
    steps = state["global_step"]
    is_finished = steps >= args.max_steps if args.max_steps > 0 else state["epoch"] >= args.num_train_epochs - 1e-9
    return steps if is_finished else None


def _compared(names: Sequence[str], earlier: RunRecord, now: RunRecord, joint: str) -> str:
    values = [name for name in names if earlier.settings.get(name) != now.settings.get(name)]
    before, after = (", ".join(f"{name}={side.settings[name]!r}" for name in values) for side in (earlier, now))
    files = [f"--{name.removesuffix('_code')}" for name in names if name not in values]
    parts = [f"other content in the files of {' and '.join(files)}"] if files else []
    return ", and with ".join([*parts, f"{before}, {joint} {after}"] if values else parts)
