"""`GRPOConfig(vllm_sampling_params=...)`, which Unsloth's scripts pass, as the settings of `GRPOConfig` itself."""

from typing import TYPE_CHECKING

from fastmm.patches.trainer.arguments import Keywords
from fastmm.unsloth_compat.vllm_params import DEFAULTS, asked_fields
from fastmm.utils.logging import warn_once

if TYPE_CHECKING:
    from transformers import TrainingArguments

# vLLM's name, and the setting of `GRPOConfig` or the entry of `generation_kwargs` that means the same.
_SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_completion_length",
}
_GENERATION_KWARGS = {"stop": "stop_strings", "stop_token_ids": "eos_token_id", "min_tokens": "min_new_tokens"}
_NEVER = {"n": "num_generations sets the size of a group", "seed": "GRPOConfig's own seed decides the samples"}
_ONLY_TEXT = ("include_stop_str_in_output", "detokenize", "skip_special_tokens", "spaces_between_special_tokens")


def vllm_sampling_params(config: "TrainingArguments", given: Keywords) -> None:
    """Take vLLM's `SamplingParams`, or a dict of its fields."""
    asked = asked_fields(given.pop("vllm_sampling_params", None))
    generation = {}
    for name, value in asked.items():
        if name in _SETTINGS:
            setting = _SETTINGS[name]
            if given.get(setting) not in (None, value):
                warn_once(f"vllm_sampling_params has {name}={value}, which is used and not {setting}={given[setting]}.")
            given[setting] = value
        elif name in _NEVER:
            warn_once(f"The {name} of vllm_sampling_params is not used: {_NEVER[name]}.")
        elif name in _ONLY_TEXT:  # the trainer decodes the tokens itself
            continue
        elif given.get("use_vllm"):
            generation[name] = value
        elif name in _GENERATION_KWARGS:
            generation[_GENERATION_KWARGS[name]] = value
        elif value != DEFAULTS.get(name):
            warn_once(f"The {name} of vllm_sampling_params is not used: it needs use_vllm=True.")
    if generation:
        given["generation_kwargs"] = {**(given.get("generation_kwargs") or {}), **generation}
