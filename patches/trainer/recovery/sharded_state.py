"""The training state in a checkpoint of FSDP2 or DeepSpeed: who can load it, and the cases that accelerate cannot."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer

from fastmm.utils import dtensor
from fastmm.utils.scoped import override_attrs

Own = Callable[..., Any]  # accelerate's function

_WEIGHTS = "pytorch_model_fsdp.bin"
_WRITTEN_BY = {  # the file that shows which technique wrote a checkpoint
    _WEIGHTS: "FSDP with state_dict_type='FULL_STATE_DICT'",
    "pytorch_model_fsdp_0": "FSDP with state_dict_type='SHARDED_STATE_DICT'",
    "global_step*": "DeepSpeed",
}
_NEITHER = "neither FSDP nor DeepSpeed"


def require_same_technique(trainer: Trainer, checkpoint: Path) -> None:
    """Refuse a checkpoint that transformers would load in one process only, or without its optimizer."""
    full, in_shards, deepspeed = _WRITTEN_BY.values()
    own = deepspeed if trainer.is_deepspeed_enabled else _NEITHER
    if trainer.is_fsdp_enabled:
        own = in_shards if "SHARDED" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type) else full
    stored = next((name for pattern, name in _WRITTEN_BY.items() if any(checkpoint.glob(pattern))), _NEITHER)
    if stored != own and checkpoint.is_dir():
        raise ValueError(
            f"{checkpoint} holds the training state of a run with {stored}, and this run has {own}. Resume with the "
            "checkpoint's setting, or load it as the model of a new run."
        )


def correcting_fsdp() -> AbstractContextManager[None]:
    """Within the block, transformers saves and loads FSDP2's state through the four functions below."""
    module = sys.modules[Trainer.__module__]
    hooks: dict[str, Own] = {
        "save_fsdp_model": _save_model,
        "load_fsdp_model": _load_model,
        "save_fsdp_optimizer": _save_optimizer,
        "load_fsdp_optimizer": _load_optimizer,
    }
    return override_attrs((module, name, partial(hook, getattr(module, name))) for name, hook in hooks.items())


def _save_model(save: Own, plugin: Any, accelerator: Any, model: nn.Module, folder: str, **options: Any) -> None:
    """Store only an adapter's own weights. accelerate adds a 4-bit base's scales, which it then cannot load."""
    if not _is_whole_adapter(plugin, model):
        return save(plugin, accelerator, model, folder, **options)
    weights = {name: dtensor.whole(weight).cpu() for name, weight in model.named_parameters() if weight.requires_grad}
    if accelerator.is_main_process:
        torch.save(weights, Path(folder, _WEIGHTS))
    return None


def _load_model(load: Own, plugin: Any, accelerator: Any, model: nn.Module, folder: str, **options: Any) -> object:
    if not _is_whole_adapter(plugin, model):
        return load(plugin, accelerator, model, folder, **options)
    stored = torch.load(Path(folder, _WEIGHTS), "cpu", weights_only=True)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if missing := sorted(trained.keys() - stored.keys()):
        raise ValueError(f"{folder} has no {missing[0]}. Resume with the adapter that the run was started with.")
    for name, weight in trained.items():
        dtensor.assign(weight, stored[name])
    return None


def _is_whole_adapter(plugin: Any, model: nn.Module) -> bool:
    return isinstance(model, PeftModel) and "FULL" in str(plugin.state_dict_type)


def _save_optimizer(save: Own, plugin: Any, accelerator: Any, optimizer: Optimizer, *args: Any, **options: Any) -> None:
    """torch refuses to load a state that lacks some of the weights."""
    blank = _blank_states(optimizer)
    optimizer.state.update(blank)
    try:
        save(plugin, accelerator, optimizer, *args, **options)
    finally:
        for weight in blank:
            del optimizer.state[weight]


def _load_optimizer(load: Own, plugin: Any, accelerator: Any, optimizer: Optimizer, *args: Any, **options: Any) -> None:
    """torch makes the optimizer take an empty step, and then asserts that it has a state, which plain SGD has not."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate's wrapper would skip that step
    optimizer.zero_grad()  # and so would torch, for the gradients of a step that was dropped
    try:
        load(plugin, accelerator, optimizer, *args, **options)
    except AssertionError:
        if not isinstance(optimizer, torch.optim.SGD) or any(group["momentum"] for group in optimizer.param_groups):
            raise


def _blank_states(optimizer: Optimizer) -> dict[torch.Tensor, dict[str, Any]]:
    """The state before a first step, for each weight that has had no gradient, such as an unused encoder's."""
    example, state = next(((weight, state) for weight, state in optimizer.state.items() if state), (None, {}))
    shapes = {getattr(value, "shape", None) for value in state.values()}
    if example is None or not shapes <= {example.shape, torch.Size()}:  # no moments, or factored ones
        return {}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return {
        weight: {name: torch.zeros_like(weight if value.ndim else value) for name, value in state.items()}
        for weight in weights
        if weight.requires_grad and not optimizer.state.get(weight)
    }
