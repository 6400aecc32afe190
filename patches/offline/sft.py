"""Lets `SFTTrainer(...)` take older spellings, weigh all of a step's tokens alike, and keep its finished steps."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TypeAlias

import torch
from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments

from fastmm.data.parts import without_none
from fastmm.data.rows import as_dataset
from fastmm.models.adapter.origin import default_processor, follow_trainer, origin_of
from fastmm.models.layers.float16 import prevent_overflow
from fastmm.models.loading.hardware import is_bfloat16_supported, suit_arguments
from fastmm.models.loading.precision import upcast_trainable_weights
from fastmm.models.structure import ModelStructure
from fastmm.patches.offline import learning_rates, token_weights
from fastmm.patches.trainer.arguments import Keywords
from fastmm.patches.trainer.recovery import loop
from fastmm.patches.upstream.peft import patch_kbit_preparation
from fastmm.sft.collator import VisionDataCollator, record_sft_inputs
from fastmm.utils import gpu, patching
from fastmm.utils.hf_compat import checkpointing_field, set_precision, tokenizer_of
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import override_attr

Rows: TypeAlias = Dataset | IterableDataset

_DATASETS = ("train_dataset", "eval_dataset")
# The trainer's former arguments, and the setting of `SFTConfig` that each has become.
_MOVED_TO_CONFIG = {
    "max_seq_length": "max_length",
    "dataset_text_field": "dataset_text_field",
    "dataset_num_proc": "dataset_num_proc",
    "dataset_kwargs": "dataset_kwargs",
    "packing": "packing",
    "eval_packing": "eval_packing",
    "neftune_noise_alpha": "neftune_noise_alpha",
}


def patch(module: ModuleType) -> None:
    """Patch `SFTTrainer`. `module` is TRL's `sft_trainer`, here and below."""
    trainer = module.SFTTrainer
    reason = "Accept older arguments and plain lists of rows, and set up fastmm's models and collator."
    patching.patch(trainer, "__init__", reason, partial(_init, module))
    reason = "Give embedding_learning_rate and loraplus_lr_ratio their own parameter groups."
    patching.patch(trainer, "create_optimizer", reason, learning_rates.create_optimizer)
    reason = "Make a step's loss the mean over all its tokens, however they are split into micro-batches."
    patching.patch(trainer, "get_batch_samples", reason, token_weights.get_batch_samples)
    patching.patch(trainer, "compute_loss", reason, token_weights.compute_loss)
    reason = "Save the finished steps however a run ends, and write each checkpoint whole or not at all."
    patching.patch(trainer, "train", reason, loop.train)
    patching.patch(trainer, "_save_checkpoint", reason, loop.save_checkpoint)
    loop.keep_users_readme(trainer)
    patch_kbit_preparation(module)


