"""Applying a table of changes to one of TRL's trainers, and what a trainer does where that cannot be done.

A trainer is on fastmm's code if it has the attribute `fastmm`, which is None while it is being built. Any other runs
TRL's own, although its class is patched.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from packaging.version import Version
from transformers import Trainer

from fastmm.data.survey import media_in
from fastmm.patches.rewriter.apply import rewrite_in_place
from fastmm.patches.rewriter.ast_edits import NoMatch
from fastmm.patches.trainer import building, edits, reference
from fastmm.patches.trainer.edits import INIT, SAVING, Table
from fastmm.patches.trainer.recovery.loop import keep_users_readme
from fastmm.utils import patching
from fastmm.utils.logging import warn_once
from fastmm.utils.patching import Function, PatchError

OLDEST_TESTED, NEWEST_TESTED = (0, 20), (1, 21)  # only for messages: the source decides what is edited
_OLDEST, _NEWEST = (".".join(map(str, bound)) for bound in (OLDEST_TESTED, NEWEST_TESTED))
SUPPORTED = f"fastmm supports TRL {_OLDEST} to {_NEWEST}: pip install 'trl>={_OLDEST},<={_NEWEST}.99'"
NEWEST = f"pip install 'trl=={_NEWEST}.*'"
IS_OURS = "hasattr(self, 'fastmm')"


def installed_trl() -> str:
    return f"TRL {sys.modules['trl'].__version__}"


def edit(module: ModuleType, table: Table, source: ModuleType, hooks: Sequence[ModuleType]) -> None:
    """Make the table's edits, which the module `source` defines, or raise `NoMatch` and make none."""
    by_name = SimpleNamespace(**{own.__name__.rpartition(".")[2]: own for own in (building, reference, *hooks)})
    rewrite_in_place(module, table.trainer, table.edits, [edits, source], by_name, IS_OURS)
    if not OLDEST_TESTED <= Version(sys.modules["trl"].__version__).release[:2] <= NEWEST_TESTED:
        warn_once(
            f"{installed_trl()} is outside the releases that fastmm was tested on ({_OLDEST} to {_NEWEST}). "
            "Every edit fits it, so training goes on."
        )


def require_methods(trainer_class: type, table: Table) -> None:
    for method in table.wrapped:
        if not hasattr(trainer_class, method):
            raise NoMatch(f"it could not wrap {table.trainer}.{method}, since there is no such method")


def wrap(module: ModuleType, table: Table, hooks: ModuleType) -> None:
    """Send each wrapped method to its function in `hooks`. Building and saving go there for every trainer."""
    trainer_class = getattr(module, table.trainer)
    for method, reason in table.wrapped.items():
        hook = getattr(hooks, method.strip("_"))
        patching.patch(trainer_class, method, reason, hook if method in (INIT, *SAVING) else partial(_if_ours, hook))
    keep_users_readme(trainer_class)


def _if_ours(hook: Function, trainer: Trainer, own: Function, /, *args: object, **kwargs: object) -> object:
    return hook(trainer, own, *args, **kwargs) if hasattr(trainer, "fastmm") else own(*args, **kwargs)


@contextmanager
def else_stock(module: ModuleType, table: Table) -> Iterator[None]:
    """If the block finds that the table does not fit, leave the trainer as it is for text, and have it refuse media."""
    try:
        yield
    except NoMatch as reason:
        _leave_as_stock(module, table, reason)


def _leave_as_stock(module: ModuleType, table: Table, reason: NoMatch) -> None:
    why = f"fastmm cannot patch the {table.trainer} of {installed_trl()}: {reason}"

    def init(trainer: Trainer, build: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        run_as_stock(inspect.signature(build).bind(*args, **kwargs).arguments, why, NEWEST)
        build(*args, **kwargs)

    trainer_class = getattr(module, table.trainer)
    patching.patch(trainer_class, INIT, "Refuse media, since the edits do not fit this release.", init)


def run_as_stock(given: dict[str, Any], why: str, remedy: str) -> None:
    """Say that a trainer with these arguments runs as stock TRL, or raise `PatchError` if they need more than that."""
    needs = [f"rows with {kind}" for name in ("train_dataset", "eval_dataset") for kind in media_in(given.get(name))]
    needs += [name for name in ("teacher_hint", "dynamic_sample") if getattr(given.get("args"), name, None)]
    if needs:
        raise PatchError(f"{why}. So it runs only on text, and cannot take {needs[0]}. To train on that: {remedy}")
    warn_once(f"{why}. It runs as stock TRL.")
