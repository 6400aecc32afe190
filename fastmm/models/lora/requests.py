"""`load_lora` and its `LoRARequest`, with which `fast_generate` samples from a saved adapter, as in vLLM."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from fastmm.models.adapter.origin import origin_of, quantization_of
from fastmm.models.adapter.record import MERGE, RECORD_NAME, AdapterRecord, Settings
from fastmm.models.layers.experts import adapts_a_parameter, follow_stored_adapter
from fastmm.models.loading.precision import describe_weights
from fastmm.unsloth_compat import arguments
from fastmm.utils.logging import warn_once
from fastmm.utils.scoped import override_attrs

_MUST_MATCH = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_LOADED = "fastmm_loaded_adapter"  # an attribute of the model: the weights that `load_lora` last put into it


class LoRARequest:
    """A saved adapter, as it was when `load_lora` read it."""

    def __init__(self, folder: str) -> None:
        self.lora_path = folder
        self.config = peft.PeftConfig.from_pretrained(folder)
        self.weights: dict[str, Tensor] = peft.load_peft_weights(folder, device="cpu")
        self.notice_if_unused: weakref.finalize | None = None


def active_adapter(model: nn.Module) -> str:
    """Return the name of the adapter that a model applies."""
    if not isinstance(model, PeftModel):
        raise ValueError("The model has no adapter. Call this on what get_peft_model returns, or on trainer.model.")
    return model.active_adapter


def load_lora(model: PeftModel, save_directory: str | os.PathLike[str], **unused: object) -> LoRARequest:
    """Return a saved adapter as a `lora_request` for `fast_generate`. It must have the active adapter's shape.

    An untrained adapter in the model is also set to the saved weights. Trained weights are never replaced.
    """
    arguments.require_only_unused("load_lora", unused, arguments.LOADING_LORA)
    request = LoRARequest(os.path.expanduser(save_directory))
    weights = _matching_weights(model, request)
    _warn_of_other_base(model, Path(request.lora_path))
    if _has_trained(model):
        request.notice_if_unused = weakref.finalize(
            request,
            warn_once,
            f"load_lora({request.lora_path!r}) had no effect: the model keeps its trained adapter, and the result was "
            "not given to fast_generate as lora_request. FastModel.from_pretrained(folder) loads that adapter.",
        )
        return request
    follow_stored_adapter(model, request.lora_path)
    with torch.no_grad():
        for name, own in _adapter_tensors(model).items():
            own.copy_(weights[name])
    vars(model)[_LOADED] = weights
    return request


@contextmanager
def using_adapter(model: nn.Module, request: LoRARequest | None) -> Iterator[None]:
    """Swap in the request's adapter for the block, or disable LoRA for None. The model's own weights are restored."""
    layers = [module for module in model.modules() if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))]
    if any(getattr(layer, "merged_adapters", None) for layer in layers):
        raise ValueError("The model's adapter is merged in place. Call model.unmerge_adapter() before fast_generate.")
    swaps = []
    if request is None:
        _require_untrained_biases(model)
    elif isinstance(request, LoRARequest):
        if request.notice_if_unused is not None:
            request.notice_if_unused.detach()
        weights = _matching_weights(model, request)
        swaps = [(own, own.data, weights[name]) for name, own in _adapter_tensors(model).items()]
    else:
        raise TypeError(f"lora_request is a {type(request).__name__}. Pass model.load_lora(folder), or None.")

    # PEFT's own switch would also reset which weights train.
    with override_attrs((layer, "_disable_adapters", request is None) for layer in layers):
        try:
            for own, _, requested in swaps:
                own.data = requested.to(own)
            yield
        finally:
            for own, kept, _ in swaps:
                own.data = kept


def _adapter_tensors(model: PeftModel) -> dict[str, Tensor]:
    """Return the parameters of the active adapter themselves, under their names in its file."""
    return peft.get_peft_model_state_dict(model, model.state_dict(keep_vars=True), active_adapter(model))


def _has_trained(model: PeftModel) -> bool:
    """Whether the adapter has changed since `load_lora` set it, or since its B matrices were zero."""
    own, loaded = _adapter_tensors(model), vars(model).get(_LOADED)
    if loaded is not None:
        return not all(name in loaded and torch.equal(value, loaded[name].to(value)) for name, value in own.items())
    zeroed = [value for name, value in own.items() if ".lora_B." in name or name.endswith(".lora_embedding_A")]
    return not zeroed or any(value.any() for value in zeroed)


def _matching_weights(model: PeftModel, request: LoRARequest) -> dict[str, Tensor]:
    """Return the request's value for each of the model's adapter tensors, or refuse an adapter of another shape."""
    own, weights = _adapter_tensors(model), dict(request.weights)
    if not getattr(request.config, "target_parameters", None):  # the experts then get no update
        on_experts = tuple(f"{name}.lora_" for name, module in model.named_modules() if adapts_a_parameter(module))
        weights |= {name: torch.zeros_like(own[name], device="cpu") for name in own if name.startswith(on_experts)}

    config = model.peft_config[model.active_adapter]
    differences = [key for key in _MUST_MATCH if getattr(request.config, key, None) != getattr(config, key, None)]
    differences += sorted(own.keys() ^ weights.keys())
    differences += [name for name in sorted(own.keys() & weights.keys()) if own[name].shape != weights[name].shape]
    if differences:
        raise ValueError(
            f"The adapter in {request.lora_path} differs from the model's in {differences[0]} ({len(differences)} "
            "difference(s) in all), so nothing was loaded. FastModel.from_pretrained(folder) loads any shape."
        )
    return weights


def _require_untrained_biases(model: nn.Module) -> None:
    for config in getattr(model, "peft_config", {}).values():
        if getattr(config, "bias", "none") != "none":
            raise ValueError(
                f"lora_request=None asks for the base model, whose biases bias={config.bias!r} has trained. Load "
                "the base again, or pass lora_request=model.load_lora(folder)."
            )


def _warn_of_other_base(model: PeftModel, folder: Path) -> None:
    """Warn if the adapter in `folder` was trained on other weights than this model has."""
    origin = origin_of(model)
    if origin is None or not (folder / RECORD_NAME).exists():
        return
    record, base = AdapterRecord.read(folder / RECORD_NAME), model.get_base_model()

    def described(quantization: Settings | None, changes: list[Settings]) -> str:
        merges = sum(change["kind"] == MERGE for change in changes)
        return describe_weights(quantization) + (f" with {merges} merged adapter(s)" if merges else "")

    trained = described(record.quantization, record.changes)
    own = described(quantization_of(base), [change.settings for change in origin.merges])
    if trained != own:
        warn_once(
            f"The adapter in {folder} was trained on {trained}, and this model has {own}. "
            "FastModel.from_pretrained(folder) loads it as it was trained."
        )
