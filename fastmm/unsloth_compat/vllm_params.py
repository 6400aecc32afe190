"""Reading vLLM's `SamplingParams`, or a stand-in for it, without vLLM."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

# vLLM's default for each field that bears on a reply.
DEFAULTS: dict[str, Any] = {
    "n": 1,
    "max_tokens": 16,
    "min_tokens": 0,
    "seed": None,
    "stop": None,
    "stop_token_ids": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": False,
    "detokenize": True,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    **dict.fromkeys(("logprobs", "prompt_logprobs", "logit_bias", "bad_words", "allowed_token_ids")),
    **dict.fromkeys(("structured_outputs", "guided_decoding", "logits_processors")),
}
_OFF = {"top_k": -1, "seed": -1}  # other spellings of the default
_BOOKKEEPING = ("output_text_buffer_length", "output_kind", "skip_clone", "skip_reading_prefix_cache")


class SamplingArguments(SimpleNamespace):
    """Unsloth's `vLLMSamplingParams`. It holds only its arguments, so each was asked for, even at vLLM's default."""


def asked_fields(params: object) -> dict[str, Any]:
    """Return the fields that the user set. In an object that has every field, those are the ones off their default.

    None and an empty list ask for nothing, but `max_tokens=None` asks for no limit.
    """
    if isinstance(params, (Mapping, SamplingArguments)):
        fields = dict(params if isinstance(params, Mapping) else vars(params))
    else:
        declared = getattr(params, "__struct_fields__", ())  # vLLM's own class, which may have newer fields
        blank = type(params)() if declared else None
        fields = {}
        for name in (*(declared or getattr(params, "__dict__", ())), *DEFAULTS):
            default = getattr(blank, name, DEFAULTS.get(name))
            if not name.startswith("_") and getattr(params, name, default) not in (default, _OFF.get(name, default)):
                fields[name] = getattr(params, name)

    asked = {}
    for name, value in fields.items():
        value = DEFAULTS[name] if name in _OFF and value == _OFF[name] else value
        if name == "max_tokens" or (name not in _BOOKKEEPING and value not in (None, [], (), {})):
            asked[name] = value
    return asked
