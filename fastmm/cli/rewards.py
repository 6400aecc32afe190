"""The `--reward` flag of several commands."""

import ast
import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

from fastmm.utils.errors import users_code

Reward = Callable[..., object]
HELP = "a factory of fastmm.rewards, such as exact_match or 'number(tolerance=0.05)', or FILE.py:FUNCTION"


def reward_named(name: str) -> Reward:
    """Return the reward that a factory makes, or a function of the user's."""
    from fastmm import rewards

    factory = name.partition("(")[0].strip()
    if factory in rewards.__all__:
        return _made(getattr(rewards, factory), name if "(" in name else f"{name}()")
    source, _, function = name.rpartition(":")
    if not source:
        raise ValueError(
            f"There is no reward {name!r}. Name one of {', '.join(rewards.__all__)}, or write a function of your own "
            "as MODULE:FUNCTION, such as rewards.py:accuracy."
        )
    reward = getattr(_imported(source), function, None)  # a lazy module, such as TRL's, has it only when asked
    if not callable(reward):
        raise ValueError(f"{source} has no function {function!r}")
    return reward


def _imported(source: str) -> ModuleType:
    """Import a file or a module. It may import from the working folder, and a file from its own folder too."""
    sys.path.insert(0, os.getcwd())
    try:
        if not source.endswith(".py"):
            with users_code(f"the import of {source}"):
                return importlib.import_module(source)
        file = Path(source).expanduser().resolve()
        text = file.read_bytes()
        with users_code(f"the import of {source}"):
            return _module_of(file, text)
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"{source} cannot be imported from {os.getcwd()}: {error}") from None


@cache
def _module_of(file: Path, text: bytes) -> ModuleType:
    """Run a file once, however many of its functions are named, so that they share its clients and its models."""
    sys.path.insert(0, str(file.parent))
    name = file.stem
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = ModuleType(name)  # where pickle and dataclasses look for it
    module.__file__ = str(file)
    exec(compile(text, file, "exec"), vars(module))
    return module


def _made(factory: Callable[..., Reward], call: str) -> Reward:
    """The arguments are read as literals, and nothing in them is run."""
    try:
        node = ast.parse(call, mode="eval").body
        if not isinstance(node, ast.Call):
            raise SyntaxError("it is not one call")
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        return factory(*map(ast.literal_eval, node.args), **options)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The reward {call} cannot be made: {error}. Write it as in \"number(column='count')\"."
        ) from None
