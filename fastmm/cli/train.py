"""`fastmm train`: GRPO from a data file, with every setting as a flag or in a YAML file."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastmm.cli import rewards
from fastmm.cli.inputs import checked_rows, model_in
from fastmm.utils.errors import RowError
from fastmm.utils.logging import logger

if TYPE_CHECKING:  # these import TRL, which the other commands need not wait for
    from fastmm.cli.runs.config import Command
    from fastmm.cli.runs.record import RunRecord

SUMMARY = "Train a model on a data file. Run again on the same folder, it resumes."


@dataclass(frozen=True)
class _Inputs:
    """What a command's files hold."""

    reward_funcs: list[Any]
    rows: Any
    held_out: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`run` gets them all unparsed."""


def run(arguments: Sequence[str]) -> int:
    from fastmm.cli.runs import resuming
    from fastmm.cli.runs.config import Command, parse
    from fastmm.models.loading.source import Location
    from fastmm.prompts.settings import stored_inputs

    flags = parse(arguments, SUMMARY)
    command = Command.of({**flags, "model": model_in(flags["model"])})
    reward_funcs = list(map(rewards.reward_named, command.job.reward))
    inputs = _read(command, reward_funcs)
    folder = Path(command.args.output_dir)
    resuming.refuse_to_overwrite(folder)
    with resuming.locked(folder) if command.args.should_save else nullcontext():
        checkpoint = resuming.checkpoint_to_resume(command)
        if checkpoint is not None and stored_inputs(Location(str(checkpoint), {})).raw_prompts:
            inputs = _read(command, reward_funcs, raw_prompts=True)  # as the run has read them so far
        _train(*_settled(command, inputs, checkpoint), inputs, checkpoint)
    return 0


def _read(command: Command, reward_funcs: list[Any], raw_prompts: bool = False) -> _Inputs:
    job, skips = command.job, command.args.on_bad_row == "skip"
    rows = checked_rows(job.data, reward_funcs, skips, raw_prompts)
    held_out = checked_rows(job.eval_data, reward_funcs, skips, raw_prompts) if job.eval_data else None
    return _Inputs(reward_funcs, rows, held_out)


def _settled(command: Command, inputs: _Inputs, checkpoint: Path | None) -> tuple[Command, RunRecord]:
    """Compare the command with the run that it resumes. Return it with what it keeps of that run, and its record."""
    from fastmm.cli.runs import older_runs, resuming
    from fastmm.cli.runs.record import RunRecord, contents_of, record_of

    contents = contents_of(command, inputs.rows, inputs.held_out)
    record = record_of(command, len(inputs.rows), contents)
    if checkpoint is None:
        return command, record

    names = [getattr(function, "__name__", "") for function in inputs.reward_funcs]  # as earlier releases logged them
    earlier = RunRecord.read(checkpoint) or older_runs.record_from_files(checkpoint, names)
    kept = resuming.kept_flags(earlier, record)
    if kept:
        command = command.of({**command.flags, **kept})
    record = replace(
        record_of(command, len(inputs.rows), contents), given=record.given, began_in_script=earlier.began_in_script
    )
    resuming.check_changes(command, checkpoint, earlier, record)
    if "data" not in earlier.contents:
        logger.info(f"{checkpoint} has no digest of its data, so {command.job.data} is taken to be what it trained on.")
    if kept:
        logger.info(f"The run keeps its own {', '.join(f'{name}={value!r}' for name, value in kept.items())}.")
    return command, record


def _train(command: Command, record: RunRecord, inputs: _Inputs, checkpoint: Path | None) -> None:
    from trl import GRPOTrainer

    from fastmm import FastModel
    from fastmm.cli.runs.record import NAME, RecordCallback, RunRecord
    from fastmm.report.page import write_report

    args, folder = command.args, Path(command.args.output_dir)
    source = str(checkpoint) if record.began_in_script else command.job.model
    model, processor = FastModel.from_pretrained(source, **command.loading)
    model = FastModel.get_peft_model(model, **command.lora)
    trainer = GRPOTrainer(model, inputs.reward_funcs, args, inputs.rows, inputs.held_out, processing_class=processor)
    trainer.add_callback(RecordCallback(record))
    is_scored = args.should_save and inputs.held_out is not None
    if is_scored and args.on_bad_row == "skip":
        inputs = replace(inputs, held_out=_readable_held_out(inputs, trainer.fastmm.row_loader.reader))
    before = _evaluate("Before", model, processor, inputs, args) if is_scored else None
    try:
        trainer.train(checkpoint)
    except KeyboardInterrupt:
        logger.info("The same command goes on from the latest checkpoint.")
        raise
    trainer.save_model()
    trainer.save_state()
    if not args.should_save:
        return
    if not (folder / NAME).exists() or RunRecord.read(folder) is not None:  # format 2's describes its checkpoints
        record.write(folder)
    if is_scored:
        print(f"Before training:\n{before}\n")
        _evaluate("After", model, processor, inputs, args).save(folder / "eval.html")
    print(f"The model is in {folder}, and its report is {write_report(folder)}")


def _readable_held_out(inputs: _Inputs, reader: Any) -> Any:
    """The held-out rows that can be scored. The trainer skips bad rows by itself, and `evaluate` refuses them."""
    from fastmm.data.rows import as_dataset, each_row
    from fastmm.prompts.reader import read_row
    from fastmm.rewards.comparison import check_reference

    rows, faults = inputs.held_out, {}
    for number, row in enumerate(each_row(as_dataset(rows))):
        try:
            if isinstance(row, RowError):
                raise row
            check_reference(read_row(reader, row, {})[0], inputs.reward_funcs)
        except RowError as error:
            faults[number] = str(error)
    if faults:
        first = min(faults)
        logger.warning(f"{len(faults)} of the {len(rows)} held-out rows are not scored. Row {first}: {faults[first]}")
    good = [number for number in range(len(rows)) if number not in faults]
    return [rows[number] for number in good] if isinstance(rows, list) else rows.select(good)


def _evaluate(when: str, model: Any, processor: Any, inputs: _Inputs, args: Any) -> Any:
    """Score greedy replies to the held-out rows, with the prompt settings that the trainer has given the model."""
    from fastmm.api.evaluation import evaluate

    result = evaluate(model, processor, inputs.held_out, inputs.reward_funcs, max_new_tokens=args.max_completion_length)
    print(f"{when} training:\n{result}\n")
    return result
