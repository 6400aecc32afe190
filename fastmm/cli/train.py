"""`fastmm train`: GRPO from a data file, with every setting as a flag or in a YAML file."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastmm.cli.inputs import Reward, checked_rows, resolve_model, reward_named
from fastmm.utils.errors import RowError
from fastmm.utils.logging import logger
from fastmm.utils.patching import require_patches

if TYPE_CHECKING:  # these import TRL, which the other commands need not wait for
    from fastmm.cli.runs.config import RunConfig
    from fastmm.cli.runs.record import RunRecord

SUMMARY = "Train a model on a data file. Run again on the same folder, it resumes."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Nothing to add: `run` parses the arguments itself, with TRL's parser."""


def run(arguments: Sequence[str]) -> int:
    from fastmm.cli.runs import resuming
    from fastmm.cli.runs.config import RunConfig, parse
    from fastmm.cli.runs.record import digests_of, record_of
    from fastmm.models.loading.source import Location
    from fastmm.prompts.settings import stored_inputs

    if not {"-h", "--help"} & set(arguments):
        require_patches("fastmm train")
    flags = parse(arguments, SUMMARY)
    config = RunConfig.from_flags({**flags, "model": resolve_model(flags["model"])})
    reward_funcs = list(map(reward_named, config.job.reward))
    rows, held_out = _read(config, reward_funcs)
    folder = Path(config.args.output_dir)
    resuming.refuse_to_overwrite(folder)
    with resuming.locked(folder) if config.args.should_save else nullcontext():
        checkpoint = resuming.checkpoint_to_resume(config)
        if checkpoint is not None and stored_inputs(Location(str(checkpoint), {})).raw_prompts:
            rows, held_out = _read(config, reward_funcs, raw_prompts=True)  # as the run has read them so far
        record = record_of(config, len(rows), digests_of(config, rows, held_out))
        if checkpoint is not None:
            logged_names = [getattr(function, "__name__", "") for function in reward_funcs]
            config, record = resuming.reconcile(config, record, checkpoint, logged_names)
        _train(config, record, checkpoint, reward_funcs, rows, held_out)
    return 0


def _read(config: RunConfig, reward_funcs: list[Reward], raw_prompts: bool = False) -> tuple[Any, Any]:
    job, skips = config.job, config.args.on_bad_row == "skip"
    rows = checked_rows(job.data, reward_funcs, skips, raw_prompts)
    held_out = checked_rows(job.eval_data, reward_funcs, skips, raw_prompts) if job.eval_data else None
    return rows, held_out


def _train(
    config: RunConfig, record: RunRecord, checkpoint: Path | None, rewards: list[Reward], rows: Any, held_out: Any
) -> None:
    from trl import GRPOTrainer

    from fastmm import FastModel
    from fastmm.api.evaluation import evaluate
    from fastmm.cli.runs.record import RUN_RECORD, RecordCallback, RunRecord
    from fastmm.report.page import write_report

    args, folder = config.args, Path(config.args.output_dir)
    source = str(checkpoint) if record.began_in_script else config.job.model
    model, processor = FastModel.from_pretrained(source, **config.loading)
    model = FastModel.get_peft_model(model, **config.lora)
    trainer = GRPOTrainer(model, rewards, args, rows, held_out, processing_class=processor)
    trainer.add_callback(RecordCallback(record))
    is_scored = args.should_save and held_out is not None
    if is_scored:
        if args.on_bad_row == "skip":
            held_out = _readable_rows(held_out, rewards, trainer.fastmm.row_loader.reader)
        # Greedy replies, with the prompt settings that the trainer has given the model.
        score = partial(evaluate, model, processor, held_out, rewards, max_new_tokens=args.max_completion_length)
        before = score()
        print(f"Before training:\n{before}\n")
    try:
        trainer.train(checkpoint)
    except KeyboardInterrupt:
        logger.info("The same command goes on from the latest checkpoint.")
        raise
    trainer.save_model()
    trainer.save_state()
    if not args.should_save:
        return
    # A record of format 2 is kept, because that release's checkpoints have none of their own.
    if not (folder / RUN_RECORD).exists() or RunRecord.read(folder) is not None:
        record.write(folder)
    if is_scored:
        print(f"Before training:\n{before}\n")
        after = score()
        print(f"After training:\n{after}\n")
        after.save(folder / "eval.html")
    print(f"The model is in {folder}, and its report is {write_report(folder)}")


def _readable_rows(rows: Any, rewards: list[Reward], reader: Any) -> Any:
    """The held-out rows that can be scored. The trainer skips bad rows by itself, and `evaluate` refuses them."""
    from fastmm.data.rows import as_dataset, each_row
    from fastmm.rewards.comparison import check_reference

    faults = {}
    for number, row in enumerate(each_row(as_dataset(rows))):
        try:
            if isinstance(row, RowError):
                raise row
            check_reference(reader.read(row, {})[0], rewards)
        except RowError as error:
            faults[number] = str(error)
    if faults:
        first = min(faults)
        logger.warning(f"{len(faults)} of the {len(rows)} held-out rows are not scored. Row {first}: {faults[first]}")
    good = [number for number in range(len(rows)) if number not in faults]
    return [rows[number] for number in good] if isinstance(rows, list) else rows.select(good)
