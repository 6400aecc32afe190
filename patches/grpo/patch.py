"""Choosing the edits for the installed TRL, and making them."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from fastmm.patches.grpo import edits
from fastmm.patches.rewriter.apply import rewrite_in_place
from fastmm.patches.rewriter.ast_edits import Edit, NoMatch, PatchError

CLASS = "GRPOTrainer"


def installed_edits() -> Sequence[Edit]:
    """A newer TRL gets the newest edits, which say so if they do not fit."""
    version = tuple(map(int, sys.modules["trl"].__version__.split(".")[:2]))
    if version >= (1, 20):
        return edits.EDITS
    if version not in edits.OLDER:
        raise NoMatch("fastmm has no edits for this version")
    return edits.OLDER[version]


def patch(module: ModuleType) -> None:
    try:
        chosen = installed_edits()
        seams = "fastmm.patches.grpo.hooks" if chosen is edits.EDITS else "fastmm.patches.grpo.padded_batches"
        rewrite_in_place(module, CLASS, chosen, edits, seams)
    except NoMatch as reason:
        raise PatchError(
            f"fastmm cannot patch TRL {sys.modules['trl'].__version__}: {reason}. TRL was left as it is, and would "
            f"train on media wrongly. fastmm supports TRL {edits.SUPPORTED}: pip install 'trl==1.20.*'"
        ) from None
    if chosen is not edits.EDITS:
        older = import_module(seams)
        import_module("fastmm.patches.compat.kbit").leave_adapters_trainable()
        for name, seam in edits.INHERITED.items():
            _override(getattr(module, CLASS), name, getattr(older, seam))


def _override(owner: type, name: str, seam: Callable[..., Any]) -> None:
    """As `Intercept`, for a method that the class only inherits, and so has no source to edit."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return seam(self, getattr(super(owner, self), name), *args, **kwargs)

    setattr(owner, name, method)
