"""`SFTConfig(embedding_learning_rate=, loraplus_lr_ratio=)`, which give some weights a learning rate of their own."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer

from fastmm.models.structure import ModelStructure
from fastmm.utils.logging import warn_once


def create_optimizer(trainer: Trainer, create: Callable[..., Optimizer], *args: object, **kwargs: object) -> Optimizer:
    """Regroup the optimizer that the trainer builds, before a scheduler reads the rates."""
    if trainer.optimizer is not None:
        return create(*args, **kwargs)
    optimizer = create(*args, **kwargs)
    rate = getattr(trainer.args, "embedding_learning_rate", None)
    if rate is not None and not _regroup(optimizer, _embedding_weights(trainer.model), rate):
        warn_once(
            "embedding_learning_rate has no effect, because the embeddings and the head are frozen. To train them, "
            "give get_peft_model modules_to_save=['embed_tokens', 'lm_head']."
        )
    ratio = getattr(trainer.args, "loraplus_lr_ratio", None)
    lora_b_weights = {weight for name, weight in trainer.model.named_parameters() if ".lora_B." in name}
    if ratio is not None and not _regroup(optimizer, lora_b_weights, ratio * trainer.args.learning_rate):
        warn_once("loraplus_lr_ratio has no effect, because no LoRA layer trains. Call get_peft_model first.")
    return optimizer


def _embedding_weights(model: nn.Module) -> set[Tensor]:
    structure = ModelStructure(model)
    return {*structure.base.get_input_embeddings().parameters(), *structure.head.parameters()}


def _regroup(optimizer: Optimizer, weights: set[Tensor], rate: float) -> bool:
    """Move `weights` to groups that have this rate and their earlier settings. Return whether any were there."""
    groups = list(optimizer.param_groups)
    for group in groups:
        moved = [weight for weight in group["params"] if weight in weights]
        if moved:
            group["params"] = [weight for weight in group["params"] if weight not in weights]
            optimizer.add_param_group({**group, "params": moved, "lr": rate})
    return len(optimizer.param_groups) > len(groups)
