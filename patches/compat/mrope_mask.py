"""transformers 4.53 reads a 4D attention mask as additive floats when it works out M-RoPE positions.

SDPA with a static cache makes a boolean one, which ends in "torch.finfo() requires a floating point input type".
"""

import ast
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastmm.notices import warn_once
from fastmm.patches.rewriter.apply import rewrite_in_place
from fastmm.patches.rewriter.ast_edits import Edit, NoMatch, Prepend, Replace, assigns, calls, statement
from fastmm.stack import V5

EDITS = (
    Edit("let attention take an integer mask", "forward", Prepend("attention_mask = _fastmm.usable(attention_mask)")),
    Edit(
        "read padding from any mask",
        "forward",
        Replace(
            statement(ast.Assign, assigns("attention_mask_tensor"), calls("finfo")),
            "attention_mask_tensor = _fastmm.padding(attention_mask_tensor)",
        ),
    ),
)


def patch(module: ModuleType) -> None:
    for name, model in () if V5 else list(vars(module).items()):
        if not isinstance(model, type) or not {"forward", "get_rope_index"} <= vars(model).keys():
            continue
        source = inspect.getsource(model.forward)  # type: ignore[attr-defined]
        if "finfo" in source and "is_floating_point" not in source:
            try:
                rewrite_in_place(module, name, EDITS, sys.modules[__name__], __name__)
            except NoMatch as reason:
                warn_once(f"{name} may fail on a boolean attention mask, and could not be patched: {reason}.")


def usable(mask: Any) -> Any:
    if isinstance(mask, dict):
        return {kind: usable(inner) for kind, inner in mask.items()}
    return mask.bool() if isinstance(mask, Tensor) and mask.ndim == 4 and not mask.is_floating_point() else mask


def padding(diagonal: Tensor) -> Tensor:
    """1.0 for each token that does not see itself."""
    return diagonal / torch.finfo(diagonal.dtype).min if diagonal.is_floating_point() else (~diagonal).float()
