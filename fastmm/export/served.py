"""The processor of an export, which has the run's settings as its own defaults and so needs no fastmm."""

import copy
from collections.abc import Mapping
from typing import Any

from fastmm.prompts.settings import InputSettings, recorded_inputs
from fastmm.prompts.video_settings import VideoBounds, VideoSampling
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once


def as_served(processor: Processor) -> Processor:
    """Return a copy that, called with no options, makes the prompts that the model was trained on."""
    settings = recorded_inputs(processor)
    served = copy.copy(processor)
    if hasattr(processor, "tokenizer"):
        served.tokenizer = copy.copy(processor.tokenizer)
    to_pass = _state_template_options(served, dict(settings.chat_template_kwargs or {}))
    if settings.video_tokens is not None and getattr(processor, "video_processor", None) is not None:
        to_pass += _state_video_settings(served, settings)
    if settings.resize is not None:
        to_pass.append(f"pictures at the collator's resize={settings.resize}")
    if to_pass:
        warn_once(
            f"The model was trained with {', and with '.join(to_pass)}, which {type(processor).__name__} cannot "
            "store. fastmm applies that to this export by itself. Pass it wherever you call the processor directly."
        )
    return served


def _state_template_options(served: Processor, options: dict[str, Any]) -> list[str]:
    """Make the options the chat template's defaults. Return those that are for the processor instead."""
    tokenizer = tokenizer_of(served)
    if options.pop("sanitize_control_tokens", False):
        tokenizer.sanitize_control_tokens = True
        tokenizer.init_kwargs = {**tokenizer.init_kwargs, "sanitize_control_tokens": True}
    for_the_call = options.pop("processor_kwargs", None)
    chosen = options.pop("chat_template", None)
    for owner in {id(owner): owner for owner in (served, tokenizer)}.values():
        templates = owner.chat_template
        if isinstance(templates, Mapping):
            default = templates.get(chosen or "default", chosen)
            named = {**templates, **({"default": default} if default else {})}
            owner.chat_template = {name: _with_defaults(template, options) for name, template in named.items()}
        elif chosen or templates:
            owner.chat_template = _with_defaults(chosen or templates, options)
    return [f"processor_kwargs={for_the_call}"] if for_the_call else []


def _with_defaults(template: str, options: Mapping[str, Any]) -> str:
    """Set each of the template's variables that a caller leaves out. Python's literals for JSON are Jinja's too."""
    for name, value in options.items():
        # Jinja drops the line break after a block, so the template's own text starts as it did.
        line = f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        if name.isidentifier() and name in template:
            template = line + template.replace(line, "")
    return template


def _state_video_settings(served: Processor, settings: InputSettings) -> list[str]:
    """Give the video processor the run's settings. Return those that it has no setting for."""
    assert settings.video_tokens is not None
    bounds = VideoBounds(
        settings.video_fps, settings.video_max_frames, settings.video_max_pixels, settings.video_tokens
    )
    sampling = VideoSampling(served, bounds)
    served.video_processor = sampling.for_export()
    to_pass = []
    if "max_frames" in sampling.unstated:
        to_pass.append(f"at most {sampling.max_frames} frames of a video")
    if "max_pixels" in sampling.unstated:
        pixels = bounds.max_pixels
        to_pass.append(f"frames of at most {pixels} pixels" if pixels else f"videos within {bounds.tokens:.0f} tokens")
    if hasattr(served, "audio_token") and "Omni" in type(served).__name__:  # it times frames by its argument alone
        to_pass.append(f"fps={sampling.fps:g}")
    if settings.use_audio_in_video:
        to_pass.append("use_audio_in_video=True")
    return to_pass
