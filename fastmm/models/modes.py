"""Switching a model between training and generating."""

from typing import TypeVar

from torch import nn

from fastmm.models.adapter.origin import origin_of
from fastmm.models.layers.gradient_checkpointing import set_checkpointing
from fastmm.utils.hf_compat import tokenizer_of

Model = TypeVar("Model", bound=nn.Module)


def for_training(model: Model, use_gradient_checkpointing: bool | str | None = None) -> Model:
    """Put the model in training mode."""
    if use_gradient_checkpointing is not None:
        set_checkpointing(model, use_gradient_checkpointing)
    return model.train()


def for_inference(model: Model) -> Model:
    """Put the model in eval mode, and have its tokenizer pad on the left, where a batch must be padded to generate."""
    origin = origin_of(model)
    if origin is not None:
        tokenizer_of(origin.processor).padding_side = "left"
    return model.eval()
