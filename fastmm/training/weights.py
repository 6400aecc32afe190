"""A policy's trainable weights: the values that they began with, and whether they have changed since a call."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastmm.utils.finite import norms


def trainable_weights(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if weight.requires_grad and not weight.is_meta]


def checksum(weights: Sequence[Tensor]) -> str:
    """A value that changes when the weights do, and is cheap enough for each micro-batch.

    A version counter alone would miss writes through `.data`, and the optimizers of bitsandbytes.
    """
    return repr([[weight._version for weight in weights], norms(weights, 2)])  # as text, so that NaN equals itself


@contextmanager
def swapped_in(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give each weight its value in `values` for the length of the block."""
    own_values = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value.to(weight)
        torch.clear_autocast_cache()  # it holds 16-bit copies by the weight's identity
        yield
    finally:
        for weight, value in own_values.items():
            weight.data = value
        torch.clear_autocast_cache()


def frozen_copy(model: nn.Module) -> nn.Module:
    """A separate reference model. One that was loaded from the disk would miss what has been done to `model` since."""
    reference = copy.deepcopy(model)
    for module in reference.modules():
        if inspect.isroutine(vars(module).get("forward")):  # a trainer's wrapper, which would still run the policy
            del module.forward
    return reference.requires_grad_(False).eval()
