"""Writing a checkpoint whole or not at all."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from accelerate.utils import gather_object
from transformers import Trainer

from fastmm.patches.trainer.recovery.output_dir import STATE, draft_of, marker_of, rotate
from fastmm.utils.files import replacing
from fastmm.utils.finite import NotFinite, not_finite
from fastmm.utils.random_state import RandomState
from fastmm.utils.scoped import override_attr


@runtime_checkable
class ProcessState(Protocol):
    """A callback with per-process state that a resumed run needs."""

    def write_to(self, checkpoint: Path) -> None: ...

    def resume_from(self, checkpoint: Path | None) -> None:
        """Called before every run, with None if it starts anew."""


def process_states(trainer: Trainer) -> list[ProcessState]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ProcessState)]


def is_sharded(trainer: Trainer) -> bool:
    """Whether the weights or the optimizer are split over processes, so that none can save alone."""
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def write(trainer: Trainer, checkpoint: Path, save: Callable[[Path], None], writer: str) -> None:
    """Send the trainer's own saving to a draft, which then takes the place of `checkpoint`, marked as incomplete.

    `save` is given the folder that the trainer will fill. Processes that write together name the same `writer`.
    """
    damaged = not_finite({name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad})
    if is_sharded(trainer):
        damaged = gather_object(damaged)
    if damaged:
        raise NotFinite(
            f"The weight {damaged[0]} holds NaN or infinity, so {checkpoint} is not written. "
            "Resume from an earlier checkpoint, with a lower learning_rate."
        )

    draft = draft_of(checkpoint, writer)
    written = draft / checkpoint.name
    state = trainer.state
    best = state.best_model_checkpoint
    try:
        written.mkdir(parents=True, exist_ok=True)
        with (
            override_attr(trainer, "_get_output_dir", lambda trial: str(draft)),
            override_attr(trainer, "_push_from_checkpoint", lambda folder: None),  # `publish` does
        ):
            save(written)
        for process_state in process_states(trainer):
            process_state.write_to(written)
        wait_for_other_writers(trainer)

        if state.best_model_checkpoint == str(written):
            state.best_model_checkpoint = str(checkpoint)
            if trainer.args.should_save:
                state.save_to_json(str(written / STATE))
        if trainer.args.should_save:
            with replacing(checkpoint, outdated=["*"]) as replacement:
                replacement.rmdir()
                written.rename(replacement)
            marker_of(checkpoint).touch()
    except BaseException:
        state.best_model_checkpoint = best
        raise
    finally:
        if trainer.args.should_save:
            shutil.rmtree(draft, ignore_errors=True)
    wait_for_other_writers(trainer)


def write_random_states(states: Sequence[RandomState], checkpoint: Path) -> None:
    """Replace the checkpoint's random states with these, one for each process, in transformers' layout."""
    for file in checkpoint.glob("rng_state*.pth"):
        file.unlink()
    for process, state in enumerate(states):
        if len(states) == 1 and "cuda" in state:  # a single process stores only its own GPU's
            state = {**state, "cuda": state["cuda"][torch.cuda.current_device()]}
        torch.save(state, checkpoint / (f"rng_state_{process}.pth" if len(states) > 1 else "rng_state.pth"))


def publish(trainer: Trainer, checkpoint: Path) -> None:
    """Declare a checkpoint whole. Only then is it uploaded, and are older ones deleted."""
    args = trainer.args
    if args.should_save:
        marker_of(checkpoint).unlink(missing_ok=True)
        if args.push_to_hub:
            trainer._push_from_checkpoint(str(checkpoint))
        rotate(checkpoint, args.save_total_limit, trainer.state.best_model_checkpoint)


def wait_for_other_writers(trainer: Trainer) -> None:
    if trainer.args.world_size > 1:
        trainer.accelerator.wait_for_everyone()
