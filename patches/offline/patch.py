"""Applying the table in `edits` to the installed `SFTTrainer`, `DPOTrainer` and `KTOTrainer`."""

from contextlib import suppress
from types import ModuleType

from fastmm.patches.offline import edits, hooks, learning_rates, token_weights
from fastmm.patches.rewriter.ast_edits import NoMatch
from fastmm.patches.trainer import dealing, tables
from fastmm.patches.trainer.edits import Table
from fastmm.patches.upstream.peft import patch_kbit_preparation
from fastmm.utils import patching


def patch_sft(module: ModuleType) -> None:
    """Where the edits do not fit, fastmm still reads the rows, and TRL's own forward runs on padded batches."""
    trainer = module.SFTTrainer
    with suppress(NoMatch):
        tables.edit(module, edits.SFT, edits, [hooks])
    tables.wrap(module, edits.SFT, hooks)
    reason = "Give embedding_learning_rate and loraplus_lr_ratio their own parameter groups."
    patching.patch(trainer, "create_optimizer", reason, learning_rates.create_optimizer)
    reason = "Make a step's loss the mean over all its tokens, however they are split into micro-batches."
    patching.patch(trainer, "get_batch_samples", reason, token_weights.get_batch_samples)
    patching.patch(trainer, "compute_loss", reason, token_weights.compute_loss)
    patch_kbit_preparation(module)
    dealing.patch_evaluation(trainer)


def patch_dpo(module: ModuleType) -> None:
    _patch(module, edits.DPO)


def patch_kto(module: ModuleType) -> None:
    _patch(module, edits.KTO)


def _patch(module: ModuleType, table: Table) -> None:
    with tables.else_stock(module, table):
        tables.require_methods(getattr(module, table.trainer), table)
        tables.edit(module, table, edits, [hooks])
        tables.wrap(module, table, hooks)
        dealing.patch_evaluation(getattr(module, table.trainer))
