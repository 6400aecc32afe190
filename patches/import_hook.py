"""An import hook that patches another library's module when it is imported, or at once if it already has been."""

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastmm.patches.upstream.optional_packages import unsloth_has_patched_trl
from fastmm.utils import patching

# Each module, and the function under `fastmm.patches` that receives it once it is imported. The functions are named by
# strings so that nothing heavy is imported early. GRPO comes first: if its trainer is refused, nothing has changed.
PATCHES = {
    "trl.trainer.grpo_trainer": "online.patch.patch_grpo",
    "trl.trainer.grpo_config": "trainer.config.patch_grpo",
    "trl.trainer.rloo_trainer": "online.patch.patch_rloo",
    "trl.trainer.rloo_config": "trainer.config.patch_rloo",
    "trl.trainer.distillation_trainer": "online.patch.patch_distillation",
    "trl.trainer.distillation_config": "trainer.config.patch_distillation",
    "trl.trainer.sft_trainer": "offline.patch.patch_sft",
    "trl.trainer.sft_config": "trainer.config.patch_sft",
    "trl.trainer.dpo_trainer": "offline.patch.patch_dpo",
    "trl.trainer.dpo_config": "trainer.config.patch_dpo",
    "trl.trainer.kto_trainer": "offline.patch.patch_kto",
    "trl.trainer.kto_config": "trainer.config.patch_kto",
    "trl.models.utils": "upstream.peft.patch_kbit_preparation",
    "transformers.training_args": "trainer.arguments.patch_training_arguments",
    "transformers.utils.import_utils": "upstream.optional_packages.patch_availability_checks",
    "transformers.models.qwen2_vl.modeling_qwen2_vl": "upstream.mrope_mask.patch",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl": "upstream.mrope_mask.patch",
    "transformers.models.glm4v.modeling_glm4v": "upstream.mrope_mask.patch",
    "peft": "upstream.peft.patch_torchao_check",
    "peft.utils.transformers_weight_conversion": "upstream.peft.patch_adapter_conversion",
    "unsloth": "upstream.optional_packages.warn_of_unsloth",
}

# Each module, and the context manager inside which its code runs.
IMPORT_CONTEXTS = {
    "bitsandbytes.backends.cpu.ops": "upstream.optional_packages.without_kernel_download",
}

# The modules that some supported stacks lack or cannot import, and whose patches those stacks do not need.
_OPTIONAL = {
    "peft.utils.transformers_weight_conversion",
    *(f"trl.trainer.{method}_{part}" for method in ("distillation", "kto") for part in ("trainer", "config")),
}


def install() -> None:
    """Patch the modules that are loaded, and watch for the others. It does nothing while patching is off."""
    if not patching.is_on() or unsloth_has_patched_trl():
        return
    for name, function in PATCHES.items():
        module = sys.modules.get(name)
        if module is not None and name != "unsloth":
            _resolve(function)(module)
    patching.change("sys.meta_path", "Patch each module when it is imported.", _add_finder)


def import_targets() -> list[Exception]:
    """Import every module that has a patch, so that the registry is complete. Return the errors that this raised."""
    errors: list[Exception] = []
    for name, function in PATCHES.items():
        if name == "unsloth":
            continue
        try:
            _resolve(function)(import_module(name))  # while patching is off, this only records the patch
        except (ImportError, patching.PatchError) as error:
            if name in _OPTIONAL and isinstance(error, ImportError):
                patching.skip(name, "The installed releases do not use this module.")
            else:
                errors.append(error)
    return errors


def _add_finder() -> patching.Undo:
    finder = _Finder()
    sys.meta_path.insert(0, finder)

    def remove() -> None:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)

    return remove


def _resolve(path: str) -> Callable[..., Any]:
    module, _, function = path.rpartition(".")
    return getattr(import_module(f"fastmm.patches.{module}"), function)


class _Finder(importlib.abc.MetaPathFinder):
    """Lets the other finders locate a watched module, and wraps the loader that they choose."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in PATCHES and name not in IMPORT_CONTEXTS:
            return None
        for finder in sys.meta_path:
            if finder is self:
                continue
            spec = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader is not None:
                spec.loader = _PatchingLoader(name, spec.loader)
            return spec
        return None


class _PatchingLoader(importlib.abc.Loader):
    """Runs a module with its own loader, and then patches it."""

    def __init__(self, name: str, loader: importlib.abc.Loader) -> None:
        self._name = name
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader  # the module keeps no trace of this one
        context = nullcontext()
        if self._name in IMPORT_CONTEXTS:
            context = _resolve(IMPORT_CONTEXTS[self._name])()
        with context:
            self._loader.exec_module(module)
        if self._name in PATCHES:
            _resolve(PATCHES[self._name])(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
