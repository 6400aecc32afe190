"""Switching a model between training and inference, and running its own `generate` correctly in either mode."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from fastmm.models.adapter.origin import origin_of
from fastmm.models.layers.gradient_checkpointing import set_checkpointing
from fastmm.models.structure import ModelStructure
from fastmm.utils.hf_compat import tokenizer_of
from fastmm.utils.scoped import evaluating

Model = TypeVar("Model", bound=nn.Module)


def for_training(model: Model, use_gradient_checkpointing: bool | str | None = None) -> Model:
    """Put the model in training mode."""
    if use_gradient_checkpointing is not None:
        set_checkpointing(model, use_gradient_checkpointing)
    return model.train()


def for_inference(model: Model) -> Model:
    """Put the model in eval mode, and make its tokenizer pad on the left, as batched generation needs."""
    origin = origin_of(model)
    if origin is not None:
        tokenizer_of(origin.processor).padding_side = "left"
    return model.eval()


def generate_in_eval_mode(model: nn.Module) -> None:
    """Make this model's `generate` run in eval mode. Its class is not changed."""
    base = ModelStructure(model).base
    if "generate" not in vars(base) and hasattr(base, "generate"):
        base.generate = partial(_generate, base)


def mixed_precision(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Autocast, if a trainer has left fp32 weights in a 16-bit model. LoRA's layers cast their own inputs."""
    half = {weight.dtype for weight in model.parameters()} & {torch.bfloat16, torch.float16}
    outside_lora = (weight for name, weight in model.named_parameters() if ".lora_" not in name)
    if half and any(weight.requires_grad and weight.dtype == torch.float32 for weight in outside_lora):
        return torch.autocast(ModelStructure(model).placement.input.type, half.pop())
    return nullcontext()


def _generate(model: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    """In training mode, dropout would be on, and checkpointed layers would drop the KV cache."""
    with evaluating(model), mixed_precision(model):
        return type(model).generate(model, *args, **kwargs)
