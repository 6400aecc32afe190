"""Before 0.24, TRL prepares a quantised model for LoRA by freezing it, even when it already has its adapter."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from peft import PeftModel


def leave_adapters_trainable() -> None:
    for name in ("trl.models.utils", "trl.trainer.sft_trainer"):
        prepare = getattr(sys.modules.get(name), "prepare_model_for_kbit_training", None)
        if prepare is not None and not hasattr(prepare, "__wrapped__"):
            vars(sys.modules[name])["prepare_model_for_kbit_training"] = _unless_adapted(prepare)


def _unless_adapted(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(prepare)
    def prepared(model: Any, *args: Any, **kwargs: Any) -> Any:
        return model if isinstance(model, PeftModel) else prepare(model, *args, **kwargs)

    return prepared
