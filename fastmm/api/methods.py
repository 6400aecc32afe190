"""The methods that the loader gives a model, as Unsloth's loader does."""

from collections.abc import Callable
from functools import partial, wraps
from typing import TypeVar

from peft import PeftModel
from torch import nn

from fastmm.api.fast_generate import fast_generate
from fastmm.export import saving
from fastmm.models.lora.requests import load_lora
from fastmm.models.modes import for_inference, for_training
from fastmm.training.engines import release_decoding_memory
from fastmm.unsloth_compat.names import EXPORT_METHODS, unavailable

Model = TypeVar("Model", bound=nn.Module)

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
    vars(model).update({name: unavailable(name) for name in EXPORT_METHODS})
    if not hasattr(PeftModel.__init__, "fastmm_wrapped"):
        PeftModel.__init__ = _inheriting_methods(PeftModel.__init__)
    return model


def _export(export: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    release_decoding_memory()  # merging needs GPU memory
    return export(*args, **kwargs)


def _inheriting_methods(init: Callable[..., None]) -> Callable[..., None]:
    """PEFT would hand a call on to the base's own method, which knows nothing of the adapter."""

    @wraps(init)
    def __init__(wrapper: PeftModel, model: nn.Module, *args: object, **kwargs: object) -> None:
        init(wrapper, model, *args, **kwargs)
        if "save_lora" in vars(model):
            add_methods(wrapper)

    vars(__init__)["fastmm_wrapped"] = True
    return __init__
