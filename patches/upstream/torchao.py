"""Keeps an old or broken torchao from stopping LoRA on a model that has no torchao weights.

For each layer that it adapts, PEFT asks whether torchao is available. Some releases answer by raising `ImportError` if
it is old, as it is on Colab and Kaggle, and the others go on to import it. With this patch, PEFT's own check runs only
for a layer whose weight is a torchao tensor.
"""

import sys
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType

from torch import nn

from fastmm.utils.patching import Function, wrap_everywhere

# The functions of PEFT that take a layer and ask about torchao, each with the parameter that holds the layer.
_DISPATCHERS = (
    ("peft.tuners.lora.torchao", "dispatch_torchao", "target"),
    ("peft.utils.quantization_utils", "resolve_quantization_backend", "base_layer"),
)

_layer_in_dispatch: ContextVar[nn.Module | None] = ContextVar("layer_in_dispatch", default=None)


def patch(peft: ModuleType) -> None:
    """Make PEFT's check for torchao depend on the layer that is being adapted."""
    wrap_everywhere(peft.import_utils, "is_torchao_available", _only_for_torchao_weights)
    for module, function, parameter in _DISPATCHERS:
        wrap_everywhere(sys.modules.get(module), function, partial(_noting_the_layer, parameter))


def _noting_the_layer(parameter: str, dispatch: Function) -> Function:
    @wraps(dispatch)
    def dispatch_layer(*args: nn.Module, **kwargs: nn.Module) -> object:
        layer = args[0] if args else kwargs[parameter]
        token = _layer_in_dispatch.set(layer)
        try:
            return dispatch(*args, **kwargs)
        finally:
            _layer_in_dispatch.reset(token)

    return dispatch_layer


def _only_for_torchao_weights(check: Function) -> Function:
    @wraps(check)
    def is_torchao_available() -> bool:
        layer = _layer_in_dispatch.get()
        if layer is None:
            return check()
        if not _has_torchao_weight(layer):
            return False
        if not check():  # PEFT would go on, and adapt the layer as if it were not quantised
            raise ImportError(
                "This model has torchao weights, and PEFT does not support the installed torchao. "
                "Upgrade it with `pip install -U torchao`."
            )
        return True

    return is_torchao_available


def _has_torchao_weight(layer: nn.Module) -> bool:
    """Tell by the weight's class, so that torchao is not imported."""
    if hasattr(layer, "get_base_layer"):  # it has an adapter already
        layer = layer.get_base_layer()  # type: ignore[operator]
    weight_class = type(getattr(layer, "weight", None))
    return any(base.__module__.partition(".")[0] == "torchao" for base in weight_class.__mro__)
