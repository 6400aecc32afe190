"""Keyword arguments of the loader that are settings of the model's config, such as `use_cache` and `rope_scaling`.

transformers sets them only on the top-level config, which a multimodal model's decoder does not read.
"""

import copy

from transformers import PretrainedConfig

from fastmm.models.adapter.record import Settings
from fastmm.models.loading.source import ModelSource

_ROPE = ("rope_scaling", "rope_parameters")  # one setting, by its names in transformers 4 and 5


def take_settings(source: ModelSource, kwargs: Settings) -> Settings:
    """Remove the config's settings from `kwargs`, and return them, with those that an adapter was trained with."""
    if "config" in kwargs:
        return {}
    trained = source.record.config if source.record else {}
    settings = {name: value for name, value in trained.items() if _is_setting(source.config, name)}
    for name in list(kwargs):
        if _is_setting(source.config, name):
            value = kwargs.pop(name)
            if name in _ROPE and value is None:  # Unsloth's default
                continue
            if settings.get(name, value) != value:
                source.note_override(f"with {name}={settings[name]}", f"with {value}")
            settings[name] = value
    return settings


def with_settings(config: PretrainedConfig, settings: Settings) -> PretrainedConfig:
    """Return a copy of `config` with each setting applied to the top level and to the decoder, wherever it exists."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for name, value in settings.items():
            if name in _ROPE:
                _scale_rope(part, value)
            elif isinstance(getattr(part, name, None), PretrainedConfig) and isinstance(value, dict):
                getattr(part, name).update(value)
            elif hasattr(part, name):
                setattr(part, name, value)
    return config


def _is_setting(config: PretrainedConfig, name: str) -> bool:
    if name in _ROPE:
        return True
    return not name.startswith("_") and (hasattr(config, name) or hasattr(config.get_text_config(), name))


def _scale_rope(config: PretrainedConfig, scaling: Settings) -> None:
    """Merge `scaling` into the stored RoPE settings, which also hold the base frequency and M-RoPE's sections."""
    if "type" in scaling:
        scaling = {"rope_type": scaling["type"], **scaling}
    stored = getattr(config, "rope_parameters", None)
    if stored:
        if "full_attention" in stored and "full_attention" not in scaling:  # sliding windows are never scaled
            stored = stored["full_attention"]
        stored.update(scaling)
    elif hasattr(config, "rope_scaling"):
        config.rope_scaling = {**(config.rope_scaling or {}), **scaling}
