"""Keeping optional packages from disturbing a run: broken wheels, the Hub's `kernels`, and Unsloth."""

import sys
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib import import_module
from types import ModuleType, SimpleNamespace

from fastmm.utils.logging import warn_once
from fastmm.utils.patching import Function, on_demand, patch, temporarily

# Each of transformers' checks, and the modules that transformers imports when the check passes.
_CHECKS = {
    "is_torchao_available": (
        "torchao",
        "torchao.quantization",
        "torchao.prototype.safetensors.safetensors_support",
    ),
    "is_flash_attn_2_available": ("flash_attn", "flash_attn.bert_padding"),
    "is_flash_attn_3_available": ("flash_attn_interface",),
    "is_flash_attn_4_available": ("flash_attn.cute",),
    "is_flash_linear_attention_available": ("fla.modules", "fla.ops.gated_delta_rule"),
    "is_causal_conv1d_available": ("causal_conv1d",),
}

# Older releases of the package lack these, and the releases of transformers that accept those do not import them.
_NEWER_MODULES = {"torchao.prototype.safetensors", "torchao.prototype.safetensors.safetensors_support"}

_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.sft_trainer": "SFTTrainer"}

on_demand("sys.modules['kernels'], while bitsandbytes is imported", "Keep bitsandbytes from downloading a CPU kernel.")


def patch_availability_checks(import_utils: ModuleType) -> None:
    """Have each of transformers' checks also try the import. A package that it finds too old is never imported.

    transformers calls a package available when it finds its metadata, and then imports it at the top of its own
    modules. A wheel that was built for another torch therefore stops every run, including those that never use it.
    """
    reason = "Treat an optional package that is installed but cannot be imported as not installed."
    for check, modules in _CHECKS.items():
        patch(import_utils, check, reason, partial(_also_importing, modules), optional=True)


def _also_importing(modules: tuple[str, ...], is_available: Function, *args: object, **kwargs: object) -> bool:
    may_use_hub_kernel = bool(kwargs.get("kernels_fallback_ok"))  # and then nothing is imported
    return is_available(*args, **kwargs) and (may_use_hub_kernel or _can_import(modules))


@cache
def _can_import(modules: tuple[str, ...]) -> bool:
    for name in modules:
        try:
            import_module(name)
        except Exception as error:  # noqa: BLE001 - a build for another torch, Triton or CUDA can raise anything
            if isinstance(error, ModuleNotFoundError) and error.name in _NEWER_MODULES:
                continue
            package = name.partition(".")[0]
            reason = str(error).strip().partition("\n")[0]
            warn_once(
                f"{package} is installed but cannot be imported ({type(error).__name__}: {reason}), so it is not used. "
                "To use it, install a build that matches this torch."
            )
            return False
    return True


def without_kernel_download() -> AbstractContextManager[None]:
    """Replace the `kernels` package, installed or not, with one that offers no kernel, while bitsandbytes is imported.

    On a CPU with AVX512-BF16, bitsandbytes fetches a 4-bit kernel from the Hub, even if the run is on a GPU, and warns
    when that fails. The kernel serves only weights that are repacked for inference, which cannot be trained. Without
    it, bitsandbytes runs such weights with the kernel in its own wheel.
    """
    stand_in = ModuleType("kernels")
    no_kernel = SimpleNamespace(gemm_4bit_forward=None)  # None is how bitsandbytes itself records a missing kernel
    vars(stand_in)["get_kernel"] = lambda *args, **kwargs: no_kernel
    return temporarily(sys.modules, "kernels", stand_in)


def unsloth_has_patched_trl() -> bool:
    """Whether Unsloth has replaced TRL's trainers, with a warning if so. Its rewrite and fastmm's do not combine."""
    for module_name, class_name in _TRAINERS.items():
        trainer = getattr(sys.modules.get(module_name), class_name, None)
        if trainer is not None and "unsloth" in f"{trainer.__module__}.{trainer.__name__}".lower():
            warn_once(
                "unsloth has already patched TRL, so fastmm has not: the trainers are unsloth's, with none of fastmm's "
                "fixes or speed. To use fastmm's, restart Python and do not import unsloth."
            )
            return True
    return False


def warn_of_unsloth(module: ModuleType) -> None:
    warn_once("unsloth was imported after fastmm, and both patch TRL. Restart Python and import only one of them.")
