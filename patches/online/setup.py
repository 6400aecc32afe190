"""Building a trainer: what fastmm does before TRL's `__init__`, within it and after it, in that order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fastmm.data.rows import as_dataset
from fastmm.models.adapter.origin import default_processor, follow_trainer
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
from fastmm.patches.grpo import dynamic_sampling
from fastmm.patches.online import logs, reference, rewards
from fastmm.patches.online.adapter import TrlAdapter
from fastmm.patches.online.callbacks import DiagnosisCallback, StepCallback
from fastmm.patches.online.resuming import ResumeCallback
from fastmm.patches.online.rows import RowLoader
from fastmm.patches.online.speech import SpeechRowLoader
from fastmm.patches.online.state import RunState
from fastmm.patches.trainer.failures import GradientCallback, RequirePatchesCallback
from fastmm.training.policy import Policy
from fastmm.training.weights import frozen_copy
from fastmm.utils import gpu
from fastmm.utils.hf_compat import checkpointing_field, switch_checkpointing
from fastmm.utils.logging import logger, warn_once

if TYPE_CHECKING:
    from trl import GRPOConfig, GRPOTrainer

__all__ = ["frozen_copy"]  # the edited code calls it here as well

# Settings that would send TRL around the engine, and what fastmm does in their place.
_REPLACED_FEATURES = {
    "use_liger_kernel": "chunked log-probs run",
    "use_liger_loss": "chunked log-probs run",
    "use_transformers_paged": "sampling loop runs",
    "use_transformers_continuous_batching": "sampling loop runs",
}


def adapt_arguments(given: dict[str, Any]) -> None:
    """Change the arguments of `__init__` in place to those that TRL and the engine need."""
    for name in ("train_dataset", "eval_dataset"):
        given[name] = as_dataset(given[name])
    given["processing_class"] = default_processor(given["model"], given["processing_class"])
    args = given["args"]
    for name, instead in _REPLACED_FEATURES.items():
        if getattr(args, name, False):
            warn_once(f"{name}=True is not needed: fastmm's own {instead} instead.")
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


def fit_precision(args: GRPOConfig, model: PreTrainedModel) -> None:
    suit_arguments(args)
    prevent_overflow(model, args.fp16)  # before the reference is copied
    upcast_trainable_weights(model, args)


def placeholder_tokens(model: nn.Module) -> list[int]:
    return ModelStructure(model).never_sampled


def attach(trainer: GRPOTrainer) -> None:
    """Prepare the finished trainer's model for the engine, and put a `RunState` beside it."""
    trl = TrlAdapter(trainer)
    _refuse_unsupported(trl)
    dynamic_sampling.refuse_unsupported(trl)
    logger.info(_summary(trl))

    trl.leave_prompts_uncut()
    trl.scale_loss_once()
    _reconcile_checkpointing(trl)
    follow_trainer(trainer, trl.processor)
    keep_weights_trainable(trl.model)
    install_kernels(trl.model)
    prevent_overflow(trl.model)  # TRL may have added an adapter
    generate_in_eval_mode(trl.model)
    avoid_quadratic_attention()
    avoid_quadratic_delta_rule(trl.model)

    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in trl.model.modules())
    if has_dropout:
        warn_once(
            "Dropout is on. A prompt that is read once has one dropout mask for its whole group, and sampling "
            "has none, so the update differs from TRL's. Set lora_dropout=0 or disable_dropout=True to match it."
        )
    row_loader = SpeechRowLoader(trl) if ModelStructure(trl.model).frames else RowLoader(trl)
    policy = Policy(trl.model, trl.processor, keep_reference=reference.needs_starting_weights(trl))
    policy.announce("policy")
    run = RunState(trl, policy, row_loader, has_dropout)
    trainer.fastmm = run
    rewards.attach(run)
    trainer.add_callback(RequirePatchesCallback())
    trainer.add_callback(ResumeCallback(trl))
    trainer.add_callback(GradientCallback(trl))
    trainer.add_callback(StepCallback(run))
    trainer.add_callback(DiagnosisCallback(run))
    trainer.add_callback(logs.RunLogCallback(run))
    logs.shorten_lines(trainer.callback_handler.callbacks)


def _refuse_unsupported(trl: TrlAdapter) -> None:
    if trl.sharding is not None:
        raise NotImplementedError(
            f"fastmm does not support {trl.sharding}: it needs whole weights in each process. "
            "Launch with plain DDP (accelerate launch --multi_gpu, or torchrun), or do not import fastmm."
        )
    has_processor = trl.processor is not trl.tokenizer
    if trl.args.use_vision and not has_processor:
        raise ValueError(
            f"use_vision=True needs a multimodal processor, but processing_class is a "
            f"{type(trl.processor).__name__}. Pass the processor from FastVisionModel.from_pretrained."
        )
    is_multimodal = has_processor or bool(ModelStructure(trl.model).media_modules)
    if trl.tools and is_multimodal and not trl.parses_tool_calls_of_multimodal_models:
        raise NotImplementedError(
            "This release of TRL runs tools only for text models, and would never call them for this one. "
            "To use tools or environments with a multimodal model, pip install --upgrade trl."
        )


def _reconcile_checkpointing(trl: TrlAdapter) -> None:
    """Switch gradient checkpointing on or off. The loader or `GRPOConfig` decides, whichever is not at its default."""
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

    options = getattr(args, f"{field}_kwargs") or {}
    if trl.checkpoints_gradients and options.get("use_reentrant"):
        warn_once("use_reentrant=True would lose the prompt's gradient, so non-reentrant checkpointing runs instead.")


def _summary(trl: TrlAdapter) -> str:
    """Return a run's first line: the model, its precision, the device and the trainable weights."""
    base = ModelStructure(trl.model).base
    name = base.name_or_path or type(base).__name__
    precision = describe_precision(trl.model)
    if trl.accelerator.mixed_precision != "no":
        precision += f", {trl.accelerator.mixed_precision} mixed precision"

    trainable = sum(weight.numel() for weight in trl.model.parameters() if weight.requires_grad)
    share = trainable / base.num_parameters()  # which counts two weights in each byte of a 4-bit layer
    return f"GRPO on {name} ({precision}), on {_device(trl)}, with {trainable:,} trainable weights ({share:.1%})."


def _device(trl: TrlAdapter) -> str:
    """Name the device. The text is the same in every process, so that only one of them prints it."""
    device = ModelStructure(trl.model).base.device
    name = gpu.card(device).name if gpu.is_gpu(device) else device.type.upper()
    processes = trl.accelerator.num_processes
    if processes > 1:
        return f"{name} in {processes} processes"
    return name
