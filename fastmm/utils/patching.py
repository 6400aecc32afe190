"""Replacing a library's function in every module that has already imported it by name."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_LIBRARIES = ("transformers", "peft", "trl")


def wrap_everywhere(home: ModuleType | None, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace the function `home.name` with `wrap(function)`, unless it is missing or has been replaced already.

    `from home import name` copies the reference, so the copies in transformers, PEFT and TRL are replaced too.
    """
    original = getattr(home, name, None)
    if original is None or hasattr(original, "fastmm_wrapped"):
        return
    replacement = wrap(original)
    vars(replacement)["fastmm_wrapped"] = True
    for module_name, module in list(sys.modules.items()):
        if module is None or module_name.partition(".")[0] not in _LIBRARIES:
            continue
        namespace = vars(module)  # `getattr` would make a lazy module import things
        if namespace.get(name) is original:
            namespace[name] = replacement
