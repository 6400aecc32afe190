"""The form of a table of changes to one of TRL's trainers, and the entries that several tables have.

In the edited code, `_fastmm` holds the modules of hooks, and `self.fastmm` is fastmm's state for the trainer.
"""

import ast
from collections.abc import Mapping
from dataclasses import dataclass

from fastmm.patches.rewriter.ast_edits import Before, Edit, Intercept, Replace
from fastmm.patches.rewriter.matchers import call_of, calls, mentions, method, reads, statement

INIT = "__init__"


@dataclass(frozen=True)
class Table:
    """fastmm's changes to one trainer, for all releases of TRL."""

    trainer: str  # the class's name
    wrapped: Mapping[str, str]  # each method, and the reason. Its hook has its name, without the outer underscores
    edits: tuple[Edit, ...]


def _adds_a_reference_adapter(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    return calls("is_peft_model")(node.test) and any(map(calls("add_adapter"), node.body))


def leaving_checkpointing_on(name: str) -> Edit:
    switch = "disable_gradient_checkpointing"
    hook = Intercept(call_of(switch), "_fastmm.reference.leave_checkpointing_on()")
    return Edit("leave checkpointing on", name, hook, when=method(name, calls(switch)))


SAVING = {
    "train": "Save the finished steps, whatever ends the run.",
    "_save_checkpoint": "Write each checkpoint whole or not at all.",
}
RESUMING = {
    "_save_optimizer_and_scheduler": "Store the reference in each checkpoint.",
    "_load_from_checkpoint": "Restore the reference and the input settings.",
}

LOADING_THE_MODEL = (
    Edit(
        "load an Omni model's thinker",
        INIT,
        Intercept(call_of("create_model_from_path"), "_fastmm.building.load_model()"),
        when=calls("create_model_from_path"),
    ),
    Edit(
        "keep the adapter's precision",
        INIT,
        Replace(statement(ast.If, mentions("requires_grad"), mentions("bfloat16")), ""),
        when=method(INIT, mentions("bfloat16")),
    ),
    Edit(
        "fit the precision to the model and the GPU",
        INIT,
        Before(statement(ast.Expr, calls("__init__")), "_fastmm.building.fit_precision(args, model)"),
    ),
)

MAKING_THE_REFERENCE = (
    Edit(
        "copy the reference model from the policy",
        INIT,
        Replace(
            statement(ast.Assign, mentions("ref_model"), reads("model_init_kwargs", "ref_model_init_kwargs")),
            "self.ref_model = _fastmm.building.frozen_copy(model)",
        ),
    ),
    Edit("leave out the reference adapter", INIT, Replace(_adds_a_reference_adapter, ""), when=calls("add_adapter")),
)
