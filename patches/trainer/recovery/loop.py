"""The wrappers of a trainer's `train` and of its saving. Whatever ends a run, its finished steps are saved first."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from torch import nn
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from fastmm.export.gathering import gathered_for_writing
from fastmm.models.layers.experts import follow_stored_adapter
from fastmm.patches.trainer.recovery import output_dir, sharded_state, writing
from fastmm.patches.trainer.recovery.guard import Guard
from fastmm.patches.trainer.recovery.signals import StopSignals
from fastmm.utils.logging import begin_run, logger
from fastmm.utils.patching import patch
from fastmm.utils.scoped import override_attr

_GENERATED = re.compile(rb"---\s.*?(generated_from_trainer|library_name: peft).*?\n---", re.DOTALL)  # front matter


def train(
    trainer: Trainer,
    run: Callable[..., TrainOutput],
    resume_from_checkpoint: str | Path | bool | None = None,
    *args: object,
    **kwargs: object,
) -> TrainOutput:
    try:
        _release_weights(trainer)  # an evaluation that failed may have left them gathered
        if _saves_as_stock(trainer):
            return run(resume_from_checkpoint, *args, **kwargs)
        return _guarded(trainer, lambda checkpoint: run(checkpoint, *args, **kwargs), resume_from_checkpoint)
    finally:
        _release_weights(trainer)
        begin_run()


def _release_weights(trainer: Trainer) -> None:
    if run := getattr(trainer, "fastmm", None):
        run.sharding.release()


def _guarded(
    trainer: Trainer, run: Callable[[str | None], TrainOutput], resume_from_checkpoint: str | Path | bool | None
) -> TrainOutput:
    folder = Path(trainer.args.output_dir)
    output_dir.require_writable(folder)
    checkpoint = _checkpoint_to_resume(folder, resume_from_checkpoint)
    if trainer.args.should_save:
        output_dir.remove_drafts(folder)
    if checkpoint is not None:
        sharded_state.require_same_technique(trainer, checkpoint)
        logger.info(f"Resuming from {checkpoint}.")
        follow_stored_adapter(trainer.model, checkpoint)
    for process_state in writing.process_states(trainer):
        process_state.resume_from(checkpoint)

    with StopSignals() as signals, Guard(trainer, signals, checkpoint).attached() as guard:
        try:
            return run(None if checkpoint is None else str(checkpoint))
        except BaseException as error:
            signals.hold()
            trainer.is_in_train = False
            _release_weights(trainer)
            guard.save_finished_steps(error)
            if loss := guard.peers.loss_behind(error):
                raise loss from error
            raise


def save_checkpoint(
    trainer: Trainer, save: Callable[..., None], model: nn.Module, trial: object, *args: object, **kwargs: object
) -> None:
    if _saves_as_stock(trainer):
        return save(model, trial, *args, **kwargs)
    checkpoint = output_dir.checkpoint_of(Path(trainer._get_output_dir(trial)), trainer.state.global_step)
    guard: Guard = getattr(trainer, "fastmm_guard", None) or Guard(trainer, StopSignals())
    return guard.save(checkpoint, lambda: save(model, trial, *args, **kwargs))


def _saves_as_stock(trainer: Trainer) -> bool:
    """Whether the weights are split by FSDP1 or by transformers' own loading, whose checkpoints stay as they are."""
    by_transformers = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return by_transformers or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)


def _checkpoint_to_resume(folder: Path, given: str | Path | bool | None) -> Path | None:
    if not given:
        return None
    if given is True:
        return output_dir.latest_whole(folder)
    checkpoint = Path(given)
    fault = output_dir.fault_of(checkpoint)
    if fault is not None and checkpoint.is_dir():
        logger.warning(f"{checkpoint} is not whole: {fault}. resume_from_checkpoint=True takes the last one that is.")
    return checkpoint


def keep_users_readme(trainer_class: type[Trainer]) -> None:
    """Patch the two methods in which TRL and PEFT write a model card."""
    reason = "Keep a model card from overwriting the user's own README.md."
    patch(trainer_class, "create_model_card", reason, _create_model_card)
    patch(trainer_class, "save_model", f"{reason} Under FSDP2, write plain weights.", _save_model)


def _create_model_card(trainer: Trainer, create: Callable[..., None], *args: object, **kwargs: object) -> None:
    """TRL calls this for each checkpoint. During a run even a generated card is kept, since it may be edited."""
    readme = Path(trainer.args.output_dir, "README.md")
    is_in_run = hasattr(trainer, "fastmm_guard")
    if not _is_users(readme) and not (is_in_run and readme.exists()):
        create(*args, **kwargs)


def _save_model(
    trainer: Trainer, save: Callable[..., None], output_dir: str | None = None, *args: object, **kwargs: object
) -> None:
    with ExitStack() as stack:
        if _is_users(Path(output_dir or trainer.args.output_dir, "README.md")):
            stack.enter_context(override_attr(trainer.model, "create_or_update_model_card", lambda folder: None))
        if trainer.is_fsdp_enabled and not _saves_as_stock(trainer):
            # transformers would gather an adapter's whole base, and with a sharded state dict would save nothing.
            stack.enter_context(gathered_for_writing(trainer.model, trainer.args.should_save, adapters_only=True))
            stack.enter_context(override_attr(trainer, "is_fsdp_enabled", False))
        return save(output_dir, *args, **kwargs)


def _is_users(readme: Path) -> bool:
    return readme.is_file() and not _GENERATED.match(readme.read_bytes())
