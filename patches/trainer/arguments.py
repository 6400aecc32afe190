"""Lets `TrainingArguments` and TRL's configs take older spellings, and settings that cannot run as they are given.

Each class is changed in place, so its pickles open without fastmm.
"""

import copy
import dataclasses
import json
import math
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from fastmm.unsloth_compat.arguments import ANY_CONFIG, SFT_CONFIG, drop_unused
from fastmm.utils.logging import warn_once
from fastmm.utils.patching import Function, patch

if TYPE_CHECKING:  # this module is imported while theirs is
    from transformers import TrainingArguments

Keywords = dict[str, Any]
Translation = Callable[["TrainingArguments", Keywords], None]  # edits the keywords of a config that is not built yet


def patch_training_arguments(module: ModuleType) -> None:
    translate_keywords(module.TrainingArguments)


def patch_sft_spellings(config_class: "type[TrainingArguments]") -> None:
    """Let TRL's `SFTConfig` take `max_seq_length`, and the settings of Unsloth's trainer."""
    translate_keywords(config_class, _max_seq_length, note_default_length, _optimizer_settings)
    patch(config_class, "__setattr__", "Let max_seq_length be set as a name of max_length.", _set_sft_setting)


def translate_keywords(config_class: "type[TrainingArguments]", *translations: Translation) -> None:
    """Have the common translations, and then these, edit the keywords of each new `config_class`.

    Each class needs its own call, because a dataclass does not use its base's `__init__`.
    """

    def hook(config: "TrainingArguments", init: Function, /, *args: Any, **given: Any) -> None:
        drop_unused(given, ANY_CONFIG)
        for translate in (_warmup_ratio, _no_step_limit, _precision_on_a_cpu, _processes_on_a_cpu, *translations):
            translate(config, given)
        init(*args, **given)

    reason = "Accept older and Unsloth's spellings of settings, and adjust those that cannot run as they are given."
    patch(config_class, "__init__", reason, hook)


def with_settings(
    config_class: "type[TrainingArguments]", args: "TrainingArguments | None", settings: Keywords
) -> "TrainingArguments":
    """Return a `config_class` that has `settings`, and is otherwise like `args`, which is left as it is."""
    if args is None:
        return config_class(**settings)
    if isinstance(args, config_class):
        args = copy.copy(args)
        vars(args).update(settings)
        if "max_length" in settings:
            vars(args).pop("max_length_is_default", None)
        return args
    names = [field.name for field in dataclasses.fields(args) if field.init]
    inherited = {name: getattr(args, name) for name in names if name in config_class.__dataclass_fields__}
    inherited["accelerator_config"] = args.accelerator_config.to_dict()
    return config_class(**inherited | settings)


