"""The helpers for supervised fine-tuning, under the module name that notebooks import them from."""

from fastmm.sft.chat import get_chat_template, remove_special_tokens, standardize_data_formats
from fastmm.sft.labels import train_on_responses_only
from fastmm.unsloth_compat.names import look_up

__all__ = [
    "get_chat_template",
    "remove_special_tokens",
    "standardize_data_formats",
    "standardize_sharegpt",
    "train_on_responses_only",
]

standardize_sharegpt = standardize_data_formats


def __getattr__(name: str) -> object:
    return look_up(__name__, name)
