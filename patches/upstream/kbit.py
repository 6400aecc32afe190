"""Keeps TRL from freezing the adapter of a quantised model.

Some releases prepare a quantised model for LoRA by freezing every weight, even when it already has its adapter.
"""

import sys
from functools import wraps

from peft import PeftModel
from torch import nn

from fastmm.utils.patching import Function


def leave_adapters_trainable() -> None:
    """Have TRL's modules that are loaded skip that preparation for a `PeftModel`. PEFT's own function is unchanged."""
    for name in ("trl.models.utils", "trl.trainer.sft_trainer"):
        prepare = getattr(sys.modules.get(name), "prepare_model_for_kbit_training", None)
        if prepare is not None and not hasattr(prepare, "__wrapped__"):
            vars(sys.modules[name])["prepare_model_for_kbit_training"] = _unless_adapted(prepare)


def _unless_adapted(prepare: Function) -> Function:
    @wraps(prepare)
    def prepare_model_for_kbit_training(model: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        if isinstance(model, PeftModel):
            return model
        return prepare(model, *args, **kwargs)

    return prepare_model_for_kbit_training
