"""Putting the rewritten methods into `GRPOTrainer`: in place, and all or none.

Only each function's code object changes. The class, its decorators and its closures stay, so earlier imports,
subclasses, `super()` and pickles all keep working.
"""

import inspect
import sys
from importlib import import_module
from types import CodeType, ModuleType

from fastmm.patches import edits, rewrite
from fastmm.patches.cache import cached_source
from fastmm.patches.rewrite import OURS, NoMatch, PatchError

CLASS = "GRPOTrainer"


def patch(module: ModuleType) -> None:
    source = inspect.getsource(module)
    ingredients = [source, inspect.getsource(edits), inspect.getsource(rewrite)]
    try:
        name, text = cached_source("grpo_trainer", ingredients, lambda: rewrite.rewrite(source, CLASS, edits.EDITS))
        (body,) = _code_within(compile(text, name, "exec"))
        methods = vars(getattr(module, CLASS))
        swaps = [(inspect.unwrap(methods[code.co_name]), code) for code in _code_within(body)]
        for function, code in swaps:
            if function.__globals__ is not vars(module) or function.__code__.co_freevars != code.co_freevars:
                raise NoMatch(f"{function.__module__} has already replaced {CLASS}.{code.co_name}")
    except NoMatch as reason:
        raise PatchError(
            f"fastmm cannot patch TRL {sys.modules['trl'].__version__}: {reason}. TRL was left as it is, and would "
            f"train on media wrongly. fastmm supports TRL {edits.SUPPORTED}: pip install 'trl=={edits.SUPPORTED}.*'"
        ) from None

    setattr(module, OURS, import_module("fastmm.patches.seams"))
    for function, code in swaps:
        function.__code__ = code


def _code_within(code: CodeType) -> list[CodeType]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [found for found in inner if not found.co_name.startswith(("<", "__annotate"))]
