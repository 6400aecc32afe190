"""Unsloth rewrites the same trainers. Two rewrites do not add up, so only the first is made."""

import sys
from types import ModuleType

from fastmm.utils.logging import warn_once

_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.sft_trainer": "SFTTrainer"}


def has_patched_trl() -> bool:
    """Say whether Unsloth has replaced TRL's trainers, and warn if so. `unsloth_zoo` alone changes nothing."""
    for module_name, class_name in _TRAINERS.items():
        trainer = getattr(sys.modules.get(module_name), class_name, None)
        if trainer is not None and "unsloth" in f"{trainer.__module__}.{trainer.__name__}".lower():
            warn_once(
                "unsloth has already patched TRL, so fastmm has not: the trainers are unsloth's, with none of fastmm's "
                "fixes or speed. To use fastmm's, restart Python and do not import unsloth."
            )
            return True
    return False


def imported_later(module: ModuleType) -> None:
    """Warn that Unsloth was imported after fastmm."""
    warn_once("unsloth was imported after fastmm, and both patch TRL. Restart Python and import only one of them.")
