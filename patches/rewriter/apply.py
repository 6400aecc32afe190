"""Putting rewritten methods into a class: in place, and all or none.

Only each function's code object changes. The class, its decorators and its closures stay, so earlier imports,
subclasses, `super()` and pickles all keep working.
"""

import inspect
from collections.abc import Sequence
from importlib import import_module
from types import CodeType, ModuleType

from fastmm.patches.rewriter import ast_edits
from fastmm.patches.rewriter.ast_edits import OURS, Edit, NoMatch
from fastmm.patches.rewriter.cache import cached_source


def rewrite_in_place(module: ModuleType, class_name: str, edits: Sequence[Edit], home: ModuleType, seams: str) -> None:
    """`home` defines the edits, and `seams` names the module that they call. On `NoMatch`, nothing has changed."""
    source = inspect.getsource(module)
    ingredients = [source, inspect.getsource(home), inspect.getsource(ast_edits)]
    stem = module.__name__.rpartition(".")[2]
    name, text = cached_source(stem, ingredients, lambda: ast_edits.rewrite(source, class_name, edits))
    (body,) = _code_within(compile(text, name, "exec"))
    methods = vars(getattr(module, class_name))
    swaps = [(inspect.unwrap(methods[code.co_name]), code) for code in _code_within(body)]
    for function, code in swaps:
        if function.__globals__ is not vars(module) or function.__code__.co_freevars != code.co_freevars:
            raise NoMatch(f"{function.__module__} has already replaced {class_name}.{code.co_name}")

    setattr(module, OURS, import_module(seams))
    for function, code in swaps:
        function.__code__ = code


def _code_within(code: CodeType) -> list[CodeType]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [found for found in inner if not found.co_name.startswith(("<", "__annotate"))]
