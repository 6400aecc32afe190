"""Every argument of Unsloth's that fastmm accepts and does not use, with the notice or error that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastmm.utils.logging import warn_once


@dataclass(frozen=True)
class Unused:
    """An argument that has no effect. None is always accepted in silence."""

    reason: str  # what fastmm does instead, or what the user should do
    silent_for: tuple[object, ...] = (False,)  # the values that describe what fastmm does anyway
    refused: bool = False  # an error and not a notice, because ignoring it would change the result


def drop_unused(kwargs: dict[str, Any], table: Mapping[str, Unused]) -> None:
    """Remove the table's arguments from `kwargs`, with a notice or an error for each that requests a feature."""
    for name, unused in table.items():
        value = kwargs.pop(name, None)
        if value is None or any(isinstance(value, type(silent)) and value == silent for silent in unused.silent_for):
            continue
        if unused.refused:
            raise ValueError(f"{name} is not offered: {unused.reason}.")
        warn_once(f"{name} has no effect: {unused.reason}.")


def require_only_unused(function: str, kwargs: dict[str, Any], table: Mapping[str, Unused]) -> None:
    """Apply `drop_unused` to a function's remaining keyword arguments, and refuse any that the table lacks."""
    drop_unused(kwargs, table)
    if kwargs:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(kwargs))!r}")


def without_device_planner(device_map: Any) -> Any:
    """Return `device_map`, or None, which is the default device, if it names Unsloth's planner."""
    if device_map not in ("unsloth", "unsloth_balanced"):
        return device_map
    warn_once(f"device_map={device_map!r} is Unsloth's planner. The model goes on this process's own device.")
    return None


_OFF: tuple[object, ...] = (0, [], ())  # 0 covers False
_VLLM = Unused("it configures vLLM, and fastmm samples from the training weights")
_COMPILER = Unused("fastmm does not compile the model")
_WHISPER = Unused("fastmm trains decoder-only models. Load Whisper with transformers", refused=True)
_OFFLOADING = Unused("the whole model stays on its device. To save memory, use load_in_4bit=True or a lower max_pixels")
_OWN_TOKENIZER = Unused("load another one with transformers' AutoProcessor, and give it to the trainer", refused=True)

LOADING = {
    "fast_inference": Unused("fastmm samples from the training weights itself. vLLM is not started"),
    "gpu_memory_utilization": _VLLM,
    "max_lora_rank": _VLLM,
    "float8_kv_cache": _VLLM,
    "disable_log_stats": _VLLM,
    "unsloth_vllm_standby": _VLLM,
    "fullgraph": _COMPILER,
    "unsloth_force_compile": _COMPILER,
    "offload_embedding": Unused(_OFFLOADING.reason, silent_for=(False, "auto")),
    "offload_layers": _OFFLOADING,
    "device_map_planner_kwargs": Unused("transformers places the model, by device_map and max_memory"),
    "unsloth_tiled_mlp": Unused("use_gradient_checkpointing bounds the memory of long prompts"),
    "fix_tokenizer": Unused("the checkpoint's own tokenizer is used, and given a pad token if it has none"),
    "use_exact_model_name": Unused("the name that you give is the one that is loaded", silent_for=(True,)),
    "return_logits": Unused("the model's forward always returns logits", silent_for=(True,)),
    "float32_mixed_precision": Unused(
        "dtype sets the precision, with bf16 and fp16 in the trainer's config", silent_for=()
    ),
    "random_state": Unused("loading draws nothing. Give it to get_peft_model"),
    "text_only": Unused("the encoders are loaded too. FastLanguageModel returns a tokenizer for training on text"),
    "on_model_resolved": Unused("no name is replaced by another, so it is not called"),
    "target_parameters": Unused("give it to get_peft_model", refused=True),
    "load_in_fp8": Unused("use load_in_8bit, load_in_4bit or load_in_16bit", refused=True),
    "qat_scheme": Unused("train on quantised weights with load_in_4bit=True", refused=True),
    "num_labels": Unused("load a classifier with transformers' AutoModelForSequenceClassification", refused=True),
    "whisper_language": _WHISPER,
    "whisper_task": _WHISPER,
    "tokenizer_name": _OWN_TOKENIZER,
    "tokenizer_revision": _OWN_TOKENIZER,
}

_LAYER_OFFLOADING = Unused(
    "fastmm keeps each layer on its device. To save memory, use load_in_4bit and use_gradient_checkpointing", _OFF
)
GET_PEFT_MODEL = {
    **dict.fromkeys(("offload_layers", "block_swap_layers", "prefetch_depth"), _LAYER_OFFLOADING),
    "temporary_location": Unused("fastmm writes no temporary copy of the embeddings"),
    "checkpoint_skip_layers": Unused(
        'use_gradient_checkpointing="unsloth" recomputes only the layers that memory cannot hold', _OFF
    ),
    "qat_scheme": Unused("train with load_in_4bit=True, or quantise what save_pretrained_merged writes", refused=True),
}

_SAFETENSORS = "weights are always stored as safetensors"
_CALIBRATION = Unused("it is for a quantised export, and the weights are stored in 16 bits")
_MODEL_CARD = Unused("no model card is written. Add it with huggingface_hub.metadata_update")

SAVING = {
    "maximum_memory_usage": Unused("merging takes about one shard, which max_shard_size sets"),
    "temporary_location": Unused("the draft is written beside the folder, or for an upload in TMPDIR"),
    "use_temp_dir": Unused("an upload always goes through a temporary folder", silent_for=(True,)),
    "safe_serialization": Unused(_SAFETENSORS, silent_for=(True,)),
    "save_function": Unused(_SAFETENSORS, silent_for=(torch.save,)),
    "save_peft_format": Unused("an adapter is always stored in PEFT's format", silent_for=(True,)),
    "install_missing_dependencies": Unused("nothing needs installing"),
    "calibration_dataset": _CALIBRATION,
    "num_calibration_samples": _CALIBRATION,
    "max_seq_length": _CALIBRATION,
    "tags": _MODEL_CARD,
    "datasets": _MODEL_CARD,
    "dtype": Unused("a bf16 model is stored in bf16, and any other in fp16. Give dtype to from_pretrained"),
    "state_dict": Unused("the model's own weights are stored. Call model.load_state_dict first", refused=True),
    "variant": Unused("give each variant a folder of its own", refused=True),
}

LOADING_LORA = {
    "load_tensors": Unused("the weights are always read from the folder"),
    "lora_request_id": _VLLM,
}

COLLATOR = {
    "num_proc": Unused("the collator reads rows on demand. dataloader_num_workers reads them in parallel", _OFF),
    "padding_free": Unused("the collator pads each row, and the loss is the same"),
    "snap_to_patch_size": Unused("the processor fits each image to its patches"),
}

CHAT_TEMPLATE = {
    "patch_saving": Unused("only the chat template is changed", silent_for=(True,)),
    "use_zoo_tokenizer_patch": Unused("only the chat template is changed", silent_for=()),
}

ANY_CONFIG = dict.fromkeys(
    ("unsloth_num_chunks", "unsloth_logit_chunk_multiplier", "unsloth_grpo_mini_batch"),
    Unused("to use less memory, lower per_device_train_batch_size", silent_for=()),
)
SFT_CONFIG = {"q_galore_config": Unused("use optim='galore_adamw_8bit', with optim_target_modules", refused=True)}
