"""Lets PEFT read back the adapters that it has saved, as it must to resume a run. It converts their names on loading.

- PEFT 0.19 copies transformers' `WeightConverter`s, and passes two of their attributes to a constructor that no longer
  takes them. While PEFT does that, the constructor here takes them again.
- It renames weights that already have the model's own names, as for DeepSeek-OCR 2 and Mistral Large 4, and then leaves
  them out with a warning. Here only the weights that name no layer are converted.
"""

from functools import wraps
from types import ModuleType
from typing import Any

from fastmm.utils.patching import Function, wrap_everywhere

_PREFIX = "base_model.model."
_ATTRIBUTES = ("distributed_operation", "quantization_operation")


def patch(conversions: ModuleType) -> None:
    wrap_everywhere(conversions, "build_peft_weight_mapping", _with_lenient_constructor)
    wrap_everywhere(conversions, "convert_peft_adapter_state_dict_for_transformers", _keeping_own_names)


def _keeping_own_names(convert: Function) -> Function:
    @wraps(convert)
    def convert_others(
        model: Any, peft_config: object, adapter_state_dict: dict[str, object], *args: object, **kwargs: object
    ) -> dict[str, object]:
        layers = {name.removeprefix(_PREFIX) for name, module in model.named_modules() if hasattr(module, "lora_A")}
        own, others = {}, {}
        for key, weight in adapter_state_dict.items():
            if key.startswith(_PREFIX) and key.removeprefix(_PREFIX).partition(".lora_")[0] in layers:
                own[key] = weight
            else:
                others[key] = weight
        return {**convert(model, peft_config, others, *args, **kwargs), **own}

    return convert_others


def _with_lenient_constructor(build: Function) -> Function:
    @wraps(build)
    def build_peft_weight_mapping(*args: object, **kwargs: object) -> object:
        from transformers.core_model_loading import WeightConverter

        strict = WeightConverter.__init__

        def lenient(converter: WeightConverter, *args: object, **kwargs: object) -> None:
            attributes = {name: kwargs.pop(name) for name in _ATTRIBUTES if name in kwargs}
            strict(converter, *args, **kwargs)
            for name, value in attributes.items():
                setattr(converter, name, value)

        WeightConverter.__init__ = lenient
        try:
            return build(*args, **kwargs)
        finally:
            WeightConverter.__init__ = strict

    return build_peft_weight_mapping
