"""Fast, exact GRPO for multimodal models.

Importing this package patches TRL's `GRPOTrainer`: now if it is loaded, and otherwise when it is. Nothing heavy is
imported until a name below is used.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastmm.patches.import_hook import install
from fastmm.unsloth_compat.names import ALIASES, look_up
from fastmm.utils.patching import PatchError

if TYPE_CHECKING:
    from fastmm import rewards
    from fastmm.api.evaluation import evaluate
    from fastmm.api.generation import generate
    from fastmm.api.loader import FastLanguageModel, FastModel, FastVisionModel
    from fastmm.api.new_tokens import add_new_tokens
    from fastmm.chat_templates import (
        get_chat_template,
        standardize_data_formats,
        standardize_sharegpt,
        train_on_responses_only,
    )
    from fastmm.data.loading import load_data
    from fastmm.models.loading.hardware import is_bfloat16_supported
    from fastmm.preflight.check import check
    from fastmm.trainer import UnslothTrainer, UnslothTrainingArguments, UnslothVisionDataCollator, VisionDataCollator
    from fastmm.utils.errors import RowError

__version__ = "0.1.0"
__all__ = [
    "FastLanguageModel",
    "FastModel",
    "FastVisionModel",
    "PatchError",
    "RowError",
    "UnslothTrainer",
    "UnslothTrainingArguments",
    "UnslothVisionDataCollator",
    "VisionDataCollator",
    "add_new_tokens",
    "check",
    "evaluate",
    "generate",
    "get_chat_template",
    "is_bfloat16_supported",
    "load_data",
    "rewards",
    "standardize_data_formats",
    "standardize_sharegpt",
    "train_on_responses_only",
]

# The submodule that defines each public name, which is imported on the name's first use.
_MODULES = {
    "FastLanguageModel": "api.loader",
    "FastModel": "api.loader",
    "FastVisionModel": "api.loader",
    "RowError": "utils.errors",
    "add_new_tokens": "api.new_tokens",
    "check": "preflight.check",
    "evaluate": "api.evaluation",
    "generate": "api.generation",
    "is_bfloat16_supported": "models.loading.hardware",
    "load_data": "data.loading",
    "UnslothTrainer": "trainer",
    "UnslothTrainingArguments": "trainer",
    "UnslothVisionDataCollator": "trainer",
    "VisionDataCollator": "trainer",
    "get_chat_template": "chat_templates",
    "remove_special_tokens": "chat_templates",
    "standardize_data_formats": "chat_templates",
    "standardize_sharegpt": "chat_templates",
    "train_on_responses_only": "chat_templates",
}
# Unsloth's other modules, whose names are all looked up in this one.
for _module in ("dataprep", "save", "tokenizer_utils"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("fastmm.rewards")
    name = ALIASES.get(name, name)
    if name not in _MODULES:
        return look_up(__name__, name)
    return getattr(import_module(f"fastmm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


install()
