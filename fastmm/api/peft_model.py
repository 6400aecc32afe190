"""`get_peft_model`, which adds LoRA to a loaded model."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import peft
import torch
from peft import LoftQConfig, PeftModel
from transformers import PreTrainedModel

from fastmm.api.methods import add_methods
from fastmm.models.layers.experts import fused_experts, install_expert_lora
from fastmm.models.layers.float16 import prevent_overflow
from fastmm.models.layers.fused import install_kernels
from fastmm.models.layers.gradient_checkpointing import checkpointing_setting, set_checkpointing
from fastmm.models.loading.quantization import keep_weights_trainable
from fastmm.models.lora.options import checked_modules_to_save, checked_parameters, experts_to_adapt, peft_options
from fastmm.models.lora.targets import Limits, Parts, as_list, choose_targets, layer_names
from fastmm.models.structure import ModelStructure
from fastmm.utils.logging import warn_once
from fastmm.utils.random_state import keeping_random_state

Model: TypeAlias = PreTrainedModel | PeftModel


def get_peft_model(
    model: Model,
    r: int = 16,
    lora_alpha: float = 16,
    lora_dropout: float = 0.0,
    bias: str = "none",
    target_modules: Sequence[str] | str | None = None,
    finetune_vision_layers: bool = True,
    finetune_language_layers: bool = True,
    finetune_attention_modules: bool = True,
    finetune_mlp_modules: bool = True,
    finetune_audio_layers: bool = False,
    random_state: int = 3407,
    use_rslora: bool = False,
    loftq_config: LoftQConfig | Mapping[str, int] | None = None,
    modules_to_save: Sequence[str] | str | None = None,
    use_gradient_checkpointing: bool | str | None = None,
    max_seq_length: int | None = None,
    *,
    finetune_last_n_layers: int | None = None,
    layers_to_transform: Sequence[int] | int | None = None,
    layers_pattern: Sequence[str] | str | None = None,
    exclude_modules: Sequence[str] | str | None = None,
    target_parameters: Sequence[str] | None = None,
    **kwargs: object,
) -> Model:
    """Return an ordinary `PeftModel`. Other keyword arguments go to `peft.LoraConfig`.

    `use_gradient_checkpointing` defaults to the value given to `from_pretrained`, whose own default is `"unsloth"`.
    """
    if isinstance(lora_alpha, (list, tuple, str)):
        raise TypeError(f"The third argument is lora_alpha, but is {lora_alpha!r}. Pass target_modules by its name.")
    if finetune_last_n_layers is not None and finetune_last_n_layers < 1:
        raise ValueError(f"finetune_last_n_layers is {finetune_last_n_layers}. Give 1 or more, or None for all layers.")
    structure = ModelStructure(model)
    if use_gradient_checkpointing is not None:
        set_checkpointing(model, use_gradient_checkpointing)
    elif checkpointing_setting(model) is None:
        set_checkpointing(model, "unsloth")
    if max_seq_length is not None:
        structure.base.max_seq_length = max_seq_length
    if isinstance(model, PeftModel):
        warn_once("The model already has an adapter. That one is trained further, and these LoRA settings are unused.")
        return model
    if getattr(model, "fastmm_full_finetuning", False):
        warn_once("The model was loaded with full_finetuning=True, so every weight trains and no LoRA is added.")
        return model

    settings = {"r": r, "lora_alpha": lora_alpha, "lora_dropout": lora_dropout, "bias": bias, "use_rslora": use_rslora}
    options = peft_options(model, {**settings, "loftq_config": loftq_config or None, **kwargs})
    parts = Parts(
        vision=finetune_vision_layers and not structure.frames,
        language=finetune_language_layers,
        audio=finetune_audio_layers,
        attention=finetune_attention_modules,
        mlp=finetune_mlp_modules,
    )
    limits = Limits(exclude_modules, layers_to_transform, layers_pattern, finetune_last_n_layers)
    targets = choose_targets(structure, parts, target_modules, limits)
    fully_trained = checked_modules_to_save(model, [*as_list(modules_to_save), *targets.modules_to_save])
    if target_parameters is None:
        target_parameters = experts_to_adapt(targets.experts, fully_trained, options)
    if target_parameters:
        options["target_parameters"] = checked_parameters(model, target_parameters)
    elif not targets.modules:
        raise ValueError(
            f"No layer is left to take LoRA with target_modules={target_modules!r} and {parts}. Switch a finetune_* "
            f"argument on, or name other layers. The model has {layer_names(structure)}."
        )
    modules = targets.modules
    if options.get("layer_replication"):  # replicated blocks are renumbered, so match by suffix
        modules = [re.sub(r".*\.\d+\.", "", name) for name in modules]
    config = peft.LoraConfig(target_modules=modules, modules_to_save=fully_trained or None, **options)
    keep_weights_trainable(model)
    with keeping_random_state():
        torch.manual_seed(random_state)
        model = peft.get_peft_model(model, config)
    prepare_adapter(model)
    return add_methods(model)


def prepare_adapter(model: PeftModel) -> None:
    """Upcast trainable fp16 weights to fp32, and install the fused LoRA kernels."""
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype == torch.float16:  # the gradient scaler refuses fp16 weights
            weight.data = weight.data.float()
    ModelStructure(model).placement.move_inputs_between_devices()
    install_kernels(model)
    install_expert_lora(model)
    prevent_overflow(model)
    config = model.active_peft_config
    if isinstance(config, peft.LoraConfig) and fused_experts(model):
        # PEFT shortens the names, and on loading would take a bare `up_proj` to mean the experts, at twice the rank.
        config.target_modules = set(model.base_model.targeted_module_names)
