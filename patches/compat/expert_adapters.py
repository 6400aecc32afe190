"""Lets PEFT 0.19 load the adapter of a mixture of experts on a later transformers, as it must to resume a run.

PEFT copies transformers' `WeightConverter`s, and passes two of their attributes to a constructor that no longer takes
them. While PEFT does that, the constructor here takes them again.
"""

from functools import wraps
from types import ModuleType

from fastmm.patches.compat.rebinding import Function, wrap_everywhere

_ATTRIBUTES = ("distributed_operation", "quantization_operation")


def patch(conversions: ModuleType) -> None:
    wrap_everywhere(conversions, "build_peft_weight_mapping", _with_lenient_constructor)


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
