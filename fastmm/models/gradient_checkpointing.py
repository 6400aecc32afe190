"""Gradient checkpointing, as the loader's `use_gradient_checkpointing` asks for it."""

from typing import Any

from fastmm.models.activations import Activations
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.stack import switch_checkpointing


def set_checkpointing(model: Any, setting: bool | str) -> None:
    if setting not in (True, False, "unsloth"):
        raise ValueError(f"use_gradient_checkpointing={setting!r} is not known. Use True, False or 'unsloth'.")
    base = ModelStructure(model).base
    if setting and not base.supports_gradient_checkpointing:
        warn_once(f"{type(base).__name__} does not support gradient checkpointing, so it trains without.")
        setting = False
    base.fastmm_checkpointing = setting
    if setting == "unsloth" and not hasattr(base, "fastmm_activations"):
        base.fastmm_activations = Activations(base)
    if hasattr(base, "fastmm_activations"):
        base.fastmm_activations.enabled = setting == "unsloth"
    if base.supports_gradient_checkpointing:
        switch_checkpointing(base, bool(setting))


def checkpointing_setting(model: Any) -> bool | str | None:
    """What the loader was told, or None for a model loaded some other way."""
    return getattr(ModelStructure(model).base, "fastmm_checkpointing", None)
