"""Gradient checkpointing, as the loader's `use_gradient_checkpointing` asks for it."""

from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from fastmm.models.anatomy import Anatomy
from fastmm.models.offload import Offloading
from fastmm.notices import notice


def set_checkpointing(model: Any, setting: bool | str) -> None:
    if setting not in (True, False, "unsloth"):
        raise ValueError(f"use_gradient_checkpointing={setting!r} is not known. Use True, False or 'unsloth'.")
    base = Anatomy(model).base
    if setting and not base.supports_gradient_checkpointing:
        notice(f"{type(base).__name__} does not support gradient checkpointing, so it trains without.")
        setting = False
    base.fastmm_checkpointing = setting
    if setting == "unsloth" and not hasattr(base, "fastmm_offloading"):
        base.fastmm_offloading = Offloading()
        for layer in (module for module in base.modules() if isinstance(module, GradientCheckpointingLayer)):
            layer.register_forward_pre_hook(base.fastmm_offloading.before)
            layer.register_forward_hook(base.fastmm_offloading.after, always_call=True)
    if hasattr(base, "fastmm_offloading"):
        base.fastmm_offloading.enabled = setting == "unsloth"
    if setting:
        base.activation_checkpointing_enable({"use_reentrant": False})
    else:
        base.activation_checkpointing_disable()


def checkpointing_setting(model: Any) -> bool | str | None:
    """What the loader was told, or None for a model loaded some other way."""
    return getattr(Anatomy(model).base, "fastmm_checkpointing", None)
