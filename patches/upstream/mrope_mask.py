"""transformers 4.53 reads a 4D attention mask as additive floats when it works out M-RoPE positions.

SDPA with a static cache makes a boolean one, which ends in "torch.finfo() requires a floating point input type". The
fault is gone by transformers 4.57.
"""

import ast
import inspect
import sys
from types import ModuleType

import torch
from torch import Tensor

from fastmm.patches.rewriter.apply import rewrite_in_place
from fastmm.patches.rewriter.ast_edits import Edit, NoMatch, Prepend, Replace
from fastmm.patches.rewriter.matchers import assigns, calls, statement
from fastmm.utils.patching import is_applied, skip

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

_REASON = "Let the M-RoPE positions be worked out from a boolean attention mask."

Mask = Tensor | dict[str, "Mask"] | None  # a dict holds one for each kind of layer


def patch(module: ModuleType) -> None:
    this_module = sys.modules[__name__]
    for name, model in list(vars(module).items()):
        if not isinstance(model, type) or not {"forward", "get_rope_index"} <= vars(model).keys():
            continue
        forward = inspect.unwrap(vars(model)["forward"])
        if is_applied(forward, "__code__"):
            continue
        source = inspect.getsource(forward)
        target = f"{module.__name__}.{name}.forward"
        if "finfo" not in source or "is_floating_point" in source:
            skip(target, _REASON)
            continue
        try:
            rewrite_in_place(module, name, EDITS, [this_module], this_module)
        except NoMatch as problem:
            skip(target, _REASON, str(problem))


def usable(mask: Mask) -> Mask:
    """The mask, with a 4D one of integers made boolean."""
    if isinstance(mask, dict):
        return {kind: usable(inner) for kind, inner in mask.items()}
    if isinstance(mask, Tensor) and mask.ndim == 4 and not mask.is_floating_point():
        return mask.bool()
    return mask


def padding(diagonal: Tensor) -> Tensor:
    """1.0 for each token that does not see itself."""
    if diagonal.is_floating_point():
        return diagonal / torch.finfo(diagonal.dtype).min
    return (~diagonal).float()
