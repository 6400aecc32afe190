"""Saving a checkpoint before an error ends the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import gather_object

from fastmm.engine.finite import damaged_weights
from fastmm.errors import RowError
from fastmm.notices import logger
from fastmm.patches.grpo.trl_adapter import TrlAdapter
from fastmm.speech.scorer import ScorerError


@contextmanager
def failing_together(kind: type[Exception]) -> Iterator[None]:
    """If the block raises `kind` in one process, it does in all. Every process must enter it."""
    fault = None
    try:
        yield
    except kind as error:
        fault = error
    for message in gather_object([fault and str(fault)]):
        if message is not None:
            raise fault or kind(message)


@contextmanager
def saving_on_error(trl: TrlAdapter) -> Iterator[None]:
    """No finished step is lost. Among several processes, that takes an error that all of them raise."""
    try:
        yield
    except Exception as error:
        raised_by_all = trl.accelerator.num_processes == 1 or isinstance(error, (RowError, ScorerError))
        if trl.is_inside_train and trl.finished_steps and raised_by_all:
            _save(trl)
        raise


def _save(trl: TrlAdapter) -> None:
    try:
        if damaged_weights(trl.model):
            return  # saving would rotate a good checkpoint out
        trl.save_checkpoint()
    except (OSError, RuntimeError) as error:
        logger.warning(f"A checkpoint could not be saved before stopping: {error}")
    else:
        folder = f"{trl.args.output_dir}/checkpoint-{trl.finished_steps}"
        logger.warning(
            f"Saved {folder} before stopping. Go on from it with trainer.train(resume_from_checkpoint=True)."
        )
    trl.accelerator.wait_for_everyone()