def whole_groups(config: "TrainingArguments", given: Keywords) -> None:
    """Raise the generation batch to the next size that holds whole groups. No micro-batch grows."""

    def setting(name: str) -> int:
        return given.get(name, getattr(type(config), name)) or 0

    group_size = setting("num_generations")
    processes = _processes()
    micro_batch = setting("per_device_train_batch_size")
    rows_per_step = processes * micro_batch
    explicit_size = setting("generation_batch_size")
    explicit_steps = setting("steps_per_generation")
    size = explicit_size or rows_per_step * (explicit_steps or setting("gradient_accumulation_steps"))
    if group_size < 2 or size % group_size == 0:
        return

    if explicit_size:
        raised = _round_up(size, math.lcm(group_size, rows_per_step))
        changes = {"generation_batch_size": raised}
    elif explicit_steps:
        raised = _round_up(size, math.lcm(group_size, rows_per_step))
        changes = {"steps_per_generation": raised // rows_per_step}
    else:
        raised = _round_up(size, math.lcm(group_size, processes))
        rows_per_process = raised // processes
        while rows_per_process % micro_batch:
            micro_batch -= 1
        changes = {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": rows_per_process // micro_batch,
        }
    given.update(changes)
    described = ", ".join(f"{name}={value}" for name, value in changes.items())
    warn_once(
        f"A generation batch of {size} cannot hold whole groups of num_generations={group_size}, so it is raised to "
        f"{raised}: {described}."
    )


def whole_groups_in_evaluation(config: "TrainingArguments", given: Keywords) -> None:
    """Raise the evaluation batch to the next size that holds whole groups. The default holds them in each process."""
    name = "per_device_eval_batch_size"
    group_size = given.get("num_generations_eval") or given.get("num_generations", config.num_generations) or 1
    processes = _processes() if name in given else 1
    size = given.get(name, config.per_device_eval_batch_size)
    raised = _round_up(size, group_size // math.gcd(group_size, processes))
    if raised != size and name in given:
        warn_once(f"An evaluation samples whole groups of {group_size}, so {name}={size} is raised to {raised}.")
    given[name] = raised


def buffers_left_alone(config: "TrainingArguments", given: Keywords) -> None:
    """Keep DDP from rewriting the model's buffers before each forward, which voids the graphs kept from sampling."""
    if _processes() > 1 and given.get("ddp_broadcast_buffers") is None:
        given["ddp_broadcast_buffers"] = False
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # accelerate passes on no other name


def best_by_reward(config: "TrainingArguments", given: Keywords) -> None:
    """Judge evaluations by their reward. transformers takes the loss, which for a policy gradient is near 0."""
    has_adaptive_rate = given.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy")
    needs_metric = given.get("load_best_model_at_end") or given.get("save_strategy") == "best" or has_adaptive_rate
    if not needs_metric or given.get("metric_for_best_model") or given.get("greater_is_better") is False:
        return
    given["metric_for_best_model"] = "reward"
    if has_adaptive_rate:
        options = given.get("lr_scheduler_kwargs") or {}
        given["lr_scheduler_kwargs"] = {"mode": "max", **(json.loads(options) if isinstance(options, str) else options)}


def _round_up(number: int, unit: int) -> int:
    return unit * math.ceil(number / unit)


def _warmup_ratio(config: "TrainingArguments", given: Keywords) -> None:
    """Where `warmup_ratio` is gone, a `warmup_steps` below 1 means the same. A number of steps wins over a ratio."""
    if "warmup_ratio" in config.__dataclass_fields__:
        return
    ratio = given.pop("warmup_ratio", None) or 0.0
    if not 0 <= ratio <= 1:
        raise ValueError(f"warmup_ratio={ratio} must be from 0 to 1. For a number of steps, use warmup_steps.")
    if ratio and not given.get("warmup_steps"):
        given["warmup_steps"] = min(ratio, math.nextafter(1, 0))


def _no_step_limit(config: "TrainingArguments", given: Keywords) -> None:
    """Notebooks tell their readers to write `max_steps=None` for a whole run."""
    if given.get("max_steps", -1) is None:
        del given["max_steps"]


def _optimizer_settings(config: "TrainingArguments", given: Keywords) -> None:
    """Store the settings that `offline/learning_rates.py` reads on the config."""
    drop_unused(given, SFT_CONFIG)
    for name in ("embedding_learning_rate", "loraplus_lr_ratio"):
        value = given.pop(name, None)
        if value is None:
            continue
        if not value >= 0:
            raise ValueError(f"{name}={value} must be 0 or more. Leave it out to use learning_rate for every weight.")
        setattr(config, name, value)


def _precision_on_a_cpu(config: "TrainingArguments", given: Keywords) -> None:
    """Accept the notebooks' `fp16=` and `bf16=` on a CPU, where transformers refuses them."""
    if torch.accelerator.is_available() or given.get("use_cpu"):
        return
    if given.get("fp16"):
        warn_once("fp16=True needs a GPU, so this CPU trains without mixed precision.")
        given["fp16"] = False
    if given.setdefault("bf16", False):
        given["use_cpu"] = True


def _processes_on_a_cpu(config: "TrainingArguments", given: Keywords) -> None:
    """Connect a launcher's processes where there is no GPU. Without `use_cpu`, each would train by itself."""
    if _processes() > 1 and not torch.accelerator.is_available() and "torch_xla" not in sys.modules:
        given["use_cpu"] = True
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")  # older releases say cpu:0, which torch.load refuses


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


def _max_seq_length(config: "TrainingArguments", given: Keywords) -> None:
    """Take `max_seq_length` as `max_length`."""
    length = given.pop("max_seq_length", None)
    if length is not None and given.setdefault("max_length", length) != length:
        raise ValueError(f"max_seq_length={length} and max_length={given['max_length']} are one setting. Give one.")


def note_default_length(config: "TrainingArguments", given: Keywords) -> None:
    """Note if `max_length` is not given, so that the loader's `max_seq_length` can apply."""
    if "max_length" not in given:
        config.max_length_is_default = True


def _set_sft_setting(config: "TrainingArguments", set_attribute: Function, name: str, value: object) -> None:
    """`SFTConfig.__setattr__`. A length that is set after construction, in either spelling, counts as given."""
    if name in ("max_length", "max_seq_length") and "max_length" in vars(config):
        vars(config).pop("max_length_is_default", None)
        vars(config)["max_length"] = value
    set_attribute(name, value)
