"""`FastModel`, `FastVisionModel` and `FastLanguageModel`, which load a model and give it LoRA."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import peft
import torch
from peft import LoftQConfig, PeftModel
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from fastmm.models import hardware
from fastmm.models.checkpoint import Checkpoint, Location
from fastmm.models.export.saving import add_methods
from fastmm.models.fused import install_kernels
from fastmm.models.gradient_checkpointing import checkpointing_setting, set_checkpointing
from fastmm.models.lora import Parts, choose_targets
from fastmm.models.quantization import bitsandbytes_config, keep_weights_trainable, skip_media_and_head
from fastmm.models.quiet import ignore_pefts_deprecations
from fastmm.models.shared_kv import install_kv_sharing
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.stack import Processor

_FOR_VLLM = ("gpu_memory_utilization", "max_lora_rank", "float8_kv_cache", "disable_log_stats", "unsloth_vllm_standby")

Model: TypeAlias = PreTrainedModel | PeftModel
DeviceMap = str | int | torch.device | Mapping[str, str | int | torch.device]


class FastModel:
    """Loads any checkpoint that fastmm trains, and gives it LoRA. The models it returns are ordinary ones."""

    @classmethod
    def from_pretrained(
        cls,
        model_name: str | os.PathLike[str],
        max_seq_length: int = 2048,
        dtype: torch.dtype | str | None = None,
        load_in_4bit: bool = True,
        load_in_8bit: bool = False,
        load_in_16bit: bool = False,
        full_finetuning: bool = False,
        use_gradient_checkpointing: bool | str = "unsloth",
        device_map: DeviceMap | None = None,
        trust_remote_code: bool = False,
        attn_implementation: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        fast_inference: bool = False,
        **kwargs: Any,
    ) -> tuple[Model, Processor]:
        """Return `(model, processor)`, or `(model, tokenizer)` for a text model.

        `model_name` is a hub name, a folder, or an adapter, which is loaded on its base, ready to train further.
        Asking for 8-bit, 16-bit or full fine-tuning overrides the 4-bit default. Other keyword arguments go to
        transformers' `from_pretrained`.
        """
        if load_in_8bit and (load_in_16bit or full_finetuning):
            raise ValueError("load_in_8bit=True cannot go with load_in_16bit or full_finetuning. Choose one.")
        _drop_vllm_arguments(fast_inference, kwargs)

        access = {"token": token, "revision": revision}
        for name in ("cache_dir", "local_files_only"):
            if name in kwargs:
                access[name] = kwargs.pop(name)
        checkpoint = Checkpoint.find(Location(os.fspath(model_name), access), trust_remote_code)
        dtype = _compute_dtype(checkpoint, kwargs.pop("torch_dtype", dtype))

        bits = None
        if load_in_8bit:
            bits = 8
        elif load_in_4bit and not (load_in_16bit or full_finetuning):
            bits = 4
        quantization = _quantization(checkpoint, kwargs.pop("quantization_config", None), bits, dtype)
        if quantization is not None:
            kwargs["quantization_config"] = quantization
        if full_finetuning and (checkpoint.adapter or checkpoint.is_quantized or quantization):
            raise ValueError(
                f"full_finetuning=True needs whole, unquantised weights, but {model_name} is an adapter or is "
                "quantised. Load the original or merged checkpoint."
            )

        # The gradient scaler refuses fp16 weights, and speech trains at rates whose steps bf16 would round away.
        weight_dtype = dtype
        if full_finetuning and (dtype == torch.float16 or checkpoint.is_speech):
            weight_dtype = torch.float32
        if device_map is None:
            device_map = hardware.default_device_map()
        attention = hardware.choose_attention(attn_implementation, dtype)

        processor = cls._load_processor(checkpoint)
        model = checkpoint.load_model(
            dtype=weight_dtype, device_map=device_map, attn_implementation=attention, **kwargs
        )
        model.max_seq_length = max_seq_length
        model.fastmm_full_finetuning = full_finetuning
        model.fastmm_source = checkpoint
        ignore_pefts_deprecations()
        hardware.avoid_quadratic_attention()
        keep_weights_trainable(model)
        install_kv_sharing(ModelStructure(model).decoder)
        set_checkpointing(model, use_gradient_checkpointing)
        adapter = checkpoint.adapter
        if adapter is not None:
            model = PeftModel.from_pretrained(model, adapter.name, is_trainable=True, **adapter.access)
            _prepare_adapter(model)
        return add_methods(model), processor

    @staticmethod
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
        modules_to_save: Sequence[str] | None = None,
        use_gradient_checkpointing: bool | str | None = None,
        max_seq_length: int | None = None,
        **kwargs: object,
    ) -> Model:
        """Return an ordinary `PeftModel`. Other keyword arguments go to `peft.LoraConfig`.

        `use_gradient_checkpointing` defaults to what `from_pretrained` was told, and so to `"unsloth"`.
        """
        structure = ModelStructure(model)
        if use_gradient_checkpointing is not None:
            set_checkpointing(model, use_gradient_checkpointing)
        elif checkpointing_setting(model) is None:
            set_checkpointing(model, "unsloth")
        if max_seq_length is not None:
            structure.base.max_seq_length = max_seq_length
        if isinstance(model, PeftModel):
            warn_once(
                "The model already has an adapter. That one is trained further, and these LoRA settings are unused."
            )
            return model
        if getattr(model, "fastmm_full_finetuning", False):
            warn_once("The model was loaded with full_finetuning=True, so every weight trains and no LoRA is added.")
            return model
        if loftq_config:
            if getattr(model, "is_quantized", False):
                raise ValueError("loftq_config starts from unquantised weights. Load with load_in_4bit=False.")
            kwargs = {"init_lora_weights": "loftq", "loftq_config": loftq_config, **kwargs}

        parts = Parts(
            vision=finetune_vision_layers and not structure.frames,
            language=finetune_language_layers,
            audio=finetune_audio_layers,
            attention=finetune_attention_modules,
            mlp=finetune_mlp_modules,
        )
        targets = choose_targets(structure, parts, target_modules)
        config = peft.LoraConfig(
            r=r,
            lora_alpha=lora_alpha,
            lora_dropout=lora_dropout,
            bias=bias,
            target_modules=targets.target_modules,
            modules_to_save=[*(modules_to_save or []), *targets.modules_to_save] or None,
            use_rslora=use_rslora,
            **{"task_type": "CAUSAL_LM", **kwargs},
        )
        keep_weights_trainable(model)
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            torch.manual_seed(random_state)
            model = peft.get_peft_model(model, config)
        _prepare_adapter(model)
        return add_methods(model)

    @staticmethod
    def for_training(model: Model, use_gradient_checkpointing: bool | str | None = None) -> Model:
        """Put the model in training mode."""
        if use_gradient_checkpointing is not None:
            set_checkpointing(model, use_gradient_checkpointing)
        return model.train()

    @staticmethod
    def for_inference(model: Model) -> Model:
        """Put the model in eval mode."""
        return model.eval()

    @classmethod
    def _load_processor(cls, checkpoint: Checkpoint) -> Processor:
        processor = checkpoint.load_processor()
        tokenizer = getattr(processor, "tokenizer", processor)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return processor


class FastVisionModel(FastModel):
    """The loader for models that take images."""


class FastLanguageModel(FastModel):
    """The loader for training on text. It returns a tokenizer even if the checkpoint also takes images."""

    @classmethod
    def _load_processor(cls, checkpoint: Checkpoint) -> Processor:
        processor = super()._load_processor(checkpoint)
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
        return tokenizer


def _drop_vllm_arguments(fast_inference: bool, kwargs: dict[str, object]) -> None:
    if fast_inference:
        warn_once("fast_inference=True: fastmm samples from the training weights itself. vLLM is not started.")
    for name in _FOR_VLLM:
        if kwargs.pop(name, None) is not None:
            warn_once(f"{name} has no effect: it configures vLLM, and fastmm samples from the training weights.")


def _compute_dtype(checkpoint: Checkpoint, requested: torch.dtype | str | None) -> torch.dtype:
    dtype = hardware.choose_dtype(requested)
    if dtype == torch.float16 and hardware.overflows_in_fp16(checkpoint.config):
        warn_once(f"{checkpoint.config.model_type} overflows in float16, so it computes in float32, which is slower.")
        return torch.float32
    return dtype


def _quantization(
    checkpoint: Checkpoint, config: QuantizationConfigMixin | None, bits: int | None, dtype: torch.dtype
) -> QuantizationConfigMixin | None:
    """Return the quantisation to ask transformers for. The user's own `config` comes before `bits`."""
    if config is None and checkpoint.is_quantized:
        warn_once(f"{checkpoint.weights.name} is already quantised, and is loaded as it was saved.")
        return None
    if config is None and bits is not None:
        config = bitsandbytes_config(bits, dtype)
    if isinstance(config, BitsAndBytesConfig):
        return skip_media_and_head(config, checkpoint.skeleton())
    return config


def _prepare_adapter(model: PeftModel) -> None:
    """Hold the trainable weights in a dtype that can be trained, and install the fused LoRA kernels."""
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype == torch.float16:  # the gradient scaler refuses fp16 weights
            weight.data = weight.data.float()
    install_kernels(model)
