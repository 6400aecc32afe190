"""Older spellings of `SFTTrainer(...)`. Only its arguments are translated: the trainer itself stays TRL's."""

import copy
import dataclasses
import inspect
import sys
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from datasets import Dataset

from fastmm.data.rows import as_dataset
from fastmm.models.hardware import is_bfloat16_supported, suit_arguments
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.patches.compat.kbit import leave_adapters_trainable
from fastmm.sft.collator import VisionDataCollator
from fastmm.stack import set_precision

_MOVED = ("dataset_text_field", "dataset_num_proc", "packing", "eval_packing", "dataset_kwargs", "neftune_noise_alpha")


def patch(module: ModuleType) -> None:
    original = module.SFTTrainer.__init__
    if getattr(original, "fastmm_translates", False):
        return
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        settings = {name: kwargs.pop(name, None) for name in _MOVED}
        settings["max_length"] = kwargs.pop("max_seq_length", None)
        if "tokenizer" in kwargs:
            if kwargs.get("processing_class") is not None:
                raise TypeError("tokenizer is the older name of processing_class. Give one of them.")
            kwargs["processing_class"] = kwargs.pop("tokenizer")
        given = signature.bind(self, *args, **kwargs).arguments
        _translate(module, given, {name: value for name, value in settings.items() if value is not None})
        original(**given)

    vars(__init__)["fastmm_translates"] = True
    module.SFTTrainer.__init__ = __init__
    leave_adapters_trainable()


def _translate(trl: ModuleType, given: dict[str, Any], settings: dict[str, Any]) -> None:
    args, collator = given.get("args"), given.get("data_collator")
    base: Any = None if isinstance(given["model"], str) else ModelStructure(given["model"]).base
    ours = hasattr(base, "fastmm_source")
    if ours and (not isinstance(args, trl.SFTConfig) or hasattr(args, "max_length_is_default")):
        settings.setdefault("max_length", base.max_seq_length)
    if isinstance(collator, VisionDataCollator):  # it takes the rows as they are
        options = settings.get("dataset_kwargs") or getattr(args, "dataset_kwargs", None) or {}
        settings |= {"dataset_kwargs": {**options, "skip_prepare_dataset": True}, "remove_unused_columns": False}
        if not hasattr(given.get("processing_class"), "tokenizer"):  # TRL refuses images with a bare tokenizer
            given["processing_class"] = collator.processor
    if settings:
        given["args"] = args = _config(trl.SFTConfig, args, settings)
    if ours and args is not None:
        _suit(args, base)

    raw = (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset", False)
    for name in {"train_dataset", "eval_dataset"} & given.keys():
        given[name] = _dataset(given[name], raw, isinstance(collator, VisionDataCollator))
    if collator is None and _needs_the_tokenizer(trl, given):
        processor = given["processing_class"]
        tokenizer = given["processing_class"] = processor.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template


def _needs_the_tokenizer(trl: ModuleType, given: dict[str, Any]) -> bool:
    """TRL 0.20 and 0.21 take no processor, and the others before 1 take one only for conversations and images."""
    if not hasattr(given.get("processing_class"), "tokenizer") or not sys.modules["trl"].__version__.startswith("0."):
        return False
    columns = set(next(iter(given.get("train_dataset") or ()), ()))
    if columns & {"image", "images"}:
        return False
    return "messages" not in columns or not hasattr(trl, "DataCollatorForVisionLanguageModeling")


def _config(config_class: Any, args: Any, settings: dict[str, Any]) -> Any:
    """The caller's own object is left as it is."""
    if args is None:
        return config_class(**settings)
    if not isinstance(args, config_class):
        own = {field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
        known = {name: value for name, value in own.items() if name in config_class.__dataclass_fields__}
        return config_class(**{**known, "accelerator_config": args.accelerator_config.to_dict(), **settings})
    args = copy.copy(args)
    vars(args).update(settings)
    return args


def _suit(args: Any, base: Any) -> None:
    if args.bf16 and torch.cuda.is_available() and not is_bfloat16_supported():
        warn_once("This GPU has no bfloat16, so fp16 mixed precision runs instead.")
        set_precision(args, "fp16")
    suit_arguments(args, base.config)


def _dataset(rows: Any, raw: bool, for_our_collator: bool) -> Any:
    if isinstance(rows, dict):
        return {name: _dataset(split, raw, for_our_collator) for name, split in rows.items()}
    if isinstance(rows, (list, tuple)):
        return as_dataset(rows) if raw else Dataset.from_list(list(rows))
    return as_dataset(rows) if for_our_collator else rows
