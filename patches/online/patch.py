"""Applying the table in `edits` to the installed `GRPOTrainer`."""

import sys
from importlib import import_module
from types import ModuleType

from packaging.version import Version

from fastmm.patches import online
from fastmm.patches.online import edits, hooks
from fastmm.patches.online.adapter import carrier_of
from fastmm.patches.rewriter.apply import rewrite_in_place
from fastmm.patches.rewriter.ast_edits import NoMatch
from fastmm.patches.trainer.recovery.loop import keep_users_readme
from fastmm.utils import patching
from fastmm.utils.logging import warn_once

CLASS = "GRPOTrainer"
HOOK_MODULES = ("setup", "prompt_lookup", "padded_batches", "tools", "speech", "rewards", "scoring", "logs")
OLDEST_TESTED, NEWEST_TESTED = (0, 20), (1, 21)  # only for messages: the source decides what is edited


def patch(module: ModuleType) -> None:
    """Make every change that this release of TRL needs, or raise `PatchError` and make none. Safe to call again."""
    trainer_class = getattr(module, CLASS)
    release = sys.modules["trl"].__version__
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_TESTED, NEWEST_TESTED))
    for name in HOOK_MODULES:  # the edited code finds them as attributes of the package
        import_module(f"{online.__name__}.{name}")
    try:
        check_wrappable(trainer_class)
        rewrite_in_place(module, CLASS, edits.EDITS, edits, online)
    except NoMatch as reason:
        raise patching.PatchError(
            f"fastmm cannot patch TRL {release}: {reason}. {CLASS} was left as it is. "
            f"fastmm supports TRL {oldest} to {newest}: pip install 'trl>={oldest},<={newest}.99'"
        ) from None
    for method, purpose in edits.WRAPPED.items():
        patching.patch(trainer_class, method, purpose, getattr(hooks, method.strip("_")))
    keep_users_readme(trainer_class)
    if not OLDEST_TESTED <= Version(release).release[:2] <= NEWEST_TESTED:
        warn_once(
            f"TRL {release} is outside the releases that fastmm was tested on ({oldest} to {newest}). "
            "Every edit fits it, so training goes on."
        )


def check_wrappable(trainer_class: type) -> None:
    """Raise `NoMatch` unless the class has each method to wrap, and a parameter that can carry the samples."""
    for method in edits.WRAPPED:
        if not hasattr(trainer_class, method):
            raise NoMatch(f"it could not wrap {CLASS}.{method}, since there is no such method")
    carrier_of(trainer_class)
