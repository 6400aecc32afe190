"""What the processes of a run must agree on, and on several machines may not: its folder, checkpoint and data."""

import uuid
from pathlib import Path

from transformers import TrainingArguments

from fastmm.cli.runs.record import RunRecord
from fastmm.patches.trainer.recovery import output_dir
from fastmm.utils import processes
from fastmm.utils.logging import logger


def choose_writers(args: TrainingArguments) -> dict[str, bool]:
    """The flags that say who saves. Machines that do not share `output_dir` must each keep checkpoints of their own."""
    is_machines_first = args.local_process_index == 0
    name = f"_machine-{uuid.uuid4().hex}"
    names = [own for own in processes.gather(name if is_machines_first else None) if own]
    if len(names) == 1:
        return {}
    folder = Path(args.output_dir)
    try:
        with processes.together():
            if is_machines_first:
                output_dir.require_writable(folder)
                (folder / name).touch()
        seen = set(processes.gather(sum((folder / own).exists() for own in names)))
    finally:
        (folder / name).unlink(missing_ok=True)
    if seen not in ({1}, {len(names)}):
        raise ValueError(f"Only some of the machines share {folder}. Choose an --output_dir that all share, or none.")
    are_apart = seen == {1}
    if are_apart and args.fsdp:
        raise ValueError(f"The machines do not share {folder}, which --fsdp needs. Choose one on a shared disk.")
    if are_apart:
        logger.info(f"The machines do not share {folder}, so each keeps its own checkpoints. The first has the report.")
    return {"save_on_each_node": are_apart}


def common_checkpoint(own: Path | None, is_named: bool) -> Path | None:
    """The checkpoint that every process resumes from. `own` is the one that this process would take alone."""
    names = set(processes.gather(own and own.name))
    if len(names) == 1:
        return own
    found = [] if own is None or is_named else output_dir.checkpoints(own.parent)
    whole = processes.gather({output_dir.step_of(each) for each in found if output_dir.fault_of(each) is None})
    steps = set.intersection(*whole)
    if own is None or not steps:
        latest = ", ".join(sorted(name or "none" for name in names))
        raise ValueError(
            f"The machines have no checkpoint in common: their latest are {latest}. "
            "Copy the run's folder from the first machine to the others, or choose another --output_dir to start anew."
        )
    logger.info(f"checkpoint-{max(steps)} is the latest that every machine has whole.")
    return output_dir.checkpoint_of(own.parent, max(steps))


def require_same_job(record: RunRecord) -> None:
    """Refuse processes whose settings or files differ. They would average the gradients of different jobs, or hang."""
    first, *others = processes.gather(record)
    for number, other in enumerate(others, 1):
        if differences := first.differences(other):
            raise ValueError(
                f"Process {number} differs from the first in {', '.join(differences)}. "
                "Give every machine the same command, and the same data, model and reward files."
            )
