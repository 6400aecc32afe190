"""Validation of the options that `get_peft_model` passes on to `peft.LoraConfig`."""

import inspect
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

import peft
from transformers import PreTrainedModel

from fastmm.models.layers.linear import is_quantized
from fastmm.models.lora.targets import as_list
from fastmm.unsloth_compat import arguments
from fastmm.utils.logging import warn_once

_KNOWN = inspect.signature(peft.LoraConfig).parameters
_NEEDS_DENSE_WEIGHTS = ("pissa", "loftq", "corda", "astra", "lora_ga", "mica", "orthogonal")
# PEFT offers these for layers, and not for the parameters of fused experts.
_FOR_LAYERS_ONLY = (
    *("lora_dropout", "use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_bdlora"),
    *("velora_config", "monteclora_config", "kasa_config", "arrow_config"),
)


def peft_options(model: PreTrainedModel, given: dict[str, object]) -> dict[str, object]:
    """Return the options for `peft.LoraConfig`. Any other gets a notice or an error."""
    arguments.drop_unused(given, arguments.GET_PEFT_MODEL)
    options: dict[str, object] = {"task_type": "CAUSAL_LM"}
    for name, value in given.items():
        if value is None and name != "task_type":
            continue
        if name not in _KNOWN:
            close = get_close_matches(name, _KNOWN, 1, 0.8)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it, or upgrade PEFT if a later one has it."
            raise TypeError(f"{name} is not an argument of get_peft_model, or of PEFT {peft.__version__}. {remedy}")
        options[name] = value

    if options.get("loftq_config"):
        options.setdefault("init_lora_weights", "loftq")
    elif options.get("init_lora_weights") == "loftq":
        options["loftq_config"] = peft.LoftQConfig()
    init = str(options.get("init_lora_weights"))
    if getattr(model, "is_quantized", False) and init.startswith(_NEEDS_DENSE_WEIGHTS):
        raise ValueError(f"init_lora_weights={init!r} starts from unquantised weights. Load with load_in_4bit=False.")
    if init.startswith("pissa_niter"):
        warn_once(
            f"init_lora_weights={init!r} cuts a random part out of the weights, and another when the adapter is "
            "loaded again. Keep the result with save_pretrained_merged, or use 'pissa'."
        )
    return options


def checked_modules_to_save(model: PreTrainedModel, suffixes: Sequence[str]) -> list[str]:
    """Return `suffixes`, after checking that each names a module whose weights can be trained."""
    for suffix in suffixes:
        modules = [module for name, module in model.named_modules() if name.endswith(suffix)]
        if not modules:
            warn_once(f"modules_to_save names {suffix!r}, but the model has no such module.")
        if any(is_quantized(layer) for module in modules for layer in module.modules()):
            raise ValueError(
                f"modules_to_save names {suffix!r}, whose weights are quantised and cannot be trained in full. Load "
                "with load_in_4bit=False, or add it to the llm_int8_skip_modules of a quantization_config."
            )
    return list(suffixes)


def experts_to_adapt(experts: Sequence[str], fully_trained: Sequence[str], options: Mapping[str, object]) -> list[str]:
    """Return the fused weights that take LoRA: those that are not trained in full, if PEFT can adapt them."""
    adapted = [name for name in experts if not any(f"{suffix}." in name for suffix in fully_trained)]
    obstacle = _obstacle_to_experts(options)
    if adapted and obstacle is not None:
        warn_once(f"The experts stay frozen: their weights are fused, and cannot take LoRA with {obstacle}.")
        return []
    return adapted


def checked_parameters(model: PreTrainedModel, suffixes: Sequence[str]) -> list[str]:
    """Return `suffixes`, after checking that each names a parameter."""
    if "target_parameters" not in _KNOWN:
        raise TypeError(f"PEFT {peft.__version__} has no target_parameters. Upgrade it.")
    names = [f".{name}" for name, _ in model.named_parameters()]
    for suffix in as_list(suffixes):
        if not any(name.endswith(f".{suffix}") for name in names):
            warn_once(f"target_parameters names {suffix!r}, but the model has no such parameter.")
    return as_list(suffixes)


def _obstacle_to_experts(options: Mapping[str, object]) -> str | None:
    """Name what keeps PEFT from putting LoRA on fused experts, or return None if nothing does."""
    if "target_parameters" not in _KNOWN:
        return f"PEFT {peft.__version__}"
    init = options.get("init_lora_weights", True)
    if init not in (True, False, "gaussian"):
        return f"init_lora_weights={init!r}"
    for name in _FOR_LAYERS_ONLY:
        if options.get(name):
            return name
    return None
