"""The methods that the loader gives a model, as Unsloth's loader does."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from peft import PeftModel
from torch import nn

from fastmm.api.fast_generate import fast_generate
from fastmm.export import saving
from fastmm.models.lora.requests import load_lora
from fastmm.models.modes import for_inference, for_training
from fastmm.training.engines import release_decoding_memory
from fastmm.unsloth_compat.names import EXPORT_METHODS, Unavailable
from fastmm.utils.patching import Function, on_demand, patch

Model = TypeVar("Model", bound=nn.Module)

_REASON = on_demand("peft.PeftModel.__init__", "Give a PeftModel the methods that fastmm has given its base model.")
_EXPORTS = (
    saving.save_pretrained_merged,
    saving.push_to_hub_merged,
    saving.save_pretrained_gguf,
    saving.push_to_hub_gguf,
)
_METHODS = (saving.save_lora, load_lora, fast_generate, for_training, for_inference)


def add_methods(model: Model) -> Model:
    """Bind the methods to this model, and to any `PeftModel` that wraps it later. Its class is not changed."""
    for method in _METHODS:
        setattr(model, method.__name__, partial(method, model))
    for export in _EXPORTS:
        setattr(model, export.__name__, partial(_export, export, model))
    vars(model).update({name: Unavailable(name) for name in EXPORT_METHODS})
    patch(PeftModel, "__init__", _REASON, _inherit_methods)
    return model


def _export(export: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    release_decoding_memory()  # merging needs GPU memory
    return export(*args, **kwargs)


def _inherit_methods(wrapper: PeftModel, init: Function, model: nn.Module, *args: object, **kwargs: object) -> None:
    """Bind the methods to a new wrapper. PEFT would forward a call to the base's, which ignores the adapter."""
    init(model, *args, **kwargs)
    if "save_lora" in vars(model):
        add_methods(wrapper)
