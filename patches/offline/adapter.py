"""`OfflineAdapter`: typed access to a trainer of given completions, which is that of SFT, DPO or KTO."""

import sys
from types import ModuleType

from peft import PeftModel
from transformers import TrainingArguments

from fastmm.patches.offline.edits import KL, LOSS, PRECOMPUTE
from fastmm.patches.rewriter.ast_edits import HOOKS
from fastmm.patches.trainer.adapter import TrainerAdapter
from fastmm.patches.trainer.tables import NEWEST, installed_trl
from fastmm.training.types import Statistic

_STATISTICS: dict[str, tuple[Statistic, ...]] = {  # that each trainer logs
    "SFT": ("is_top1",),
    "DPO": ("is_top1", "mean_logits"),
    "KTO": ("mean_logits",),
}


class OfflineAdapter(TrainerAdapter):
    """A view of one such trainer."""

    @property
    def module(self) -> ModuleType:
        """TRL's module of the trainer."""
        return sys.modules[self.stock_class.__module__]

    @property
    def config_class(self) -> type[TrainingArguments]:
        return getattr(self.module, f"{self.method}Config")

    @property
    def collator(self) -> object:
        return self._trainer.data_collator

    @property
    def own_datasets(self) -> list[object]:
        """The datasets that the trainer was built with."""
        held_out = self._trainer.eval_dataset
        return [self.train_dataset, *(held_out.values() if isinstance(held_out, dict) else [held_out])]

    @property
    def is_edited(self) -> bool:
        """Whether the table of edits fits this release."""
        return HOOKS in vars(self.module)

    @property
    def has_reference(self) -> bool:
        return self.method != "SFT" and (isinstance(self.model, PeftModel) or not self.precomputes_reference)

    @property
    def precomputes_reference(self) -> bool:
        return getattr(self._trainer, "precompute_ref_logps", False)

    @property
    def stores_reference_model(self) -> bool:
        return not self._trainer.fastmm_is_given_a_reference or self.args.sync_ref_model

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        """What the loss and the metrics read besides log-probs and entropies."""
        if getattr(self._trainer, "use_weighting", False):
            return *_STATISTICS[self.method], "log_sum_sq_probs"
        return _STATISTICS[self.method]

    @property
    def has_aux_loss(self) -> bool:
        return getattr(self._trainer, "aux_loss_enabled", False)

    def needs_own_forward(self, is_training: bool) -> str | None:
        """The reason, if any, why the loss must call the model itself, on padded batches."""
        if not self.is_edited:
            return f"{installed_trl()} needs the logits of whole batches ({NEWEST})"
        own_step = "training_step" if is_training else "prediction_step"
        for name in ("compute_loss", LOSS, KL, PRECOMPUTE, "_prepare_inputs", own_step):
            if self.overrides(name):
                return f"{type(self._trainer).__name__} has a {name} of its own"
        is_sft = self.method == "SFT"
        settings = {
            "compute_loss_func needs the logits": is_sft and self._trainer.compute_loss_func is not None,
            "label_smoothing_factor needs the logits": is_sft and self._trainer.label_smoother is not None,
            "NEFTune's noise depends on the padded length": is_training and self.args.neftune_noise_alpha,
            "activation_offloading expects one forward for each backward": self.args.activation_offloading,
        }
        return next((reason for reason, is_on in settings.items() if is_on), None)
