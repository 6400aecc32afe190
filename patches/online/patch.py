"""Making the edits in the installed `GRPOTrainer`, and reporting on them."""

import inspect
import sys
from importlib import import_module
from types import ModuleType

from packaging.version import Version

from fastmm.patches import online
from fastmm.patches.online import edits
from fastmm.patches.rewriter import apply
from fastmm.patches.rewriter.ast_edits import NoMatch, triggered
from fastmm.patches.trainer.recovery.loop import keep_users_readme
from fastmm.utils.logging import warn_once
from fastmm.utils.patching import PatchError

CLASS = "GRPOTrainer"
HOOK_MODULES = (
    *("setup", "hooks", "prompt_lookup", "padded_batches", "tools"),
    *("speech", "reference", "rewards", "scoring", "microbatches"),
)
OLDEST_TESTED, NEWEST_TESTED = (0, 20), (1, 20)  # for messages alone: the source decides what is edited


def patch(module: ModuleType) -> None:
    """Make every edit that this release of TRL needs, or none. Safe to call again."""
    release = sys.modules["trl"].__version__
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_TESTED, NEWEST_TESTED))
    for name in HOOK_MODULES:  # the edited code finds them as attributes of the package
        import_module(f"{online.__name__}.{name}")
    try:
        apply.rewrite_in_place(module, CLASS, edits.EDITS, edits, online)
    except NoMatch as reason:
        raise PatchError(
            f"fastmm cannot patch TRL {release}: {reason}. TRL was left as it is, and would train on media wrongly. "
            f"fastmm supports TRL {oldest} to {newest}: pip install 'trl>={oldest},<={newest}.99'"
        ) from None
    hooks = import_module(f"{online.__name__}.hooks")
    for method in edits.WRAPPED:
        apply.wrap_method(getattr(module, CLASS), method, getattr(hooks, method.lstrip("_")))
    keep_users_readme(getattr(module, CLASS))
    if not OLDEST_TESTED <= Version(release).release[:2] <= NEWEST_TESTED:
        warn_once(
            f"TRL {release} is outside the releases that fastmm was tested on ({oldest} to {newest}). "
            "Every edit fits it, so training goes on."
        )


def applied_edits() -> tuple[str, dict[str, bool]]:
    """The file that holds the rewritten source, and whether each change that this TRL needs is in effect."""
    module = import_module("trl.trainer.grpo_trainer")
    trainer = getattr(module, CLASS)
    applied = {}
    for edit in triggered(inspect.getsource(module), CLASS, edits.EDITS):
        applied[f"{edit.name} ({edit.method})"] = apply.is_rewritten(module, CLASS, edit.method)
    for method in edits.WRAPPED:
        applied[f"wrap the method ({method})"] = apply.is_wrapped(trainer, method)
    applied["fastmm's settings (GRPOConfig)"] = hasattr(module.GRPOConfig, "use_vision")
    return apply.source_file(trainer, edits.ROLLOUT), applied
