"""The registry of fastmm's process-wide changes to other libraries, which `fastmm doctor` lists.

`patch` wraps a function or a method, `put` sets an attribute or a dict's entry, and `change` records anything else.
Each may be called again without effect. While patching is off a change is only recorded, and `apply_all` makes it.
"""

import inspect
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal

from fastmm.utils.logging import logger

Function = Callable[..., Any]
Undo = Callable[[], None]
Status = Literal["applied", "off", "on demand", "not needed", "MISSING"]

_LIBRARIES = ("transformers", "peft", "trl")  # searched for the copies that `from module import name` has made
_ABSENT = object()


class PatchError(RuntimeError):
    """A patch that the work needs does not fit the installed library, or is switched off."""


@dataclass
class Change:
    """One entry of the registry."""

    target: str
    reason: str
    status: Status
    make: Callable[[], Undo] | None = None
    undo: Undo | None = None

    def apply(self) -> None:
        if self.make is not None and self.undo is None:
            self.undo, self.status = self.make(), "applied"

    def revert(self) -> None:
        if self.undo is not None:
            self.undo()
            self.undo, self.status = None, "off"


_changes: dict[Hashable, Change] = {}  # in the order in which they were made
_is_on = os.environ.get("FASTMM_PATCH", "1").strip().lower() not in ("0", "false", "no", "off")


def patch(owner: Any, name: str, reason: str, hook: Function, *, optional: bool = False) -> None:
    """Send the calls of a module's function to `hook(function, ...)`, or a class's method to `hook(self, method, ...)`.

    The method is bound, and may be inherited. A missing target gets one warning, unless it is `optional`, which means
    that a release without it does not need the patch.
    """
    target = f"{_name_of(owner)}.{name}"
    if not hasattr(owner, name):
        skip(target, reason, problem=None if optional else "the installed release does not have it")
        return
    key = (owner, inspect.unwrap(getattr(owner, name)), reason)  # a reloaded module has new functions
    change(target, reason, partial(_wrap, owner, name, hook), key)


def put(owner: Any, name: Any, reason: str, value: object, *, label: str | None = None) -> None:
    """Add or replace an attribute, a function's `__code__`, or an entry of a dict, which `label` then names."""
    key = (id(owner), name, reason)
    if key in _changes:
        _changes.pop(key).revert()
    target = f"{label}[{name!r}]" if isinstance(owner, dict) else f"{_name_of(owner)}.{name}"
    change(target, reason, partial(_replace, owner, name, value), key)


def change(target: str, reason: str, make: Callable[[], Undo], key: Hashable = None) -> None:
    """Record a change of any kind. `make` makes it, and returns the function that undoes it."""
    recorded = _changes.setdefault(key or (target, reason), Change(target, reason, "off", make))
    if _is_on:
        recorded.apply()


def skip(target: str, reason: str, problem: str | None = None) -> None:
    """Record a patch that the installed release does not need or, given a `problem`, that could not be made."""
    if problem is not None and _is_on and (target, reason) not in _changes:
        logger.warning(f"{target} could not be patched: {problem}. The patch's purpose: {reason}")
    _changes[target, reason] = Change(target, reason, "not needed" if problem is None else "MISSING")


def on_demand(target: str, reason: str) -> str:
    """Declare a patch that waits for a model to be loaded, so that it is listed before then. Return its `reason`."""
    _changes["on demand", target, reason] = Change(target, reason, "on demand")
    return reason


@contextmanager
def temporarily(owner: Any, name: Any, value: object) -> Iterator[None]:
    """`put` for one block of fastmm's own work. Nothing outlasts the block, so it is not recorded or switched off."""
    undo = _replace(owner, name, value)
    try:
        yield
    finally:
        undo()


def changes() -> list[Change]:
    return list(_changes.values())


def is_applied(owner: Any, name: str) -> bool:
    """Whether `patch` or `put` has changed this attribute, and the change is in effect."""
    target = f"{_name_of(owner)}.{name}"
    return any(recorded.target == target and recorded.status == "applied" for recorded in changes())


def is_on() -> bool:
    return _is_on


def require_patches(work: str) -> None:
    """Raise `PatchError` if patching is off. `work` names what cannot go on without it."""
    if not _is_on:
        raise PatchError(
            f"{work} needs fastmm's patches, which FASTMM_PATCH=0 or fastmm.unpatch() has switched off. "
            "Unset FASTMM_PATCH, or call fastmm.patch()."
        )


def apply_all() -> None:
    """Switch patching on, and make every recorded change."""
    global _is_on
    _is_on = True
    for recorded in changes():
        recorded.apply()


def revert_all() -> None:
    """Switch patching off, and undo every change, the latest first."""
    global _is_on
    _is_on = False
    for recorded in reversed(changes()):
        recorded.revert()


def _wrap(owner: Any, name: str, hook: Function) -> Undo:
    """Install the wrapper. Once undone it only forwards, because other code may have kept it or wrapped it in turn."""
    original = getattr(owner, name)
    is_inherited = name not in vars(owner)
    is_undone = False

    def function(*args: object, **kwargs: object) -> object:
        return original(*args, **kwargs) if is_undone else hook(original, *args, **kwargs)

    def method(self: Any, /, *args: object, **kwargs: object) -> object:
        bound = getattr(super(owner, self), name) if is_inherited else original.__get__(self)
        return bound(*args, **kwargs) if is_undone else hook(self, bound, *args, **kwargs)

    wrapper = wraps(original)(method if isinstance(owner, type) else function)
    restore = _replace(owner, name, wrapper)
    if inspect.ismodule(owner) and getattr(original, "__module__", None) == owner.__name__:
        _replace_copies(name, original, wrapper)

    def undo() -> None:
        nonlocal is_undone
        is_undone = True
        restore()
        if inspect.ismodule(owner):
            _replace_copies(name, wrapper, original)

    return undo


def _replace_copies(name: str, old: Function, new: Function) -> None:
    for module_name, module in list(sys.modules.items()):
        # `getattr` would make a lazy module import things.
        if module is not None and module_name.partition(".")[0] in _LIBRARIES and vars(module).get(name) is old:
            vars(module)[name] = new


def _replace(owner: Any, name: Any, value: object) -> Undo:
    before = _read(owner, name)
    _write(owner, name, value)

    def undo() -> None:
        if _read(owner, name) is value:  # otherwise other code has replaced it since, and that change stays
            _write(owner, name, before)

    return undo


def _read(owner: Any, name: Any) -> object:
    """The owner's own value. An inherited one counts as absent."""
    if name == "__code__":
        return owner.__code__
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)


def _write(owner: Any, name: Any, value: object) -> None:
    if isinstance(owner, dict) and value is _ABSENT:
        del owner[name]
    elif isinstance(owner, dict):
        owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _name_of(owner: Any) -> str:
    if inspect.ismodule(owner):
        return owner.__name__
    return f"{owner.__module__}.{owner.__qualname__}"
