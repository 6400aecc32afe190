"""Makes transformers treat an optional package that cannot be imported as one that is not installed.

transformers calls a package available when it finds its metadata, and then imports it at the top of its own modules. A
wheel that was built for another torch would therefore stop every run, including those that never use it.
"""

from functools import cache, partial
from importlib import import_module
from types import ModuleType

from fastmm.utils.logging import warn_once
from fastmm.utils.patching import Function, patch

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


def patch_availability_checks(import_utils: ModuleType) -> None:
    """Have each check also try the import. A package that transformers finds too old is never imported."""
    reason = "Treats an optional package that is installed but cannot be imported as not installed."
    for check, modules in _CHECKS.items():
        patch(import_utils, check, reason, partial(_also_importing, modules), optional=True)


def _also_importing(modules: tuple[str, ...], is_available: Function, *args: object, **kwargs: object) -> bool:
    if kwargs.get("kernels_fallback_ok"):  # a kernel from the Hub may stand in, and then nothing is imported
        return is_available(*args, **kwargs)
    return is_available(*args, **kwargs) and _can_import(modules)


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
