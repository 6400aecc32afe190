"""Building a trainer: what fastmm does before TRL's `__init__`, within it and after it, in that order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from fastmm.models.adapter.origin import follow_trainer
from fastmm.models.layers.delta_net import avoid_quadratic_delta_rule
from fastmm.models.layers.float16 import prevent_overflow
from fastmm.models.layers.fused import install_kernels
from fastmm.models.layers.gradient_checkpointing import checkpointing_setting
from fastmm.models.loading.hardware import avoid_quadratic_attention, suit_arguments
from fastmm.models.loading.precision import upcast_trainable_weights
from fastmm.models.loading.quantization import describe_precision, keep_weights_trainable
from fastmm.models.loading.source import Location, ModelSource
from fastmm.models.modes import generate_in_eval_mode
from fastmm.models.structure import ModelStructure
from fastmm.patches.trainer import logs, reference, sharding
from fastmm.patches.trainer.adapter import TrainerAdapter
from fastmm.patches.trainer.callbacks import StepCallback
from fastmm.patches.trainer.failures import GradientCallback, RequirePatchesCallback
from fastmm.patches.trainer.state import Run
from fastmm.training.policy import Policy
from fastmm.training.weights import frozen_copy
from fastmm.utils import gpu
from fastmm.utils.hf_compat import checkpointing_field, switch_checkpointing
from fastmm.utils.logging import logger, warn_once

__all__ = ["frozen_copy"]  # the edited code calls it here as well


def switch_off(args: TrainingArguments | None, replaced: Mapping[str, str]) -> None:
    """Switch off settings that would send TRL around the engine. `replaced` says what fastmm does for each."""
    for name, instead in replaced.items():
        if getattr(args, name, False):
            warn_once(f"{name}=True is not needed: {instead}.")
            setattr(args, name, False)


def load_model(load: Callable[..., PreTrainedModel], name: str, **options: Any) -> PreTrainedModel:
    """Load a model by name. An Omni checkpoint gives only its thinker, and a speech model needs fastmm's own class."""
    access: dict[str, Any] = {key: options[key] for key in ("revision", "token") if key in options}
    checkpoint = ModelSource(Location(name, access), None, options.get("trust_remote_code", False))
    if checkpoint.is_speech:
        return _Architecture(checkpoint).from_pretrained(name, **{"dtype": torch.float32, **options})
    if checkpoint.is_omni:
        return load(name, architecture=_Architecture(checkpoint), **options)
    return load(name, **options)


@dataclass(frozen=True)
class _Architecture:
    """A stand-in for a model class, which loads through fastmm's `ModelSource`."""

    checkpoint: ModelSource

    def from_pretrained(self, name: str, **options: object) -> PreTrainedModel:
        for key in ("trust_remote_code", *self.checkpoint.weights.access):  # the checkpoint has these already
            options.pop(key, None)
        return self.checkpoint.load_model(**options)


def fit_precision(args: TrainingArguments, model: PreTrainedModel) -> None:
    suit_arguments(args, model)
    prevent_overflow(model, args.fp16)  # before the reference is copied
    if not sharding.is_asked_for(args):
        upcast_trainable_weights(model, args)


def prepare_for_the_engine(model: nn.Module) -> None:
    """Give a model that trains, or a teacher, fastmm's kernels and its safeguards."""
    install_kernels(model)
    prevent_overflow(model)  # TRL may have added an adapter
    avoid_quadratic_attention()
    avoid_quadratic_delta_rule(model)


def make_policy(trainer: Trainer, trl: TrainerAdapter) -> Policy:
    """Prepare the finished trainer's model, and return its policy."""
    if trl.args.use_vision and trl.processor is trl.tokenizer:
        raise ValueError(
            f"use_vision=True needs a multimodal processor, but processing_class is a "
            f"{type(trl.processor).__name__}. Pass the processor from FastVisionModel.from_pretrained."
        )
    logger.info(_summary(trl))
    trl.scale_loss_once()
    _reconcile_checkpointing(trl)
    follow_trainer(trainer, trl.processor)
    keep_weights_trainable(trl.model)
    prepare_for_the_engine(trl.model)
    generate_in_eval_mode(trl.model)
    policy = Policy(trl.model, trl.processor, keep_reference=reference.needs_starting_weights(trl))
    policy.announce("policy")
    return policy


def attach(trainer: Trainer, run: Run) -> None:
    """Put fastmm's state beside the trainer, with the callbacks that every trainer has."""
    trainer.fastmm = run
    run.sharding.adopt(run.policy)
    trainer.callback_handler.callbacks.insert(0, run.sharding)  # so that the user's find the shards after an evaluation
    trainer.add_callback(RequirePatchesCallback())
    trainer.add_callback(GradientCallback(run.trl))
    trainer.add_callback(StepCallback(run))
    trainer.add_callback(logs.RunLogCallback(run))
    trainer.add_callback(logs.FinishCallback())
    logs.shorten_lines(trainer.callback_handler.callbacks)


def _reconcile_checkpointing(trl: TrainerAdapter) -> None:
    """Switch gradient checkpointing on or off. The loader or the config decides, whichever is not at its default."""
    args = trl.args
    field = checkpointing_field(args)
    loader_setting = checkpointing_setting(trl.model)
    if loader_setting is False and trl.checkpoints_gradients:
        warn_once("Gradient checkpointing is off, as use_gradient_checkpointing=False asked.")
        vars(args).update({field: False, "gradient_checkpointing": False})
    elif loader_setting and not trl.checkpoints_gradients:
        if type(args).gradient_checkpointing is False:  # this release's default, and not the user's choice
            setattr(args, field, True)
        else:
            switch_checkpointing(ModelStructure(trl.model).base, False)

    if not trl.checkpoints_gradients:
        return
    options = getattr(args, f"{field}_kwargs") or {}
    if options.get("use_reentrant"):
        warn_once("use_reentrant=True would lose the prompt's gradient, so non-reentrant checkpointing runs instead.")
    setattr(args, f"{field}_kwargs", {**options, "use_reentrant": False})  # in a padded batch it loses the encoder's


def _summary(trl: TrainerAdapter) -> str:
    """Return a run's first line: the model, its precision, the device and the trainable weights."""
    base = ModelStructure(trl.model).base
    name = base.name_or_path or type(base).__name__
    precision = describe_precision(trl.model)
    if trl.accelerator.mixed_precision != "no":
        precision += f", {trl.accelerator.mixed_precision} mixed precision"

    trainable = sum(weight.numel() for weight in trl.model.parameters() if weight.requires_grad)
    share = trainable / base.num_parameters()  # which counts two weights in each byte of a 4-bit layer
    weights = f"{trainable:,} trainable weights ({share:.1%})"
    return f"{trl.method} on {name} ({precision}), on {_device(trl)}, with {weights}."


def _device(trl: TrainerAdapter) -> str:
    """Name the device. The text is the same in every process, so that only one of them prints it."""
    devices = [trl.accelerator.device] if trl.sharding else ModelStructure(trl.model).placement.devices
    name = " and ".join(gpu.card(device).name if gpu.is_gpu(device) else device.type.upper() for device in devices)
    processes = trl.accelerator.num_processes
    if processes > 1:
        return f"{name} in {processes} processes" + (f" under {trl.sharding}" if trl.sharding else "")
    return name
