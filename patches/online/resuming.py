"""The state that a resumed run needs besides transformers' checkpoint, to continue exactly.

That is the position in TRL's cycle of micro-batches, a partly used rollout, and the order of a later epoch.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from fastmm.patches.online import stored_rollout
from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.trainer.adapter import Batch
from fastmm.utils.logging import logger


@dataclass(frozen=True)
class _Position:
    """Where TRL stands between two optimizer steps."""

    finished_steps: int
    micro_step: int
    microbatches: list[Batch]  # of the rollout that the next step goes on with; empty if it samples anew


class ResumeCallback(TrainerCallback):
    """Restores TRL's position when a run begins, and writes a partly used rollout into each checkpoint."""

    def __init__(self, trl: TrlAdapter) -> None:
        self._trl = trl
        self._checkpoint: Path | None = None
        self._before_step: _Position | None = None

    def resume_from(self, checkpoint: Path | None) -> None:
        self._checkpoint = checkpoint

    def on_train_begin(self, *args: object, train_dataloader: DataLoader[Batch], **kwargs: object) -> None:
        trl = self._trl
        self._before_step = None
        accumulation = trl.args.gradient_accumulation_steps
        batches = len(train_dataloader) if has_length(train_dataloader) else 0
        epochs, steps = 0, trl.finished_steps
        if batches:
            epochs, steps = divmod(steps, math.ceil(batches / accumulation))
        for _ in range(epochs):  # TRL's sampler draws each epoch's order from one generator, and takes no epoch
            next(iter(train_dataloader.batch_sampler or ()), None)

        micro_step = 0 if trl.args.ignore_data_skip else epochs * batches + steps * accumulation
        microbatches = self._stored_rollout(micro_step) if self._is_within_rollout(micro_step) else []
        trl.set_position(micro_step, microbatches)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._before_step = self._position()

    def write_to(self, checkpoint: Path) -> None:
        position = self._before_step
        if position is None or position.finished_steps != self._trl.finished_steps:  # no step is under way
            position = self._position()
        if position.microbatches and not self._trl.args.save_only_model:
            stored_rollout.save(self._file_in(checkpoint), self._layout(position.micro_step), position.microbatches)

    def _position(self) -> _Position:
        trl = self._trl
        microbatches = trl.microbatches if self._is_within_rollout(trl.micro_step) else []
        return _Position(trl.finished_steps, trl.micro_step, microbatches)

    def _is_within_rollout(self, micro_step: int) -> bool:
        return micro_step % self._trl.microbatches_per_rollout != 0

    def _layout(self, micro_step: int) -> list[int]:
        """Return the position and the sizes that a run must share with a stored rollout to use it."""
        trl = self._trl
        sizes = [trl.steps_per_generation, trl.num_iterations, trl.args.per_device_train_batch_size]
        return [micro_step, *sizes, trl.accelerator.num_processes, int(trl.has_reference)]

    def _file_in(self, checkpoint: Path) -> Path:
        return checkpoint / f"rollout_{self._trl.accelerator.process_index}.pt"

    def _stored_rollout(self, micro_step: int) -> list[Batch] | None:
        """Return this process's stored micro-batches, or None if any process lacks them: all must sample together."""
        assert self._checkpoint is not None
        file = self._file_in(self._checkpoint)
        microbatches = stored_rollout.load(file, self._layout(micro_step), self._trl.accelerator.device)
        if all(gather_object([microbatches is not None])):
            return microbatches
        logger.warning(
            f"{self._checkpoint} was saved partway through a rollout, and holds none that fits these settings. "
            "Those prompts are sampled again, so the run will differ from an unbroken one."
        )
        return None
