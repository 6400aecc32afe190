"""Fast, exact GRPO for multimodal models.

Importing this package patches TRL, transformers and PEFT: now if they are loaded, and otherwise when they are.
`fastmm doctor` lists the patches, `unpatch()` undoes them, and `FASTMM_PATCH=0` makes none. Nothing heavy is imported
until a public name is used.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastmm.patches import import_hook
from fastmm.unsloth_compat.names import ALIASES, look_up
from fastmm.utils import patching
from fastmm.utils.patching import PatchError as PatchError

if TYPE_CHECKING:  # type checkers cannot read the table below
    from fastmm import rewards as rewards
    from fastmm.api.evaluation import evaluate as evaluate
    from fastmm.api.generation import generate as generate
    from fastmm.api.launching import launch as launch
    from fastmm.api.loader import FastLanguageModel as FastLanguageModel
    from fastmm.api.loader import FastModel as FastModel
    from fastmm.api.loader import FastVisionModel as FastVisionModel
    from fastmm.api.new_tokens import add_new_tokens as add_new_tokens
    from fastmm.chat_templates import *  # noqa: F403
    from fastmm.data.loading import load_data as load_data
    from fastmm.models.loading.hardware import is_bfloat16_supported as is_bfloat16_supported
    from fastmm.preflight.check import check as check
    from fastmm.trainer import *  # noqa: F403
    from fastmm.training.policy import Policy as Policy
    from fastmm.utils.errors import RowError as RowError

__version__ = "0.1.0"

# Each submodule and its public names. It is imported when one of them is first used.
_EXPORTS = {
    "api.evaluation": ["evaluate"],
    "api.generation": ["generate"],
    "api.launching": ["launch"],
    "api.loader": ["FastLanguageModel", "FastModel", "FastVisionModel"],
    "api.new_tokens": ["add_new_tokens"],
    "chat_templates": [
        "get_chat_template",
        "remove_special_tokens",
        "standardize_data_formats",
        "standardize_sharegpt",
        "train_on_responses_only",
    ],
    "data.loading": ["load_data"],
    "models.loading.hardware": ["is_bfloat16_supported"],
    "preflight.check": ["check"],
    "trainer": ["UnslothTrainer", "UnslothTrainingArguments", "UnslothVisionDataCollator", "VisionDataCollator"],
    "training.policy": ["Policy"],
    "utils.errors": ["RowError"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [*_MODULES, "PatchError", "rewards", "unpatch"]  # `patch` would shadow the one of `unittest.mock`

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


def patch() -> None:
    """Make fastmm's patches after `unpatch()` or `FASTMM_PATCH=0`. Importing fastmm has otherwise made them."""
    patching.apply_all()
    import_hook.install()


def unpatch() -> None:
    """Undo every change that fastmm has made to another library, and make no more until `patch()` is called.

    Loaded models go on working. A `GRPOTrainer` that was made with the patches refuses to run without them.
    """
    patching.revert_all()


import_hook.install()
