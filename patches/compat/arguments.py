"""Older spellings in the argument classes. Each class is changed in place, so its pickles open without fastmm."""

import math
import os
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from fastmm.notices import warn_once

Keywords = dict[str, Any]


def patch_training_arguments(module: ModuleType) -> None:
    translating(module.TrainingArguments)


def patch_sft_config(module: ModuleType) -> None:
    translating(module.SFTConfig, _sequence_length)


def translating(config: Any, *steps: Callable[[Any, Keywords], None]) -> None:
    """Have `steps` edit the keywords of each new `config`. A dataclass has an `__init__` of its own, not its base's."""
    original = config.__init__
    if getattr(original, "fastmm_translates", False):
        return

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for step in (_warmup, _precision_on_a_cpu, *steps):
            step(self, kwargs)
        original(self, *args, **kwargs)

    vars(__init__)["fastmm_translates"] = True
    config.__init__ = __init__


def _warmup(config: Any, given: Keywords) -> None:
    """`warmup_steps` below 1 is a share. As before, a number of steps wins over a ratio."""
    if "warmup_ratio" in config.__dataclass_fields__:
        return
    ratio = given.pop("warmup_ratio", None) or 0.0
    if not 0 <= ratio <= 1:
        raise ValueError(f"warmup_ratio={ratio} must be from 0 to 1. For a number of steps, use warmup_steps.")
    if ratio and not given.get("warmup_steps"):
        given["warmup_steps"] = min(ratio, math.nextafter(1, 0))


def _precision_on_a_cpu(config: Any, given: Keywords) -> None:
    """`fp16=not is_bfloat16_supported(), bf16=is_bfloat16_supported()` asks for one of the two on any machine."""
    if torch.accelerator.is_available() or given.get("use_cpu"):
        return
    if given.get("fp16"):
        warn_once("fp16=True needs a GPU, so this CPU trains without mixed precision.")
        given["fp16"] = False
    if given.setdefault("bf16", False):
        given["use_cpu"] = True


def _sequence_length(config: Any, given: Keywords) -> None:
    if (length := given.pop("max_seq_length", None)) is not None and given.setdefault("max_length", length) != length:
        raise ValueError(f"max_seq_length={length} and max_length={given['max_length']} are one setting. Give one.")
    if "max_length" not in given:
        config.max_length_is_default = True


def whole_groups(config: Any, given: Keywords) -> None:
    """Raise a generation batch to the next size that holds whole groups. No micro-batch grows."""

    def setting(name: str) -> Any:
        return given.get(name, getattr(type(config), name))

    group, processes = setting("num_generations"), int(os.environ.get("WORLD_SIZE", 1))
    batch, total = setting("per_device_train_batch_size"), setting("generation_batch_size")
    steps = setting("steps_per_generation")
    size = total or processes * batch * (steps or setting("gradient_accumulation_steps"))
    if not group or group < 2 or size % group == 0:
        return
    unit = math.lcm(group, processes * batch if total or steps else processes)
    raised = unit * math.ceil(size / unit)
    if total:
        changes = {"generation_batch_size": raised}
    elif steps:
        changes = {"steps_per_generation": raised // (processes * batch)}
    else:
        rows = raised // processes
        batch = max(divisor for divisor in range(1, batch + 1) if rows % divisor == 0)
        changes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": rows // batch}
    given.update(changes)
    warn_once(
        f"A generation batch of {size} cannot hold whole groups of num_generations={group}, so it is raised to "
        f"{raised}: {', '.join(f'{name}={value}' for name, value in changes.items())}."
    )
