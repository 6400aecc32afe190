"""The helpers for supervised fine-tuning, under the module name that notebooks import them from."""

from fastmm.sft.chat import get_chat_template, standardize_data_formats
from fastmm.sft.labels import train_on_responses_only

__all__ = ["get_chat_template", "standardize_data_formats", "standardize_sharegpt", "train_on_responses_only"]

standardize_sharegpt = standardize_data_formats
