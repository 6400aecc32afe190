"""Patching a module when it is imported, or at once if it already has been."""

import importlib.abc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Module -> our function that takes it. The trainer is first: if it is refused, nothing has changed.
PATCHES = {
    "trl.trainer.grpo_trainer": "grpo.patch.patch",
    "trl.trainer.grpo_config": "grpo.config.patch",
    "trl.trainer.sft_trainer": "compat.sft.patch",
    "trl.trainer.sft_config": "compat.arguments.patch_sft_config",
    "transformers.training_args": "compat.arguments.patch_training_arguments",
    **{
        f"transformers.models.{name}.modeling_{name}": "compat.mrope_mask.patch"
        for name in ("qwen2_vl", "qwen2_5_vl", "glm4v")
    },
    "unsloth": "compat.unsloth.imported_later",
}


def install() -> None:
    """Safe to call again: every patch is idempotent."""
    if import_module("fastmm.patches.compat.unsloth").has_patched_trl():
        return
    for name in PATCHES:
        if name in sys.modules and name != "unsloth":
            _patch(sys.modules[name])
    sys.meta_path[:] = [_Finder(), *(finder for finder in sys.meta_path if type(finder).__module__ != __name__)]


def _patch(module: ModuleType) -> None:
    file, function = PATCHES[module.__name__].rsplit(".", 1)
    getattr(import_module(f"fastmm.patches.{file}"), function)(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)
        return spec


class _PatchingLoader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patch(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
