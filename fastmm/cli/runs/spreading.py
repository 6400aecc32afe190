"""Choosing how many processes a job of `fastmm train` has, before any of them starts."""

from collections.abc import Callable
from pathlib import Path

from fastmm.cli.flags import Given
from fastmm.cli.processes import count_for, run_in
from fastmm.cli.runs import resuming
from fastmm.cli.runs.config import TooFewRows
from fastmm.cli.runs.older_runs import processes_from_files
from fastmm.cli.runs.record import RunRecord
from fastmm.patches.trainer.recovery import output_dir
from fastmm.utils import processes
from fastmm.utils.logging import logger

_AFTER_A_KILL = "The same command goes on from the last whole checkpoint."


def process_count(flags: Given) -> int:
    """How many processes `fastmm train` runs with these flags. By default a resumed run has no more than it had."""
    count = count_for(flags)
    return min(count, _count_so_far(flags) or count) if _is_open(flags) else count


def run_job(train: Callable[[Given], None], flags: Given) -> None:
    """Call `train` in each of the job's processes. Where the default leaves too few rows for a step, use fewer."""
    count, most = process_count(flags), count_for(flags)
    if flags.get("fsdp") and count == 1 and not processes.launched_count():
        raise ValueError("--fsdp shards the model over processes, and this job has one. Add --processes N, or drop it.")
    if count < most:
        logger.info(f"The run goes on with {count} of the {most} GPUs, as before. --processes {most} uses them all.")
    elif count > 1 and _is_open(flags):
        logger.info(f"Starting a process on each of {count} GPUs. The batch settings are for each. See --processes.")
    try:
        run_in(count, train, flags, _AFTER_A_KILL)
    except TooFewRows as error:
        if not (error.processes and _is_open(flags)) or (flags.get("fsdp") and error.processes == 1):
            raise
        logger.info(f"The rows are too few for a step on {count} GPUs, so the run uses {error.processes}.")
        run_in(error.processes, train, flags, _AFTER_A_KILL)


def _is_open(flags: Given) -> bool:
    """Whether the number is left to fastmm."""
    return flags.get("processes") is None and processes.launched_count() is None


def _count_so_far(flags: Given) -> int | None:
    """The processes of the run that these flags would resume, or None for a new one."""
    named = resuming.named_checkpoint(flags.get("resume_from_checkpoint"))
    in_folder = output_dir.checkpoints(Path(flags["output_dir"]).expanduser()) if flags.get("output_dir") else []
    for checkpoint in [named] if isinstance(named, Path) else reversed(in_folder):
        if (checkpoint / output_dir.STATE).is_file():
            record = RunRecord.read(checkpoint)
            return processes_from_files(checkpoint) if record is None else record.processes
    return None
