"""Adding fastmm's settings to TRL's configs. Each class is changed in place, so its pickles open without fastmm."""

import copy
import dataclasses
import inspect
from functools import partial
from types import ModuleType
from typing import Any

import torch
from transformers import TrainingArguments

from fastmm.data.templates import columns_of
from fastmm.models.loading.hardware import is_bfloat16_supported
from fastmm.patches.trainer.arguments import (
    Translation,
    best_by_reward,
    buffers_left_alone,
    note_default_length,
    patch_sft_spellings,
    translate_keywords,
    whole_groups,
    whole_groups_in_evaluation,
)
from fastmm.prompts.settings import MediaSettings
from fastmm.unsloth_compat.vllm_params import vllm_sampling_params
from fastmm.utils import gpu, patching
from fastmm.utils.patching import Function


def _option(default: object, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True)
class _ForRows(MediaSettings):
    """The fields that every config gains. Building one checks their values."""

    use_vision: bool | None = _option(
        None, "None follows the data, True needs a processor, False trains on text alone."
    )
    on_bad_row: str = _option("raise", "'raise' saves a checkpoint and stops; 'skip' takes the next row and counts it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_vision not in (None, True, False):
            raise ValueError(f"use_vision={self.use_vision!r} is not known. Use None, True or False.")
        if self.on_bad_row not in ("raise", "skip"):
            raise ValueError(f"on_bad_row={self.on_bad_row!r} is not known. Use 'raise' or 'skip'.")


@dataclasses.dataclass(frozen=True)
class _ForGivenCompletions(_ForRows):
    log_completions: bool = _option(False, "Keep the last rows of each logged step, for the report.")


@dataclasses.dataclass(frozen=True)
class _ForSampling(_ForRows):
    max_prompt_length: int | None = _option(None, "Video shrinks to fit it, and text alone is cut. Images never are.")


@dataclasses.dataclass(frozen=True)
class _ForDistillation(_ForSampling):
    teacher_hint: str | None = _option(None, "Text that only the teacher sees, with a row's columns in braces.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher_hint is not None:
            columns_of(self.teacher_hint)


@dataclasses.dataclass(frozen=True)
class _ForRewards(_ForSampling):
    diagnose: bool = _option(True, "Explain a run that does not learn.")


@dataclasses.dataclass(frozen=True)
class _ForGRPO(_ForRewards):
    dynamic_sample: bool = _option(False, "Replace groups whose rewards are all equal with groups from further rows.")
    max_resample_times: int = _option(3, "The most further rollouts that dynamic_sample makes for one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.max_resample_times, int) or self.max_resample_times < 1:
            raise ValueError(f"max_resample_times={self.max_resample_times!r} must be a whole number, from 1.")


_IN_GROUPS = (vllm_sampling_params, whole_groups, whole_groups_in_evaluation, best_by_reward, buffers_left_alone)


def patch_grpo(module: ModuleType) -> None:
    _patch(module.GRPOConfig, _ForGRPO, *_IN_GROUPS)


def patch_rloo(module: ModuleType) -> None:
    if hasattr(module.RLOOConfig, "steps_per_generation"):  # the first releases have another trainer of that name
        _patch(module.RLOOConfig, _ForRewards, *_IN_GROUPS)


def patch_distillation(module: ModuleType) -> None:
    _patch(module.DistillationConfig, _ForDistillation, vllm_sampling_params, buffers_left_alone)


def patch_dpo(module: ModuleType) -> None:
    _patch(module.DPOConfig, _ForGivenCompletions, note_default_length)


def patch_kto(module: ModuleType) -> None:
    _patch(module.KTOConfig, _ForGivenCompletions, note_default_length)


def patch_sft(module: ModuleType) -> None:
    _add_fields(module.SFTConfig, _ForGivenCompletions)
    patch_sft_spellings(module.SFTConfig)


def _patch(config: type[TrainingArguments], additions: type[_ForRows], *translations: Translation) -> None:
    _add_fields(config, additions)
    patching.patch(config, "__post_init__", "Default to a mixed precision that this machine has.", _with_precision)
    translate_keywords(config, *translations)


def _add_fields(config: type[TrainingArguments], additions: type[_ForRows]) -> None:
    reason = f"Add fastmm's settings, such as use_vision, to {config.__name__} as ordinary fields."
    added = {field.name: copy.copy(field) for field in dataclasses.fields(additions)}
    for name, field in added.items():
        field.kw_only = True
        patching.put(config, name, reason, field.default)
    types = {name: field.type for name, field in added.items()}
    patching.put(config, "__dataclass_fields__", reason, {**config.__dataclass_fields__, **added})
    patching.put(config, "__annotations__", reason, {**config.__annotations__, **types})
    own_init = inspect.unwrap(config.__init__)
    patching.put(own_init, "__signature__", reason, _with_additions(inspect.signature(own_init), additions))
    patching.patch(config, "__init__", reason, partial(_init, additions))
    patching.patch(config, "__post_init__", reason, partial(_checked, additions))


def _init(
    additions: type[_ForRows], config: TrainingArguments, init: Function, /, *args: object, **kwargs: object
) -> None:
    """Set the added fields, which the `__init__` that the dataclass generated does not take."""
    own_parameters = inspect.unwrap(init).__code__.co_varnames
    for field in dataclasses.fields(additions):
        vars(config)[field.name] = kwargs.pop(field.name, field.default)
        if field.name in own_parameters:  # some releases have a max_prompt_length of their own, whose default is 512
            kwargs[field.name] = getattr(config, field.name)
    init(*args, **kwargs)


def _checked(additions: type[_ForRows], config: TrainingArguments, post_init: Function) -> None:
    additions(**{field.name: getattr(config, field.name) for field in dataclasses.fields(additions)})
    post_init()


def _with_precision(config: TrainingArguments, post_init: Function) -> None:
    _default_precision(config)
    post_init()


def _with_additions(signature: inspect.Signature, additions: type[_ForRows]) -> inspect.Signature:
    added = inspect.signature(additions).parameters
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in added]
    for parameter in added.values():
        parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    return signature.replace(parameters=parameters)


def _default_precision(args: TrainingArguments) -> None:
    """TRL defaults to bf16 everywhere: an error without a GPU, and slow emulation on a T4."""
    if args.bf16 is not None or args.fp16:
        return
    if args.use_cpu or not torch.accelerator.is_available():
        args.bf16 = False
    elif gpu.is_available() and not is_bfloat16_supported():
        args.bf16, args.fp16 = False, True
