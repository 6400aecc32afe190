"""Faults in PEFT, and in TRL's use of it."""

import inspect
import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import nn

from fastmm.utils.patching import Function, patch, skip, temporarily

# The functions of PEFT that take a layer and ask about torchao.
_DISPATCHERS = {
    "peft.tuners.lora.torchao": "dispatch_torchao",
    "peft.utils.quantization_utils": "resolve_quantization_backend",
}
_CONVERTER_ATTRIBUTES = ("distributed_operation", "quantization_operation")
_PREFIX = "base_model.model."

_layer_in_dispatch: ContextVar[nn.Module | None] = ContextVar("layer_in_dispatch", default=None)


def patch_torchao_check(peft: ModuleType) -> None:
    """Run PEFT's check for torchao only for a layer whose weight is a torchao tensor.

    PEFT runs it for each layer that it adapts. Before PEFT 0.22, it raises `ImportError` if torchao is old, as it is on
    Colab and Kaggle. Every release goes on to import torchao, which fails if it was built for another torch.
    """
    reason = "Keep an old or broken torchao from stopping LoRA on a model that has no torchao weights."
    patch(peft.import_utils, "is_torchao_available", reason, _only_for_torchao_weights)
    for module, function in _DISPATCHERS.items():
        if module in sys.modules:
            patch(sys.modules[module], function, reason, _noting_the_layer)


def _noting_the_layer(dispatch: Function, *args: nn.Module, **kwargs: nn.Module) -> object:
    token = _layer_in_dispatch.set(args[0] if args else kwargs.get("target", kwargs.get("base_layer")))
    try:
        return dispatch(*args, **kwargs)
    finally:
        _layer_in_dispatch.reset(token)


def _only_for_torchao_weights(is_available: Function) -> bool:
    layer = _layer_in_dispatch.get()
    if layer is None:
        return is_available()
    if not _has_torchao_weight(layer):
        return False
    if not is_available():  # PEFT would go on, and adapt the layer as if it were not quantised
        raise ImportError(
            "This model has torchao weights, and PEFT does not support the installed torchao. "
            "Upgrade it with `pip install -U torchao`."
        )
    return True


def _has_torchao_weight(layer: nn.Module) -> bool:
    """Tell by the weight's class, so that torchao is not imported."""
    if hasattr(layer, "get_base_layer"):  # it has an adapter already
        layer = layer.get_base_layer()  # type: ignore[operator]
    weight_class = type(getattr(layer, "weight", None))
    return any(base.__module__.partition(".")[0] == "torchao" for base in weight_class.__mro__)


def patch_adapter_conversion(conversions: ModuleType) -> None:
    """Let PEFT read back the adapters that it has saved, as it must to resume a run. It converts them on loading.

    - PEFT 0.19 copies transformers' `WeightConverter`s, and passes two of their attributes to a constructor that no
      longer takes them. PEFT 0.20 has mended that.
    - PEFT renames weights that already have the model's own names, as for DeepSeek-OCR 2 and Mistral Large 4, and then
      leaves them out with a warning. No release is known to have mended that.
    """
    reason = "Let PEFT copy transformers' weight converters, as it does to load an adapter of experts."
    if f"{_CONVERTER_ATTRIBUTES[0]}=" in inspect.getsource(conversions):
        patch(conversions, "build_peft_weight_mapping", reason, _with_lenient_constructor)
    else:
        skip(f"{conversions.__name__}.build_peft_weight_mapping", reason)
    reason = "Keep PEFT from renaming, and then dropping, adapter weights that already have the model's own names."
    patch(conversions, "convert_peft_adapter_state_dict_for_transformers", reason, _keeping_own_names)


def _with_lenient_constructor(build: Function, *args: object, **kwargs: object) -> object:
    from transformers.core_model_loading import WeightConverter

    strict = WeightConverter.__init__

    def lenient(converter: WeightConverter, *args: object, **kwargs: object) -> None:
        attributes = {name: kwargs.pop(name) for name in _CONVERTER_ATTRIBUTES if name in kwargs}
        strict(converter, *args, **kwargs)
        for name, value in attributes.items():
            setattr(converter, name, value)

    with temporarily(WeightConverter, "__init__", lenient):
        return build(*args, **kwargs)


def _keeping_own_names(
    convert: Function, model: Any, peft_config: object, adapter_state_dict: dict[str, object], *args: Any, **kwargs: Any
) -> dict[str, object]:
    """Convert only the weights whose names match no layer of the model."""
    layers = {name.removeprefix(_PREFIX) for name, module in model.named_modules() if hasattr(module, "lora_A")}
    own, others = {}, {}
    for key, weight in adapter_state_dict.items():
        if key.startswith(_PREFIX) and key.removeprefix(_PREFIX).partition(".lora_")[0] in layers:
            own[key] = weight
        else:
            others[key] = weight
    return {**convert(model, peft_config, others, *args, **kwargs), **own}


def patch_kbit_preparation(module: ModuleType) -> None:
    """Have a module of TRL skip `prepare_model_for_kbit_training` for a `PeftModel`, as TRL does from 0.23.1.

    That function freezes every weight, the adapter's included.
    """
    reason = "Keep TRL from freezing the adapter that a quantised model already has."
    patch(module, "prepare_model_for_kbit_training", reason, _unless_adapted, optional=True)


def _unless_adapted(prepare: Function, model: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    from peft import PeftModel

    return model if isinstance(model, PeftModel) else prepare(model, *args, **kwargs)
