"""Fast, exact GRPO for multimodal models.

Importing this package patches TRL's `GRPOTrainer`: now if it is loaded, and otherwise when it is. Nothing heavy is
imported until a name below is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastmm.patches.hook import install
from fastmm.patches.rewriter.ast_edits import PatchError

if TYPE_CHECKING:
    from fastmm.chat_templates import (
        get_chat_template,
        standardize_data_formats,
        standardize_sharegpt,
        train_on_responses_only,
    )
    from fastmm.data.loading import load_data
    from fastmm.errors import RowError
    from fastmm.health.preflight import check
    from fastmm.models.hardware import is_bfloat16_supported
    from fastmm.models.loader import FastLanguageModel, FastModel, FastVisionModel
    from fastmm.trainer import UnslothVisionDataCollator, VisionDataCollator

__version__ = "0.1.0"
__all__ = [
    "FastLanguageModel",
    "FastModel",
    "FastVisionModel",
    "PatchError",
    "RowError",
    "UnslothVisionDataCollator",
    "VisionDataCollator",
    "check",
    "get_chat_template",
    "is_bfloat16_supported",
    "load_data",
    "standardize_data_formats",
    "standardize_sharegpt",
    "train_on_responses_only",
]

# The submodule that defines each public name, which is imported on the name's first use.
_MODULES = {
    "FastLanguageModel": "models.loader",
    "FastModel": "models.loader",
    "FastVisionModel": "models.loader",
    "RowError": "errors",
    "check": "health.preflight",
    "is_bfloat16_supported": "models.hardware",
    "load_data": "data.loading",
    "UnslothVisionDataCollator": "trainer",
    "VisionDataCollator": "trainer",
    "get_chat_template": "chat_templates",
    "standardize_data_formats": "chat_templates",
    "standardize_sharegpt": "chat_templates",
    "train_on_responses_only": "chat_templates",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastmm' has no attribute {name!r}")
    return getattr(import_module(f"fastmm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


install()
