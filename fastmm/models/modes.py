"""Switching a model between training and inference, and running its own `generate` correctly in either mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    """Put the model in eval mode, and have its tokenizer pad on the left, where a batch must be padded to generate."""
    origin = origin_of(model)
    if origin is not None:
        tokenizer_of(origin.processor).padding_side = "left"
    return model.eval()


def generate_in_eval_mode(model: nn.Module) -> None:
    """Wrap this one model's `generate`. Its class stays as it is."""
    base = ModelStructure(model).base
    if "generate" not in vars(base) and hasattr(base, "generate"):
        base.generate = partial(_generate, base)


@contextmanager
def ready_to_generate(model: PreTrainedModel) -> Iterator[None]:
    """In training mode, dropout is on, and checkpointed layers drop the KV cache that `generate` goes on relying on."""
    dtypes = {weight.dtype for weight in model.parameters()}
    half = dtypes & {torch.bfloat16, torch.float16}
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        if half and any(map(_is_upcast, model.named_parameters())):
            stack.enter_context(torch.autocast(model.device.type, half.pop()))
        yield


def _generate(model: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
    with ready_to_generate(model):
        return type(model).generate(model, *args, **kwargs)


def _is_upcast(named_weight: tuple[str, nn.Parameter]) -> bool:
    """LoRA's layers cast their own inputs. Any other fp32 weight that trains in a 16-bit model needs autocast."""
    name, weight = named_weight
    return weight.requires_grad and weight.dtype == torch.float32 and ".lora_" not in name
