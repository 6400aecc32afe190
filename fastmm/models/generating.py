"""Making a model's own `generate` right in whatever state training has left the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from fastmm.models.structure import ModelStructure
from fastmm.utils.scoped import evaluating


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
