"""Making a supervised step's loss the mean over all its tokens, however they are split into micro-batches.

transformers does that only for a model whose own loss takes `num_items_in_batch`. Many multimodal models decline it,
and some accept it and ignore it. So each micro-batch's own mean is taken here, and weighted by its share of the tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

Batches = tuple[Sequence[Mapping[str, Any]], Tensor | None]  # of one step, and transformers' count of their tokens


def get_batch_samples(trainer: Trainer, get: Callable[..., Batches], *args: object, **kwargs: object) -> Batches:
    """Fetch a step's micro-batches, and note how many tokens a process trains on in it, on average."""
    batches, counted = get(*args, **kwargs)
    trainer.fastmm_step_tokens = None
    if batches and _needs_weights(trainer) and all("labels" in batch for batch in batches):
        tokens = torch.stack([_trained_tokens(batch) for batch in batches]).sum().to(trainer.args.device)
        if trainer.args.average_tokens_across_devices:
            tokens = trainer.accelerator.gather(tokens).float().mean()
        trainer.fastmm_step_tokens = tokens
        if not trainer.is_deepspeed_enabled:  # some releases of transformers make accelerate divide the loss again
            trainer.accelerator.gradient_accumulation_steps = 1
    return batches, counted


def compute_loss(
    trainer: Trainer,
    compute: Callable[..., Any],
    model: nn.Module,
    inputs: Mapping[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Tensor | None = None,
) -> Any:
    """A micro-batch's part of its step's loss, at the scale that `training_step` expects."""
    step_tokens = getattr(trainer, "fastmm_step_tokens", None)
    if step_tokens is None or not model.training or "labels" not in inputs:
        return compute(model, inputs, return_outputs, num_items_in_batch)
    tokens = _trained_tokens(inputs)
    weight = tokens / step_tokens.clamp(min=1e-6)
    if not trainer.model_accepts_loss_kwargs:  # `training_step` then divides by the number of micro-batches
        weight *= getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)

    result = compute(model, inputs, return_outputs, None)
    mean = result[0] if return_outputs else result
    loss = torch.where(tokens > 0, mean * weight, 0.0)  # a mean over no tokens may be NaN
    return (loss, result[1]) if return_outputs else loss


def _needs_weights(trainer: Trainer) -> bool:
    """Whether the model's own loss may ignore the step's token count, as any multimodal model's may.

    A user's loss function is given that count, and tensor or context parallelism does its own counting.
    """
    if trainer.compute_loss_func is not None or getattr(trainer.accelerator, "parallelism_config", None):
        return False
    config = trainer.accelerator.unwrap_model(trainer.model).config
    return not trainer.model_accepts_loss_kwargs or config.get_text_config() is not config


def _trained_tokens(batch: Mapping[str, Any]) -> Tensor:
    """The number of labels in the loss. A row's first label is never predicted."""
    labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
    return labels.ne(-100).sum()
