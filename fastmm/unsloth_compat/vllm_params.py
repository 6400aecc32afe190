"""vLLM's `SamplingParams`: its fields, and their meaning in `fast_generate` and in `GRPOConfig`. vLLM is not needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fastmm.utils.logging import warn_once


@dataclass(frozen=True)
class _Field:
    """One field of `SamplingParams`. Where it has no equivalent, only its default is accepted in silence."""

    default: Any = None
    generate: str | None = None  # the equivalent argument of `fastmm.generate`
    grpo: str | None = None  # the equivalent setting of `GRPOConfig`
    generation_kwarg: str | None = None  # or the equivalent entry of its `generation_kwargs`


_FIELDS = {
    "n": _Field(1, "n"),
    "seed": _Field(None, "seed"),
    "temperature": _Field(1.0, "temperature", grpo="temperature"),
    "top_p": _Field(1.0, "top_p", grpo="top_p"),
    "top_k": _Field(0, "top_k", grpo="top_k"),
    "min_p": _Field(0.0, "min_p", grpo="min_p"),
    "repetition_penalty": _Field(1.0, "repetition_penalty", grpo="repetition_penalty"),
    "max_tokens": _Field(16, "max_new_tokens", grpo="max_completion_length"),
    "min_tokens": _Field(0, "min_new_tokens", generation_kwarg="min_new_tokens"),
    "stop": _Field(None, "stop", generation_kwarg="stop_strings"),
    "stop_token_ids": _Field(None, "eos_token_id", generation_kwarg="eos_token_id"),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _Field(0.0)),
    **dict.fromkeys(("detokenize", "skip_special_tokens", "spaces_between_special_tokens"), _Field(True)),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output"), _Field(False)),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "logit_bias", "bad_words", "allowed_token_ids"), _Field()),
    **dict.fromkeys(("structured_outputs", "guided_decoding", "logits_processors"), _Field()),
}
_DEFAULTS = {name: field.default for name, field in _FIELDS.items()}
_DETOKENIZING = ("detokenize", "skip_special_tokens", "include_stop_str_in_output")  # `fast_generate` applies these
_NOT_IN_GRPO = {"n": "num_generations sets the size of a group", "seed": "GRPOConfig's own seed decides the samples"}
_OFF = {"top_k": -1, "seed": -1}  # other spellings of the default
_BOOKKEEPING = ("output_text_buffer_length", "output_kind", "skip_clone", "skip_reading_prefix_cache")


class SamplingArguments(SimpleNamespace):
    """Unsloth's `vLLMSamplingParams`. It holds only its arguments, so each counts as set, even at its default."""


def checked_fields(params: object) -> dict[str, Any]:
    """Return the value of every field for `fast_generate`. Raise for any that would not behave as in vLLM."""
    fields = _DEFAULTS | _given_fields(params)
    supported = [*(name for name, field in _FIELDS.items() if field.generate), *_DETOKENIZING]
    refused = [name for name in fields if name not in supported and fields[name] != _DEFAULTS.get(name)]
    if refused:
        raise ValueError(
            f"fast_generate cannot sample with {', '.join(refused)}. It takes {', '.join(supported)}. "
            "Leave that out, or use model.generate."
        )
    if fields["stop"] and fields["min_tokens"]:
        raise ValueError("fast_generate cannot hold stop strings back for min_tokens. Use stop_token_ids.")
    if fields["min_tokens"] > (fields["max_tokens"] or fields["min_tokens"]):
        raise ValueError(f"min_tokens={fields['min_tokens']} is above max_tokens={fields['max_tokens']}. Raise that.")
    stop = [fields["stop"]] if isinstance(fields["stop"], str) else list(fields["stop"] or ())
    return fields | {"stop": stop, "stop_token_ids": list(fields["stop_token_ids"] or ())}


def generate_arguments(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the result of `checked_fields` as keyword arguments of `fastmm.generate`."""
    return {field.generate: fields[name] for name, field in _FIELDS.items() if field.generate}


def vllm_sampling_params(config: object, given: dict[str, Any]) -> None:
    """Replace `vllm_sampling_params`, among the keyword arguments of a `GRPOConfig`, with that class's own settings."""
    generation = {}
    for name, value in _given_fields(given.pop("vllm_sampling_params", None)).items():
        field = _FIELDS.get(name, _Field())
        if setting := field.grpo:
            if given.get(setting) not in (None, value):
                warn_once(f"vllm_sampling_params has {name}={value}, which is used and not {setting}={given[setting]}.")
            given[setting] = value
        elif name in _NOT_IN_GRPO:
            warn_once(f"The {name} of vllm_sampling_params is not used: {_NOT_IN_GRPO[name]}.")
        elif name in (*_DETOKENIZING, "spaces_between_special_tokens"):  # the trainer decodes the tokens itself
            continue
        elif given.get("use_vllm"):
            generation[name] = value
        elif field.generation_kwarg:
            generation[field.generation_kwarg] = value
        elif value != field.default:
            warn_once(f"The {name} of vllm_sampling_params is not used: it needs use_vllm=True.")
    if generation:
        given["generation_kwargs"] = {**(given.get("generation_kwargs") or {}), **generation}


def _given_fields(params: object) -> dict[str, Any]:
    """Return the fields that the user set. In an object with every field, those are the ones off their default.

    None and an empty list count as unset, except `max_tokens=None`, which means no limit.
    """
    if isinstance(params, (Mapping, SamplingArguments)):
        fields = dict(params if isinstance(params, Mapping) else vars(params))
    else:
        declared = getattr(params, "__struct_fields__", ())  # vLLM's own class, which may have newer fields
        blank = type(params)() if declared else None
        fields = {}
        for name in (*(declared or getattr(params, "__dict__", ())), *_DEFAULTS):
            default = getattr(blank, name, _DEFAULTS.get(name))
            if not name.startswith("_") and getattr(params, name, default) not in (default, _OFF.get(name, default)):
                fields[name] = getattr(params, name)

    given = {}
    for name, value in fields.items():
        value = _DEFAULTS[name] if name in _OFF and value == _OFF[name] else value
        if name == "max_tokens" or (name not in _BOOKKEEPING and value not in (None, [], (), {})):
            given[name] = value
    return given
