"""Unsloth rewrites the same trainers. Two rewrites do not add up, so only the first is made."""

import sys
from types import ModuleType

from fastmm.notices import warn_once


def has_patched_trl() -> bool:
    """It replaces TRL's classes with ones of its own. `unsloth_zoo` alone changes nothing."""
    modules = (sys.modules.get(f"trl.trainer.{name}_trainer") for name in ("grpo", "sft"))
    classes = (vars(module).get(name) for module in modules if module for name in ("GRPOTrainer", "SFTTrainer"))
    if not any("unsloth" in f"{found.__module__}.{found.__name__}".lower() for found in classes if found):
        return False
    warn_once(
        "unsloth has already patched TRL, so fastmm has not: the trainers are unsloth's, with none of fastmm's fixes "
        "or speed. To use fastmm's, restart Python and do not import unsloth."
    )
    return True


def imported_later(module: ModuleType) -> None:
    warn_once("unsloth was imported after fastmm, and both patch TRL. Restart Python and import only one of them.")
