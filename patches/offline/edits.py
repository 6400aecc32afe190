"""The table of fastmm's changes to TRL's trainers of given completions.

Their losses ask the model for log-probs, with `fused_lm_head=True`, and the engine answers those calls. Releases whose
losses need the logits do not fit.
"""

from fastmm.patches.rewriter.ast_edits import Edit, Intercept
from fastmm.patches.rewriter.matchers import call_of, call_with
from fastmm.patches.trainer.edits import (
    INIT,
    LOADING_THE_MODEL,
    MAKING_THE_REFERENCE,
    RESUMING,
    SAVING,
    Table,
    leaving_checkpointing_on,
)

LOSS = "_compute_loss"
PRECOMPUTE = "compute_ref_log_probs"
KL = "_compute_kl_logps"

_WRAPPED = {
    INIT: "Accept older arguments and lists of rows, read rows with media, and attach the engine.",
    **SAVING,
    **RESUMING,
    "_get_dataloader": "Decode each row's media in the background.",
    "get_batch_samples": "Turn a step's rows into prompts, and find what they share.",
    "_prepare_inputs": "Turn an evaluation's rows into prompts.",
    "training_step": "Time the backward pass.",
    "compute_loss": "Score a micro-batch through the engine.",
}
_WRAPPED_WITH_A_REFERENCE = {
    **_WRAPPED,
    "_prepare_dataset": "Leave rows with media to fastmm's collator.",
    "_precompute_ref_logps": "Attach the engine before the reference is scored.",
    PRECOMPUTE: "Score the reference through the engine.",
}


def _answering(name: str) -> Edit:
    hook = Intercept(call_with("fused_lm_head"), "_fastmm.hooks.forward(self.fastmm)")
    return Edit("take log-probs from the engine", name, hook)


def _with_a_reference(name: str) -> tuple[Edit, ...]:
    hook = Intercept(call_of("use_adapter"), "_fastmm.hooks.use_reference(self.fastmm)")
    return _answering(name), Edit("compare with the starting adapter", name, hook), leaving_checkpointing_on(name)


_PREFERENCES = (*LOADING_THE_MODEL, *MAKING_THE_REFERENCE, *_with_a_reference(LOSS), *_with_a_reference(PRECOMPUTE))

SFT = Table("SFTTrainer", _WRAPPED, (*LOADING_THE_MODEL, _answering("compute_loss")))
DPO = Table("DPOTrainer", _WRAPPED_WITH_A_REFERENCE, _PREFERENCES)
KTO = Table("KTOTrainer", _WRAPPED_WITH_A_REFERENCE, (*_PREFERENCES, _answering(KL)))
