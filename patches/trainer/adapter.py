"""`TrainerAdapter`: typed access to any of TRL's trainers, which hides the differences between its releases.

A feature that a trainer or a release lacks reads as switched off. Values are read when they are needed, since users
change a trainer after they have built it.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase, Trainer

from fastmm.utils.hf_compat import Processor, checkpointing_field, tokenizer_of

Batch = dict[str, Any]  # a dataset's row, or TRL's tensors and lists with an entry for each row

_METHODS = ("GRPO", "RLOO", "Distillation", "SFT", "DPO", "KTO")


class TrainerAdapter:
    """A view of one trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @cached_property
    def stock_class(self) -> type[Trainer]:
        """The class among the trainer's ancestors that fastmm has patched."""
        names = [f"{method}Trainer" for method in _METHODS]
        return [owner for owner in type(self._trainer).__mro__ if owner.__name__ in names][-1]

    @property
    def method(self) -> str:
        """The training method's name, such as "GRPO"."""
        return self.stock_class.__name__.removesuffix("Trainer")

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass, or an attribute of the trainer itself, stands in for any of these methods."""
        own, stock = type(self._trainer), self.stock_class
        is_replaced = (getattr(own, name, None) is not getattr(stock, name, None) for name in methods)
        return any(is_replaced) or not vars(self._trainer).keys().isdisjoint(methods)

    # The model and the machine

    @property
    def args(self) -> Any:
        return self._trainer.args

    @property
    def accelerator(self) -> Accelerator:
        return self._trainer.accelerator

    @property
    def model(self) -> nn.Module:
        return self._trainer.model

    @property
    def sharding(self) -> str | None:
        """The technique, "FSDP" or "DeepSpeed", if one splits the weights or the optimizer between processes."""
        if self._trainer.is_deepspeed_enabled:
            return "DeepSpeed"
        return "FSDP" if self._trainer.is_fsdp_enabled else None

    @property
    def other_models(self) -> list[nn.Module]:
        """The models that a step runs besides the policy, without their wrappers."""
        return [] if self.reference_model is None else [self.reference_model]

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.optimizer

    @property
    def processor(self) -> Processor:
        return self._trainer.processing_class

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer_of(self.processor)

    @property
    def checkpoints_gradients(self) -> bool:
        return bool(getattr(self.args, checkpointing_field(self.args)))

    @property
    def train_dataset(self) -> Any:
        return self._trainer.train_dataset

    # The reference

    @property
    def has_reference(self) -> bool:
        """Whether training compares the policy with what it was at the start, or with a reference model."""
        return bool(getattr(self._trainer, "beta", 0))

    @property
    def reference_model(self) -> nn.Module | None:
        """The separate reference model. An adapter has none."""
        model = getattr(self._trainer, "ref_model", None)
        if model is None:
            return None
        return self.accelerator.unwrap_model(model, keep_torch_compile=False)

    @property
    def stores_reference_model(self) -> bool:
        """Whether a checkpoint must hold the separate reference model, since a resumed run could not rebuild it."""
        return True

    # The training loop

    @property
    def is_training(self) -> bool:
        """False during an evaluation."""
        return self.model.training

    @property
    def is_in_train(self) -> bool:
        """True during `train`, also while it evaluates."""
        return self._trainer.is_in_train

    def stop_if_asked(self) -> None:
        """Under sharding, raise in every process if a signal has come to any. Every process must call this."""
        if guard := getattr(self._trainer, "fastmm_guard", None):
            guard.stop_if_asked()

    def stoppable(self) -> AbstractContextManager[None]:
        """A block without collectives, which every process enters. Under sharding, a signal need not wait for it."""
        guard = getattr(self._trainer, "fastmm_guard", None)
        return guard.stoppable() if guard else nullcontext()

    @property
    def finished_steps(self) -> int:
        return self._trainer.state.global_step

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The values that TRL averages at its next log."""
        return self._trainer._metrics["train" if self.is_training else "eval"]

    @property
    def evaluation_metrics(self) -> dict[str, list[float]]:
        return self._trainer._metrics["eval"]

    def scale_loss_once(self) -> None:
        """Keep accelerate from dividing the loss by the accumulation steps, which the trainer has already done."""
        if self.sharding != "DeepSpeed":  # which divides by itself, and takes its own setting from this one
            self.accelerator.gradient_accumulation_steps = 1
