"""The processor that is saved with an export. The run's settings become its defaults, so it needs no fastmm."""

import copy
from collections.abc import Mapping
from typing import Any

from fastmm.prompts.settings import recorded_inputs
from fastmm.prompts.video_settings import VideoBounds, VideoSampling
from fastmm.utils.hf_compat import Processor, tokenizer_of
from fastmm.utils.logging import warn_once


def exported_processor(processor: Processor) -> Processor:
    """Return a copy that, called with no options, makes the prompts that the model was trained on."""
    settings = recorded_inputs(processor)
    exported = copy.copy(processor)
    if hasattr(processor, "tokenizer"):
        exported.tokenizer = copy.copy(processor.tokenizer)
    unstored = _store_template_options(exported, dict(settings.chat_template_kwargs or {}))
    if settings.video_tokens is not None and getattr(processor, "video_processor", None) is not None:
        bounds = VideoBounds(
            settings.video_fps, settings.video_max_frames, settings.video_max_pixels, settings.video_tokens
        )
        unstored += _store_video_bounds(exported, bounds)
        if settings.use_audio_in_video:
            unstored.append("use_audio_in_video=True")
    if settings.resize is not None:
        unstored.append(f"pictures at the collator's resize={settings.resize}")
    if unstored:
        warn_once(
            f"The model was trained with {', and with '.join(unstored)}, which {type(processor).__name__} cannot "
            "store. fastmm applies that to this export by itself. Pass it wherever you call the processor directly."
        )
    return exported


def _store_template_options(exported: Processor, options: dict[str, Any]) -> list[str]:
    """Make the options the chat template's defaults. Return a description of those that cannot be stored."""
    tokenizer = tokenizer_of(exported)
    if options.pop("sanitize_control_tokens", False):
        tokenizer.sanitize_control_tokens = True
        tokenizer.init_kwargs = {**tokenizer.init_kwargs, "sanitize_control_tokens": True}
    for_the_call = options.pop("processor_kwargs", None)
    chosen = options.pop("chat_template", None)
    for owner in {id(owner): owner for owner in (exported, tokenizer)}.values():
        templates = owner.chat_template
        if isinstance(templates, Mapping):
            default = templates.get(chosen or "default", chosen)
            named = {**templates, **({"default": default} if default else {})}
            owner.chat_template = {name: _with_defaults(template, options) for name, template in named.items()}
        elif chosen or templates:
            owner.chat_template = _with_defaults(chosen or templates, options)
    return [f"processor_kwargs={for_the_call}"] if for_the_call else []


def _with_defaults(template: str, options: Mapping[str, Any]) -> str:
    """Return the template with a default for each option. Jinja reads the `repr` of any JSON value."""
    for name, value in options.items():
        # Jinja drops the line break after a block, so the template's own text starts as it did.
        line = f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        if name.isidentifier() and name in template:
            template = line + template.replace(line, "")
    return template


def _store_video_bounds(exported: Processor, bounds: VideoBounds) -> list[str]:
    """Give the video processor the run's bounds. Return a description of those that it cannot store."""
    sampling = VideoSampling(exported, bounds)
    exported.video_processor = sampling.videos
    unstored = []
    if "max_frames" in sampling.unstated:
        unstored.append(f"at most {sampling.max_frames} frames of a video")
    if "max_pixels" in sampling.unstated:
        pixels = bounds.max_pixels
        unstored.append(f"frames of at most {pixels} pixels" if pixels else f"videos within {bounds.tokens:.0f} tokens")
    if hasattr(exported, "audio_token") and "Omni" in type(exported).__name__:  # it reads fps only from the call
        unstored.append(f"fps={sampling.fps:g}")
    return unstored
