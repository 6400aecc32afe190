"""`FastModel`, `FastVisionModel` and `FastLanguageModel`, which load a model and give it LoRA."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from fastmm.api.methods import add_methods
from fastmm.api.peft_model import Model, get_peft_model, prepare_adapter
from fastmm.models import modes
from fastmm.models.adapter.loading import load_adapter, restore_base
from fastmm.models.adapter.origin import set_origin
from fastmm.models.adapter.record import vocab_size
from fastmm.models.layers.delta_net import avoid_quadratic_delta_rule
from fastmm.models.layers.float16 import prevent_overflow
from fastmm.models.layers.gradient_checkpointing import set_checkpointing
from fastmm.models.layers.padding import drop_needless_masks
from fastmm.models.layers.shared_kv import install_kv_sharing
from fastmm.models.loading import hardware
from fastmm.models.loading.config_settings import take_settings, with_settings
from fastmm.models.loading.precision import UNQUANTISED, choose_precision, set_compute_dtype
from fastmm.models.loading.quantization import keep_weights_trainable
from fastmm.models.loading.quiet import ignore_pefts_deprecations
from fastmm.models.loading.source import Location, ModelSource
from fastmm.models.modes import generate_in_eval_mode
from fastmm.models.structure import ModelStructure
from fastmm.prompts.image_sizing import set_image_size
from fastmm.prompts.settings import DEFAULT_MAX_SEQ_LENGTH, record_inputs, stored_inputs
from fastmm.training.engines import release_decoding_memory
from fastmm.unsloth_compat import arguments
from fastmm.unsloth_compat.chat_calls import accept_chat_calls
from fastmm.unsloth_compat.names import Unavailable
from fastmm.utils.hf_compat import Processor, drop_device_map, tokenizer_of
from fastmm.utils.logging import begin_run

_GENERATING_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")

DeviceMap = str | int | torch.device | Mapping[str, str | int | torch.device]


class FastModel:
    """Loads any checkpoint that fastmm trains, and gives it LoRA. It returns plain transformers and PEFT models."""

    @classmethod
    def from_pretrained(
        cls,
        model_name: str | os.PathLike[str],
        max_seq_length: int | None = None,
        dtype: torch.dtype | str | None = None,
        load_in_4bit: bool | None = None,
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
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        resize_model_vocab: int | None = None,
        **kwargs: Any,
    ) -> tuple[Model, Processor]:
        """Return `(model, processor)`, or `(model, tokenizer)` for a text model.

        `model_name` is a hub name, a folder, or an adapter. An adapter is loaded trainable, with the settings that it
        was trained with unless an argument overrides them. Any other model is loaded in 4 bits by default.
        Other keyword arguments are settings of the model's config, or go to transformers' `from_pretrained`.
        """
        begin_run()
        release_decoding_memory()
        bits = _requested_bits(load_in_4bit, load_in_8bit, load_in_16bit or full_finetuning)
        kwargs["fast_inference"] = fast_inference
        arguments.drop_unused(kwargs, arguments.LOADING)

        access = {"token": token, "revision": revision}
        for name in ("subfolder", "cache_dir", "local_files_only"):
            if name in kwargs:
                access[name] = kwargs.pop(name)
        source = ModelSource.find(Location(os.fspath(model_name), access), trust_remote_code)
        _check_auto_model(source, kwargs.pop("auto_model", None))

        own_quantization = kwargs.pop("quantization_config", None)
        if full_finetuning and (source.adapter or source.is_quantized or own_quantization):
            raise ValueError(
                f"full_finetuning=True needs whole, unquantised weights, but {model_name} is an adapter or is "
                "quantised. Load the original or merged checkpoint."
            )
        precision = choose_precision(source, kwargs.pop("torch_dtype", dtype), bits, own_quantization)
        dtype = precision.dtype
        settings = take_settings(source, kwargs)
        if settings:
            kwargs["config"] = with_settings(source.config, settings)
        if precision.quantization is not None:
            kwargs["quantization_config"] = precision.quantization

        # The gradient scaler refuses fp16 weights, and bf16 would round away the small updates of a speech model.
        weight_dtype = dtype
        if full_finetuning and (dtype == torch.float16 or source.is_speech):
            weight_dtype = torch.float32
        device_map = arguments.without_device_planner(device_map)
        on_default_device = device_map is None
        if on_default_device:
            device_map = hardware.default_device_map()
        attention = hardware.choose_attention(attn_implementation, dtype)

        processor = cls._load_processor(source)
        _apply_image_size(processor, min_pixels, max_pixels, source)
        inputs = stored_inputs(source.adapter or source.weights).overridden(max_seq_length=max_seq_length)
        record_inputs(processor, inputs)
        model = source.load_model(dtype=weight_dtype, device_map=device_map, attn_implementation=attention, **kwargs)
        if on_default_device:
            drop_device_map(model)
        model.max_seq_length = inputs.max_seq_length or DEFAULT_MAX_SEQ_LENGTH
        model.fastmm_full_finetuning = full_finetuning
        model.fastmm_source = source
        if source.is_quantized:
            set_compute_dtype(model, dtype)
        ignore_pefts_deprecations()
        hardware.avoid_quadratic_attention()
        avoid_quadratic_delta_rule(model)
        keep_weights_trainable(model)
        generate_in_eval_mode(model)

        origin = restore_base(model, processor, source)
        origin.dtype, origin.config = precision.chosen_dtype, settings
        set_origin(model, origin)
        tokenizer_of(processor).padding_side = "left"  # as batched generation needs

        decoder = ModelStructure(model).decoder
        install_kv_sharing(decoder)
        drop_needless_masks(decoder)
        set_checkpointing(model, use_gradient_checkpointing)
        if source.adapter is not None:
            model = load_adapter(model, source.adapter)
            prepare_adapter(model)
        if resize_model_vocab is not None:
            _resize_vocabulary(ModelStructure(model).base, resize_model_vocab, source)
        prevent_overflow(model, trains_in_fp16=dtype == torch.float16)
        return add_methods(model), processor

    get_peft_model = staticmethod(get_peft_model)
    for_training = staticmethod(modes.for_training)
    for_inference = staticmethod(modes.for_inference)
    patch_peft_model = Unavailable("patch_peft_model")
    post_patch_model = Unavailable("post_patch_model")
    get_mtp_head = Unavailable("get_mtp_head")

    @classmethod
    def _load_processor(cls, source: ModelSource) -> Processor:
        processor = source.load_processor()
        tokenizer = tokenizer_of(processor)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        accept_chat_calls(processor)
        return processor


class FastVisionModel(FastModel):
    """The loader for models that take images."""


class FastLanguageModel(FastModel):
    """The loader for training on text. It returns a tokenizer even if the checkpoint also takes images."""

    @classmethod
    def _load_processor(cls, source: ModelSource) -> Processor:
        processor = super()._load_processor(source)
        tokenizer = tokenizer_of(processor)
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
        return tokenizer


def _requested_bits(load_in_4bit: bool | None, load_in_8bit: bool, unquantised: bool) -> int | None:
    """Return the requested bits per weight, or None if no argument sets them."""
    if load_in_8bit and unquantised:
        raise ValueError("load_in_8bit=True cannot go with load_in_16bit or full_finetuning. Choose one.")
    if load_in_8bit:
        return 8
    if unquantised:
        return UNQUANTISED
    if load_in_4bit is None:
        return None
    return 4 if load_in_4bit else UNQUANTISED


def _check_auto_model(source: ModelSource, auto_model: type | None) -> None:
    if auto_model is None:
        return
    own = (*_GENERATING_CLASSES, source.model_class.__name__, *(source.stored_config.architectures or ()))
    if auto_model.__name__ not in own:
        raise ValueError(
            f"auto_model={auto_model.__name__} is not offered: fastmm loads this checkpoint with "
            f"{source.model_class.__name__}. Leave auto_model out, or load the model with transformers."
        )


def _apply_image_size(
    processor: Processor, min_pixels: int | None, max_pixels: int | None, source: ModelSource
) -> None:
    images = getattr(processor, "image_processor", None)
    stored = images and images.to_json_string()
    set_image_size(processor, min_pixels, max_pixels)
    if images is not None and images.to_json_string() != stored:
        source.note_override("at another image size", "at that of min_pixels and max_pixels")


def _resize_vocabulary(base: PreTrainedModel, size: int, source: ModelSource) -> None:
    if size != vocab_size(base):
        source.note_override(f"with a vocabulary of {vocab_size(base)}", f"with one of {size}")
        base.resize_token_embeddings(size)
