"""The places where releases of transformers differ. Each is settled by asking what the installed one offers."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeAlias

import transformers
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from fastmm.utils import patching
from fastmm.utils.scoped import override_attr

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase  # what TRL calls a processing class
MaskOptions: TypeAlias = Mapping[str, Any]  # the keyword arguments of one of transformers' mask functions
# The names of container modules, which releases of transformers add, drop and reorder.
HOLDERS = {"model", "language_model", "vision_model", "thinker"}


def tokenizer_of(processor: Processor) -> PreTrainedTokenizerBase:
    """Return the processor's tokenizer. A tokenizer is its own."""
    return getattr(processor, "tokenizer", processor)


@cache
def dtype_keyword() -> str:
    """Return the name of the dtype argument of `from_pretrained` and of a config."""
    if hasattr(PretrainedConfig(), "dtype"):
        return "dtype"
    return "torch_dtype"


def switch_checkpointing(model: PreTrainedModel, on: bool) -> None:
    """Switch a model's gradient checkpointing on, in its non-reentrant form, or off."""
    name = "gradient_checkpointing"
    if hasattr(model, "activation_checkpointing_enable"):
        name = "activation_checkpointing"
    if on:
        getattr(model, f"{name}_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_disable")()


def checkpointing_field(args: TrainingArguments) -> str:
    """Return the name of the gradient checkpointing setting that the trainer obeys."""
    if hasattr(args, "activation_checkpointing"):
        return "activation_checkpointing"
    return "gradient_checkpointing"


def set_precision(args: TrainingArguments, precision: str) -> None:
    """Change the mixed precision of finished `TrainingArguments` to "no", "fp16" or "bf16"."""
    args.fp16 = precision == "fp16"
    args.bf16 = precision == "bf16"
    if hasattr(args, "mixed_precision"):
        args.mixed_precision = precision
    else:
        os.environ["ACCELERATE_MIXED_PRECISION"] = precision


def layer_configs(config: PretrainedConfig) -> list[PretrainedConfig]:
    """Return the config of each of a decoder's layers. Where their sizes differ, the decoder's refuses to give one."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 0)


def rope_settings(config: PretrainedConfig) -> Mapping[str, Any]:
    """Return the settings of the rotary position encoding, with its kind under "rope_type"."""
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if "type" in settings:
        return {"rope_type": settings["type"], **settings}
    return settings


def query_count(mask_options: MaskOptions) -> int:
    """Return the number of queries that a mask function is asked for."""
    if "q_length" in mask_options:
        return mask_options["q_length"]
    return len(mask_options["cache_position"])


def query_range(mask_options: MaskOptions, start: int, end: int) -> MaskOptions:
    """Return the arguments that make a mask function build only the rows of these queries."""
    if "q_length" in mask_options:
        return {"q_offset": start, "q_length": end - start}
    return {"cache_position": mask_options["cache_position"][start:end]}


def encodes_media_once(model: PreTrainedModel) -> bool:
    """Whether `generate` runs the encoders before it repeats a prompt for `num_return_sequences`.

    False for a family that overrides the repetition: GLM's version mixes two images up, and loses a video.
    """
    name = "_expand_multimodal_outputs"
    if getattr(type(model), name, None) is not getattr(transformers.GenerationMixin, name, None):
        return False
    return hasattr(model, "_supports_mm_encoder_outputs") and model._supports_mm_encoder_outputs()


def thinker_config_registered(stored: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Let `AutoConfig` read this config.json inside the block, if it is an Omni thinker's that the release lacks.

    A fully trained Omni model is saved as its thinker alone.
    """
    model_type = stored.get("model_type", "")
    if not model_type.endswith("_thinker") or model_type in transformers.CONFIG_MAPPING:
        return nullcontext()
    config_class = getattr(transformers, stored["architectures"][0]).config_class
    return patching.temporarily(transformers.CONFIG_MAPPING._extra_content, model_type, config_class)


def drop_device_map(model: PreTrainedModel) -> None:
    """Remove `hf_device_map` from a model on one device, unless it is quantised, when accelerate needs the map.

    With one, transformers 4.53 cannot save a multimodal model whose head is tied to its embeddings.
    """
    if not getattr(model, "is_quantized", False):
        vars(model).pop("hf_device_map", None)


def is_remote_code(model: PreTrainedModel) -> bool:
    """Whether the model's class came with its checkpoint, and not with transformers."""
    return model._auto_class is not None


def tied_weights(model: PreTrainedModel) -> Mapping[str, str]:
    """Map the name of each tied weight to the name of the weight that it is tied to."""
    if hasattr(model, "all_tied_weights_keys"):
        return model.all_tied_weights_keys
    if not model.config.get_text_config().tie_word_embeddings:
        return {}
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return {names[model.get_output_embeddings()]: names[model.get_input_embeddings()]}


def core_name(parts: Iterable[str]) -> tuple[str, ...]:
    """Return the parts of a dotted name without its containers. The result is the same in every release."""
    return tuple(part for part in parts if part not in HOLDERS)


def as_published(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming and fusing that transformers applied to these tensors on loading, as far as it can."""
    if find_spec("transformers.core_model_loading") is None:
        return {_published_name(model, name): value for name, value in tensors.items()}

    from transformers.core_model_loading import revert_weight_conversion

    def unpacks_quantised(conversion: object) -> bool:
        return any(hasattr(step, "hf_quantizer") for step in getattr(conversion, "operations", ()))

    used = getattr(model, "_weight_conversions", None)
    with (
        override_attr(model, "_weight_conversions", used and [each for each in used if not unpacks_quantised(each)]),
        override_attr(model, "get_parameter", tensors.__getitem__),  # PEFT's wrappers hide the model's own
    ):
        return revert_weight_conversion(model, tensors)


def _published_name(model: PreTrainedModel, name: str) -> str:
    """Undo the renaming by `_checkpoint_conversion_mapping`, which transformers 4 applies on loading."""
    for pattern, prefix in model._checkpoint_conversion_mapping.items():
        if name.startswith(prefix):
            return re.sub(r"\^|\(.*\)", "", pattern) + name.removeprefix(prefix)
    return name
