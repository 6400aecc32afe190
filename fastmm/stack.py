"""Where versions of transformers differ. Each answer comes from asking what the installed one offers."""

import inspect
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

import transformers
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from fastmm.scoped import override_attr

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase  # what TRL calls a processing class

V5 = not transformers.__version__.startswith("4.")


@cache
def dtype_keyword() -> str:
    """What `from_pretrained` and a config call the dtype."""
    is_alias = isinstance(getattr(transformers.PretrainedConfig, "torch_dtype", None), property)
    return "dtype" if V5 or is_alias else "torch_dtype"


def switch_checkpointing(model: Any, on: bool) -> None:
    name = "activation_checkpointing" if hasattr(model, "activation_checkpointing_enable") else "gradient_checkpointing"
    if on:
        getattr(model, f"{name}_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_disable")()


def checkpointing_field(args: Any) -> str:
    """The setting of `TrainingArguments` that the trainer obeys."""
    return "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"


def set_precision(args: Any, precision: str) -> None:
    """Change the mixed precision of finished `TrainingArguments` to "no", "fp16" or "bf16"."""
    args.fp16, args.bf16 = precision == "fp16", precision == "bf16"
    if hasattr(args, "mixed_precision"):
        args.mixed_precision = precision
    else:
        os.environ["ACCELERATE_MIXED_PRECISION"] = precision


def rope_settings(config: Any) -> Mapping[str, Any]:
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return {"rope_type": settings["type"], **settings} if "type" in settings else settings


def query_count(mask_options: Mapping[str, Any]) -> int:
    return mask_options["q_length"] if "q_length" in mask_options else len(mask_options["cache_position"])


def query_range(mask_options: Mapping[str, Any], start: int, end: int) -> dict[str, Any]:
    """The arguments that make a mask function build only these rows."""
    if "q_length" in mask_options:
        return {"q_offset": start, "q_length": end - start}
    return {"cache_position": mask_options["cache_position"][start:end]}


def encodes_media_once(model: Any) -> bool:
    """Whether `generate` runs the towers before it repeats a prompt for `num_return_sequences`."""
    return hasattr(model, "_supports_mm_encoder_outputs") and model._supports_mm_encoder_outputs()


def template_takes_options(processor: Any) -> bool:
    """Whether `apply_chat_template` hands `processor_kwargs` on to the processor."""
    return "processor_kwargs" in inspect.signature(processor.apply_chat_template).parameters


def is_remote_code(model: Any) -> bool:
    return model._auto_class is not None


def tied_weights(model: Any) -> Mapping[str, str]:
    """Each weight that the config ties to another, and that other's name."""
    if hasattr(model, "all_tied_weights_keys"):
        return model.all_tied_weights_keys
    if not model.config.get_text_config().tie_word_embeddings:
        return {}
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return {names[model.get_output_embeddings()]: names[model.get_input_embeddings()]}


def as_published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names and in the layout of the family's published files."""
    if V5:
        from transformers.core_model_loading import revert_weight_conversion

        with override_attr(model, "_weight_conversions", None):  # those used in loading may be for quantised files
            return revert_weight_conversion(model, tensors)

    def published(name: str) -> str:
        for pattern, prefix in model._checkpoint_conversion_mapping.items():  # as loading renames them
            if name.startswith(prefix):
                return re.sub(r"\^|\(.*\)", "", pattern) + name.removeprefix(prefix)
        return name

    return {published(name): value for name, value in tensors.items()}
