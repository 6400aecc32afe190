"""What `SFTTrainer(...)` needs on any rows: a length, a precision and a processor that suit fastmm's models."""

import copy
import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments

from fastmm.models.adapter.origin import origin_of
from fastmm.models.layers.float16 import prevent_overflow
from fastmm.models.loading.hardware import is_bfloat16_supported, suit_arguments
from fastmm.models.loading.precision import upcast_trainable_weights
from fastmm.models.structure import ModelStructure
from fastmm.patches.trainer.arguments import Keywords, with_settings
from fastmm.sft.collator import VisionDataCollator
from fastmm.utils import gpu
from fastmm.utils.hf_compat import checkpointing_field, set_precision, tokenizer_of
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import override_attr

Rows: TypeAlias = Dataset | IterableDataset


def translate(module: ModuleType, given: Keywords, reads_rows: bool) -> None:
    """Change the arguments of `__init__` in place. `module` is TRL's `sft_trainer`, here and below."""
    collator = given.get("data_collator")
    _translate_config(module, given, reads_rows or isinstance(collator, VisionDataCollator))
    if isinstance(collator, VisionDataCollator):  # TRL refuses images with a bare tokenizer
        given["processing_class"] = collator.processor
    elif collator is None and not reads_rows:
        _translate_processor(module, given)


def skips_preparation(args: TrainingArguments | None) -> bool:
    return (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset", False)


def finish(trainer: Trainer, is_given_a_collator: bool) -> None:
    """Adjust the finished trainer."""
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if _loaded_by_fastmm(trainer.model) is not None and not is_sharded:
        upcast_trainable_weights(trainer.model, trainer.args)
        prevent_overflow(trainer.model, trainer.args.fp16)
    if is_given_a_collator:  # TRL's own collators pad on the right
        _pad_as_stored(trainer)


def _pad_as_stored(trainer: Trainer) -> None:
    """Have a user's collator pad on the checkpoint's side, although the loader's tokenizer pads on the left.

    After left padding, the loss would ask a padding token to predict the row's first token.
    """
    origin = origin_of(trainer.model)
    if origin and origin.padding_side == "right" and not isinstance(trainer.data_collator, VisionDataCollator):
        trainer.data_collator = _PadsRight(trainer.data_collator, tokenizer_of(origin.processor))


@dataclasses.dataclass(frozen=True)
class _PadsRight:
    collator: Callable[[list[object]], object]
    tokenizer: PreTrainedTokenizerBase

    def __call__(self, rows: list[object]) -> object:
        with override_attr(self.tokenizer, "padding_side", "right"):
            return self.collator(rows)


def _translate_config(module: ModuleType, given: Keywords, has_vision_collator: bool) -> None:
    """Put into `args` what fastmm's loader and collator need."""
    args = given.get("args")
    settings: Keywords = {}
    base = _loaded_by_fastmm(given["model"])
    if base is not None and (not isinstance(args, module.SFTConfig) or hasattr(args, "max_length_is_default")):
        settings["max_length"] = base.max_seq_length
    if has_vision_collator:  # it takes the rows as they are
        dataset_kwargs = getattr(args, "dataset_kwargs", None) or {}
        settings["dataset_kwargs"] = {**dataset_kwargs, "skip_prepare_dataset": True}
        settings["remove_unused_columns"] = False
    if settings:
        args = given["args"] = with_settings(module.SFTConfig, args, settings)
    if base is None or args is None:
        return
    if args.bf16 and gpu.is_available() and not is_bfloat16_supported():
        warn_once("This GPU has no bfloat16, so fp16 mixed precision runs instead.")
        set_precision(args, "fp16")
    suit_arguments(args, base)
    # Older releases default to reentrant checkpointing, which cuts the gradient of keys that layers share.
    field = checkpointing_field(args)
    if getattr(args, field):
        setattr(args, f"{field}_kwargs", {"use_reentrant": False, **(getattr(args, f"{field}_kwargs") or {})})


def _loaded_by_fastmm(model: torch.nn.Module | str) -> PreTrainedModel | None:
    """Return the transformers model inside `model`, if it came from `FastModel.from_pretrained`."""
    if isinstance(model, str):
        return None
    base = ModelStructure(model).base
    return base if hasattr(base, "fastmm_source") else None


def _translate_processor(module: ModuleType, given: Keywords) -> None:
    """Give TRL the processor or only its tokenizer, whichever it can use on these rows."""
    processor = given["processing_class"]
    if hasattr(processor, "tokenizer") and not _takes_a_processor(module):
        tokenizer = given["processing_class"] = copy.copy(processor.tokenizer)
        if processor.chat_template is None:
            return
        tokenizer.chat_template = processor.chat_template
        if given.get("formatting_func") is None:
            for name in ("train_dataset", "eval_dataset"):
                given[name] = _with_content_parts(given.get(name))


def _takes_a_processor(module: ModuleType) -> bool:
    """Whether TRL can prepare text with a multimodal processor. Its helper removes that one's batch dimension."""
    return hasattr(module, "_tokenize") or hasattr(module.SFTTrainer, "_tokenize")


def _with_content_parts(rows: Rows | dict[str, Rows] | None) -> Rows | dict[str, Rows] | None:
    """Write each message's text as a list of parts. Some processors' templates, such as SmolVLM's, drop a string."""
    if isinstance(rows, dict):
        return {name: _with_content_parts(split) for name, split in rows.items()}
    if not isinstance(rows, (Dataset, IterableDataset)):
        return rows
    first_row: Keywords = next(iter(rows), {})
    columns = [name for name in ("messages", "prompt", "completion") if isinstance(first_row.get(name), list)]
    if not columns:
        return rows
    return rows.map(lambda row: {name: list(map(_message_with_parts, row[name])) for name in columns})


def _message_with_parts(message: Keywords) -> Keywords:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