def _init(module: ModuleType, trainer: Trainer, init: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    moved = {setting: kwargs.pop(argument, None) for argument, setting in _MOVED_TO_CONFIG.items()}
    if "tokenizer" in kwargs:
        if kwargs.get("processing_class") is not None:
            raise TypeError("tokenizer is the older name of processing_class. Give one of them.")
        kwargs["processing_class"] = kwargs.pop("tokenizer")
    given = inspect.signature(init).bind(*args, **kwargs).arguments
    _translate_config(module, given, without_none(moved))
    _translate_datasets(given)
    collator = given.get("data_collator")
    processor = given["processing_class"] = default_processor(given["model"], given.get("processing_class"))
    if isinstance(collator, VisionDataCollator):
        processor = collator.processor
    _translate_processor(module, given)

    init(**given)

    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if _loaded_by_fastmm(given["model"]) is not None and not is_sharded:
        upcast_trainable_weights(trainer.model, trainer.args)
        prevent_overflow(trainer.model, trainer.args.fp16)
    record_sft_inputs(trainer, processor or trainer.processing_class)
    follow_trainer(trainer, processor or trainer.processing_class)
    if collator is not None:  # TRL's own collators pad on the right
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


def _translate_config(module: ModuleType, given: Keywords, settings: Keywords) -> None:
    """Put `settings` into `args`, with what fastmm's loader and collator need."""
    args = given.get("args")
    base = _loaded_by_fastmm(given["model"])
    if base is not None and (not isinstance(args, module.SFTConfig) or hasattr(args, "max_length_is_default")):
        settings.setdefault("max_length", base.max_seq_length)
    if isinstance(given.get("data_collator"), VisionDataCollator):  # it takes the rows as they are
        dataset_kwargs = settings.get("dataset_kwargs") or getattr(args, "dataset_kwargs", None) or {}
        settings["dataset_kwargs"] = {**dataset_kwargs, "skip_prepare_dataset": True}
        settings["remove_unused_columns"] = False
    if settings:
        args = given["args"] = _with_settings(module.SFTConfig, args, settings)
    if base is None or args is None:
        return
    if args.bf16 and gpu.is_available() and not is_bfloat16_supported():
        warn_once("This GPU has no bfloat16, so fp16 mixed precision runs instead.")
        set_precision(args, "fp16")
    suit_arguments(args)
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


def _with_settings(
    config_class: type[TrainingArguments], args: TrainingArguments | None, settings: Keywords
) -> TrainingArguments:
    """Return a `config_class` that has `settings`, and is otherwise like `args`, which is left as it is."""
    if args is None:
        return config_class(**settings)
    if isinstance(args, config_class):
        args = copy.copy(args)
        vars(args).update(settings)
        return args
    names = [field.name for field in dataclasses.fields(args) if field.init]
    inherited = {name: getattr(args, name) for name in names if name in config_class.__dataclass_fields__}
    inherited["accelerator_config"] = args.accelerator_config.to_dict()
    return config_class(**inherited | settings)


def _translate_datasets(given: Keywords) -> None:
    """Let the datasets be plain lists, and keep the rows for fastmm's collator as they were written."""
    dataset_kwargs = getattr(given.get("args"), "dataset_kwargs", None) or {}
    skips_preparation = dataset_kwargs.get("skip_prepare_dataset", False)
    has_vision_collator = isinstance(given.get("data_collator"), VisionDataCollator)

    def translated(rows: object) -> object:
        if isinstance(rows, dict):
            return {name: translated(split) for name, split in rows.items()}
        if isinstance(rows, (list, tuple)):
            return as_dataset(rows) if skips_preparation else Dataset.from_list(list(rows))
        return as_dataset(rows) if has_vision_collator else rows

    for name in _DATASETS:
        if name in given:
            given[name] = translated(given[name])


def _translate_processor(module: ModuleType, given: Keywords) -> None:
    """Give TRL the processor or only its tokenizer, whichever it can use on these rows."""
    collator = given.get("data_collator")
    processor = given["processing_class"]
    if not hasattr(processor, "tokenizer"):
        if isinstance(collator, VisionDataCollator):  # TRL refuses images with a bare tokenizer
            given["processing_class"] = collator.processor
    elif collator is None and not _takes_a_processor(module, given):
        tokenizer = given["processing_class"] = copy.copy(processor.tokenizer)
        if processor.chat_template is None:
            return
        tokenizer.chat_template = processor.chat_template
        if given.get("formatting_func") is None:
            for name in _DATASETS:
                given[name] = _with_content_parts(given.get(name))


def _takes_a_processor(module: ModuleType, given: Keywords) -> bool:
    """Say whether TRL can prepare these training rows with a multimodal processor."""
    if hasattr(module, "_tokenize") or hasattr(module.SFTTrainer, "_tokenize"):
        return True  # that helper removes the batch dimension that a processor adds, for rows of every kind
    first_row = next(iter(given.get("train_dataset") or ()), ())
    return "image" in first_row or "images" in first_row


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
