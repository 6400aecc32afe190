"""`FastModel`, `FastVisionModel` and `FastLanguageModel`: the way in."""

import os
from collections.abc import Sequence
from typing import Any

import peft
import torch
from transformers import BitsAndBytesConfig

from fastmm.models import hardware
from fastmm.models.checkpoint import Checkpoint, Location
from fastmm.models.export.saving import add_methods
from fastmm.models.fused import install_kernels
from fastmm.models.gradient_checkpointing import checkpointing_setting, set_checkpointing
from fastmm.models.lora import Parts, choose_targets
from fastmm.models.quantization import bitsandbytes_config, keep_weights_trainable, sparing_media_and_head
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once

_FOR_VLLM = ("gpu_memory_utilization", "max_lora_rank", "float8_kv_cache", "disable_log_stats", "unsloth_vllm_standby")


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
        device_map: Any = None,
        trust_remote_code: bool = False,
        attn_implementation: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        fast_inference: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Return `(model, processor)`, or `(model, tokenizer)` for a text model.

        `model_name` is a hub name, a folder, or an adapter, which is loaded on its base, ready to train further.
        Asking for 8-bit, 16-bit or full fine-tuning overrides the 4-bit default. Other keyword arguments go to
        transformers' `from_pretrained`.
        """
        if load_in_8bit and (load_in_16bit or full_finetuning):
            raise ValueError("load_in_8bit=True cannot go with load_in_16bit or full_finetuning. Choose one.")
        if fast_inference:
            warn_once("fast_inference=True: fastmm samples from the training weights itself. vLLM is not started.")
        for name in _FOR_VLLM:
            if kwargs.pop(name, None) is not None:
                warn_once(f"{name} has no effect: it configures vLLM, and fastmm samples from the training weights.")

        access = {"token": token, "revision": revision}
        access |= {key: kwargs.pop(key) for key in ("cache_dir", "local_files_only") if key in kwargs}
        checkpoint = Checkpoint.find(Location(os.fspath(model_name), access), trust_remote_code)
        dtype = hardware.choose_dtype(kwargs.pop("torch_dtype", dtype))
        if dtype == torch.float16 and hardware.overflows_in_fp16(checkpoint.config):
            warn_once(
                f"{checkpoint.config.model_type} overflows in float16, so it computes in float32, which is slower."
            )
            dtype = torch.float32
        bits = 8 if load_in_8bit else 4 if load_in_4bit and not (load_in_16bit or full_finetuning) else None
        quantization = _quantization(checkpoint, kwargs.pop("quantization_config", None), bits, dtype)
        if quantization is not None:
            kwargs["quantization_config"] = quantization
        if full_finetuning and (
            checkpoint.adapter or quantization or hasattr(checkpoint.config, "quantization_config")
        ):
            raise ValueError(
                f"full_finetuning=True needs whole, unquantised weights, but {model_name} is an adapter or is "
                "quantised. Load the original or merged checkpoint."
            )

        processor = cls._load_processor(checkpoint)
        # The gradient scaler refuses fp16 weights, and speech trains at rates whose steps bf16 would round away.
        master_weights = full_finetuning and (dtype == torch.float16 or checkpoint.is_speech)
        model = checkpoint.load_model(
            dtype=torch.float32 if master_weights else dtype,
            device_map=hardware.default_device_map() if device_map is None else device_map,
            attn_implementation=hardware.choose_attention(attn_implementation, dtype),
            **kwargs,
        )
        model.max_seq_length = max_seq_length
        model.fastmm_full_finetuning = full_finetuning
        model.fastmm_source = checkpoint
        hardware.avoid_quadratic_attention()
        keep_weights_trainable(model)
        set_checkpointing(model, use_gradient_checkpointing)
        if adapter := checkpoint.adapter:
            model = peft.PeftModel.from_pretrained(model, adapter.name, is_trainable=True, **adapter.access)
            _finish(model)
        return add_methods(model), processor

    @staticmethod
    def get_peft_model(
        model: Any,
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
        loftq_config: Any = None,
        modules_to_save: Sequence[str] | None = None,
        use_gradient_checkpointing: bool | str | None = None,
        max_seq_length: int | None = None,
        **kwargs: Any,
    ) -> Any:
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
        if isinstance(model, peft.PeftModel):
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
            target_modules=targets.adapted,
            modules_to_save=[*(modules_to_save or []), *targets.trained_whole] or None,
            use_rslora=use_rslora,
            **{"task_type": "CAUSAL_LM", **kwargs},
        )
        keep_weights_trainable(model)
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            torch.manual_seed(random_state)
            model = peft.get_peft_model(model, config)
        _finish(model)
        return add_methods(model)

    @staticmethod
    def for_training(model: Any, use_gradient_checkpointing: bool | str | None = None) -> Any:
        if use_gradient_checkpointing is not None:
            set_checkpointing(model, use_gradient_checkpointing)
        return model.train()

    @staticmethod
    def for_inference(model: Any) -> Any:
        return model.eval()

    @classmethod
    def _load_processor(cls, checkpoint: Checkpoint) -> Any:
        processor = checkpoint.load_processor()
        tokenizer = getattr(processor, "tokenizer", processor)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return processor


class FastVisionModel(FastModel):
    """For models that take images."""


class FastLanguageModel(FastModel):
    """For training on text. It returns a tokenizer even if the checkpoint also takes images."""

    @classmethod
    def _load_processor(cls, checkpoint: Checkpoint) -> Any:
        processor = super()._load_processor(checkpoint)
        tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
        return tokenizer


def _finish(model: Any) -> None:
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype == torch.float16:  # the gradient scaler refuses fp16 weights
            weight.data = weight.data.float()
    install_kernels(model)


def _quantization(checkpoint: Checkpoint, given: Any, bits: int | None, dtype: torch.dtype) -> Any:
    if hasattr(checkpoint.config, "quantization_config") and given is None:
        warn_once(f"{checkpoint.weights.name} is already quantised, and is loaded as it was saved.")
        return None
    if given is None and bits is not None:
        given = bitsandbytes_config(bits, dtype)
    return sparing_media_and_head(given, checkpoint.skeleton()) if isinstance(given, BitsAndBytesConfig) else given
