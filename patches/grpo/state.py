"""What fastmm keeps beside one trainer, and the settings that it reconciles when the trainer is built."""

from typing import Any

import torch
from transformers import TrainerCallback

from fastmm.engine import phases
from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampler import Completion
from fastmm.models.fused import install_kernels
from fastmm.models.gradient_checkpointing import checkpointing_setting
from fastmm.models.hardware import avoid_quadratic_attention
from fastmm.models.quantization import keep_weights_trainable
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.patches.grpo.callbacks import Watch
from fastmm.patches.grpo.rows import Intake
from fastmm.patches.grpo.speech import SpeechIntake
from fastmm.stack import checkpointing_field, switch_checkpointing


class Attachment(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._engines: dict[torch.nn.Module, Engine] = {}
        self._optimizer: Any = None
        self.before_trl_1 = False
        self.starting_point: dict[torch.Tensor, torch.Tensor] = {}  # of the adapter, where TRL keeps no copy
        self.completions: list[Completion] = []  # the latest
        self.sampled_tokens = 0  # in this step
        self.left_out: set[str] = set()  # the media, and "text", of this step's rows that were not computed
        self.heard: dict[str, Any] = {}  # while the rewards run: the sound of a speech model's completions
        self.intake = SpeechIntake(trainer) if ModelStructure(trainer.model).frames else Intake(trainer)
        self.watch = Watch(trainer)
        _refuse_unsupported(trainer)
        _reconcile_checkpointing(trainer)
        keep_weights_trainable(trainer.model)
        install_kernels(trainer.model)
        avoid_quadratic_attention()
        self.has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in trainer.model.modules())
        if self.has_dropout:
            warn_once(
                "Dropout is on. A prompt that is read once has one dropout mask for its whole group, and sampling "
                "has none, so the update is not TRL's to the digit. lora_dropout=0 or disable_dropout=True makes it so."
            )

    @property
    def policy(self) -> Engine:
        return self.engine(self._trainer.model)

    def engine(self, wrapped: torch.nn.Module) -> Engine:
        """The engine for the policy or a separate reference model, however accelerate has wrapped it."""
        trainer = self._trainer
        model, policy = (
            trainer.accelerator.unwrap_model(m, keep_torch_compile=False) for m in (wrapped, trainer.model)
        )
        if model not in self._engines:
            role = "policy" if model is policy else "reference"
            head_in_fp32 = getattr(trainer.args, "cast_lm_head_to_fp32", False)
            self._engines[model] = Engine(model, trainer.temperature, head_in_fp32, role)
            self.refresh_towers()
        return self._engines[model]

    def refresh_towers(self) -> None:
        policy = self.policy.runner.encoder_cache
        policy.refresh()
        for engine in self._engines.values():
            if engine.runner.encoder_cache is not policy:
                engine.runner.encoder_cache.share_with(policy)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.on_pre_optimizer_step()  # an interrupted run may have left prompts read
        optimizer = self._trainer.optimizer
        if optimizer is not self._optimizer:
            self._optimizer, optimizer.step = optimizer, self.policy.phases.running(phases.OPTIMIZER)(optimizer.step)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.policy.phases.read()  # an evaluation is no part of a step
        self.sampled_tokens = 0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """This process's own figures, which TRL averages over the steps between two logs."""
        seconds, metrics = self.policy.phases.read(), self._trainer._metrics["train"]
        for name, value in seconds.items():
            metrics[f"seconds/{name}"].append(value)
        if self.sampled_tokens:
            metrics["tokens_per_second/rollout"].append(self.sampled_tokens / seconds["rollout"])
            metrics["tokens_per_second/step"].append(self.sampled_tokens / sum(seconds.values()))

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for engine in self._engines.values():
            engine.forget()


def _refuse_unsupported(trainer: Any) -> None:
    for name, enabled in (("DeepSpeed", trainer.is_deepspeed_enabled), ("FSDP", trainer.is_fsdp_enabled)):
        if enabled:
            raise NotImplementedError(
                f"fastmm does not support {name}: it needs whole weights in each process. "
                "Launch with plain DDP (accelerate launch --multi_gpu, or torchrun), or do not import fastmm."
            )
    if trainer.args.use_vision and not hasattr(trainer.processing_class, "tokenizer"):
        raise ValueError(
            f"use_vision=True needs a multimodal processor, but processing_class is a "
            f"{type(trainer.processing_class).__name__}. Pass the processor from FastVisionModel.from_pretrained."
        )


def _reconcile_checkpointing(trainer: Any) -> None:
    """It is on by default in the loader, so whichever of that and `GRPOConfig` departs from its default decides."""
    args, setting = trainer.args, checkpointing_setting(trainer.model)
    name = checkpointing_field(args)
    if setting is False and getattr(args, name):
        warn_once("Gradient checkpointing is off, as use_gradient_checkpointing=False asked.")
        vars(args).update({name: False, "gradient_checkpointing": False})
    if setting and not getattr(args, name) and type(args).gradient_checkpointing is False:  # as in TRL 0.20
        setattr(args, name, True)
    if setting and not getattr(args, name):
        switch_checkpointing(ModelStructure(trainer.model).base, False)
    if getattr(args, name) and (getattr(args, f"{name}_kwargs") or {}).get("use_reentrant"):
        warn_once("use_reentrant=True would lose the prompt's gradient, so non-reentrant checkpointing runs instead.")
