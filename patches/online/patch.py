"""Applying the table in `edits` to the installed `GRPOTrainer`, `RLOOTrainer` and `DistillationTrainer`."""

from types import ModuleType

from fastmm.patches.online import (
    distillation,
    edits,
    hooks,
    logs,
    padded_batches,
    prompt_lookup,
    rewards,
    rloo,
    scoring,
    setup,
    speech,
    tools,
)
from fastmm.patches.online.scoring_method import carrier_of
from fastmm.patches.rewriter.ast_edits import NoMatch
from fastmm.patches.trainer import tables
from fastmm.patches.trainer.edits import Table
from fastmm.utils.patching import PatchError

HOOKS = (hooks, setup, prompt_lookup, padded_batches, tools, speech, rewards, scoring, logs, rloo, distillation)


def patch_grpo(module: ModuleType) -> None:
    """Make every change that this release of TRL needs, or raise `PatchError` and make none. Safe to call again."""
    try:
        _patch(module, edits.GRPO)
    except NoMatch as reason:
        raise PatchError(
            f"fastmm cannot patch {tables.installed_trl()}: {reason}. GRPOTrainer was left as it is. {tables.SUPPORTED}"
        ) from None


def patch_rloo(module: ModuleType) -> None:
    with tables.else_stock(module, edits.RLOO):
        _patch(module, edits.RLOO)


def patch_distillation(module: ModuleType) -> None:
    with tables.else_stock(module, edits.DISTILLATION):
        _patch(module, edits.DISTILLATION)


def _patch(module: ModuleType, table: Table) -> None:
    check_wrappable(getattr(module, table.trainer), table)
    tables.edit(module, table, edits, HOOKS)
    tables.wrap(module, table, hooks)


def check_wrappable(trainer_class: type, table: Table) -> None:
    """Raise `NoMatch` unless the class has each method to wrap, and a parameter that can carry the samples."""
    tables.require_methods(trainer_class, table)
    if edits.LOGPROBS in table.wrapped:
        carrier_of(trainer_class)
