"""Putting rewritten methods into a class: in place, and all or none.

Only each function's code object changes. The class, its decorators and its closures stay, so earlier imports,
subclasses, `super()` and pickles all keep working.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import CodeType, ModuleType

from fastmm.patches.rewriter import ast_edits, matchers
from fastmm.patches.rewriter.ast_edits import HOOKS, Edit, NoMatch
from fastmm.patches.rewriter.cache import cached_source


def rewrite_in_place(
    module: ModuleType, class_name: str, edits: Sequence[Edit], table: ModuleType, hooks: object
) -> None:
    """Make `edits`, which the module `table` defines, and let them call `hooks`. On `NoMatch`, nothing has changed."""
    source = inspect.getsource(module)
    ingredients = [source, class_name, *map(inspect.getsource, (table, ast_edits, matchers))]
    stem = module.__name__.rpartition(".")[2]
    file_name, text = cached_source(stem, ingredients, partial(ast_edits.rewrite, source, class_name, edits))
    (class_body,) = _functions_within(compile(text, file_name, "exec"))

    methods = vars(getattr(module, class_name))
    swaps = []
    for code in _functions_within(class_body):
        function = inspect.unwrap(methods[code.co_name])
        if function.__globals__ is not vars(module) or function.__code__.co_freevars != code.co_freevars:
            raise NoMatch(f"{function.__module__} has already replaced {class_name}.{code.co_name}")
        swaps.append((function, code))

    setattr(module, HOOKS, hooks)
    for function, code in swaps:
        function.__code__ = code


def is_rewritten(module: ModuleType, class_name: str, method: str) -> bool:
    """Whether the method now runs code from somewhere other than its module's own file."""
    return source_file(getattr(module, class_name), method) != module.__file__


def source_file(owner: type, method: str) -> str:
    return inspect.unwrap(vars(owner)[method]).__code__.co_filename


def wrap_method(owner: type, name: str, hook: Callable[..., object]) -> None:
    """Turn `self.name(...)` into `hook(self, method, ...)`, whether the class defines the method or inherits it."""
    if is_wrapped(owner, name):
        return
    own = vars(owner).get(name)

    def wrapper(self: object, *args: object, **kwargs: object) -> object:
        if own is None:
            return hook(self, getattr(super(owner, self), name), *args, **kwargs)
        return hook(self, partial(own, self), *args, **kwargs)

    update_wrapper(wrapper, getattr(owner, name))
    vars(wrapper)["fastmm_hook"] = hook
    setattr(owner, name, wrapper)


def is_wrapped(owner: type, name: str) -> bool:
    return hasattr(vars(owner).get(name), "fastmm_hook")


def _functions_within(code: CodeType) -> list[CodeType]:
    """The code of the functions and classes that `code` defines, without that of lambdas and annotations."""
    found = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and not constant.co_name.startswith(("<", "__annotate")):
            found.append(constant)
    return found
