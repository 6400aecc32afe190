"""Putting rewritten methods into a class: in place, and all or none.

Only each function's code object changes. The class, its decorators and its closures stay, so earlier imports,
subclasses, `super()` and pickles all keep working.
"""

import hashlib
import inspect
import linecache
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType

from fastmm.patches.rewriter import ast_edits, matchers
from fastmm.patches.rewriter.ast_edits import HOOKS, Edit, NoMatch
from fastmm.utils import patching
from fastmm.utils.files import cache_path, write_to_cache


def rewrite_in_place(
    module: ModuleType,
    class_name: str,
    edits: Sequence[Edit],
    tables: Sequence[ModuleType],
    hooks: object,
    only_if: str | None = None,
) -> None:
    """Make `edits`, which `tables` define, and let them call `hooks`. On `NoMatch`, nothing has changed."""
    source = inspect.getsource(module)
    ingredients = [source, class_name, str(only_if), *map(inspect.getsource, (*tables, ast_edits, matchers))]
    stem = module.__name__.rpartition(".")[2]
    file_name, text = cached_source(stem, ingredients, partial(ast_edits.rewrite, source, class_name, edits, only_if))
    (class_body,) = _functions_within(compile(text, file_name, "exec", optimize=0))

    methods = vars(getattr(module, class_name))
    swaps = []
    for code in _functions_within(class_body):
        function = inspect.unwrap(methods[code.co_name])
        if function.__globals__ is not vars(module) or function.__code__.co_freevars != code.co_freevars:
            raise NoMatch(f"{function.__module__} has already replaced {class_name}.{code.co_name}")
        swaps.append((function, code))

    patching.put(module, HOOKS, "Let the edited methods reach fastmm's hooks.", hooks)
    for function, code in swaps:
        patching.put(function, "__code__", code.co_consts[0], code)  # the first constant is the docstring


def cached_source(stem: str, ingredients: list[str], make: Callable[[], str]) -> tuple[str, str]:
    """Return the file name and the text of rewritten source. `make` is called unless an intact, current file is there.

    The file lets tracebacks and debuggers show the source. It may be deleted at any time.
    """
    key = _digest(sys.version, *ingredients)
    path = cache_path(f"{stem}_{key[:16]}.py")
    with suppress(OSError, UnicodeDecodeError):
        text = path.read_text(encoding="utf-8")
        if text == _sealed(key, text.partition("\n")[2]):
            return str(path), text

    text = _sealed(key, make())
    if not write_to_cache(path, text):
        name = f"<fastmm>/{path.name}"
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        return name, text
    return str(path), text


def _sealed(key: str, body: str) -> str:
    return f"# Rewritten by fastmm from the installed source. Edits are undone. Seal: {_digest(key, body)}\n{body}"


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _functions_within(code: CodeType) -> list[CodeType]:
    """The code of the functions and classes that `code` defines, without that of lambdas and annotations."""
    found = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and not constant.co_name.startswith(("<", "__annotate")):
            found.append(constant)
    return found
