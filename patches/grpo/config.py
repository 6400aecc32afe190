"""Adding fastmm's settings to `GRPOConfig`. The class is changed in place, so its pickles open without fastmm."""

import copy
import dataclasses
import inspect
from types import ModuleType
from typing import Any

import torch
from transformers import TrainingArguments

from fastmm.models.loading.hardware import is_bfloat16_supported
from fastmm.patches.trainer.arguments import (
    best_by_reward,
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
class _Additions(MediaSettings):
    """The fields that `GRPOConfig` gains. Building one checks their values."""

    use_vision: bool | None = _option(
        None, "None follows the data, True needs a processor, False trains on text alone."
    )
    max_prompt_length: int | None = _option(None, "Video shrinks to fit it, and text alone is cut. Images never are.")
    on_bad_row: str = _option("raise", "'raise' saves a checkpoint and stops; 'skip' takes the next row and counts it.")
    diagnose: bool = _option(True, "Explain a run that does not learn.")
    dynamic_sample: bool = _option(False, "Replace groups whose rewards are all equal with groups from further rows.")
    max_resample_times: int = _option(3, "The most further rollouts that dynamic_sample makes for one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_vision not in (None, True, False):
            raise ValueError(f"use_vision={self.use_vision!r} is not known. Use None, True or False.")
        if not isinstance(self.max_resample_times, int) or self.max_resample_times < 1:
            raise ValueError(f"max_resample_times={self.max_resample_times!r} must be a whole number, from 1.")
        if self.on_bad_row not in ("raise", "skip"):
            raise ValueError(f"on_bad_row={self.on_bad_row!r} is not known. Use 'raise' or 'skip'.")


_REASON = "Add fastmm's settings, such as use_vision, to GRPOConfig as ordinary fields."


def patch(module: ModuleType) -> None:
    config = module.GRPOConfig
    added = {field.name: copy.copy(field) for field in dataclasses.fields(_Additions)}
    for name, field in added.items():
        field.kw_only = True
        patching.put(config, name, _REASON, field.default)
    types = {name: field.type for name, field in added.items()}
    patching.put(config, "__dataclass_fields__", _REASON, {**config.__dataclass_fields__, **added})
    patching.put(config, "__annotations__", _REASON, {**config.__annotations__, **types})
    own_init = inspect.unwrap(config.__init__)
    patching.put(own_init, "__signature__", _REASON, _with_additions(inspect.signature(own_init)))
    patching.patch(config, "__init__", _REASON, _init)
    reason = "Check fastmm's settings, and default to a mixed precision that this machine has."
    patching.patch(config, "__post_init__", reason, _post_init)
    translate_keywords(config, vllm_sampling_params, whole_groups, whole_groups_in_evaluation, best_by_reward)


def _init(config: TrainingArguments, init: Function, /, *args: object, **kwargs: object) -> None:
    """Set the added fields, which the `__init__` that the dataclass generated does not take."""
    own_parameters = inspect.unwrap(init).__code__.co_varnames
    for field in dataclasses.fields(_Additions):
        vars(config)[field.name] = kwargs.pop(field.name, field.default)
        if field.name in own_parameters:  # some releases have a max_prompt_length of their own, whose default is 512
            kwargs[field.name] = getattr(config, field.name)
    init(*args, **kwargs)


def _post_init(config: TrainingArguments, post_init: Function) -> None:
    _Additions(**{field.name: getattr(config, field.name) for field in dataclasses.fields(_Additions)})
    _default_precision(config)
    post_init()


def _with_additions(signature: inspect.Signature) -> inspect.Signature:
    additions = inspect.signature(_Additions).parameters
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in additions]
    for parameter in additions.values():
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
