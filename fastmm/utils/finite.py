"""Stopping at weights or gradients that are NaN or infinite."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf, isfinite

import torch
from torch import Tensor, nn

from fastmm.utils.dtensor import local


class NotFinite(FloatingPointError):
    """A weight, logit or gradient is NaN or infinite, and going on would damage the weights."""


def require_finite_weights(model: nn.Module) -> None:
    if error := damaged_weights_error(model):
        raise error


def require_finite_gradients(model: nn.Module) -> None:
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    names = not_finite(gradients)
    if names:
        raise NotFinite(
            f"The gradient of {names[0]} is NaN or infinite ({len(names)} of {len(gradients)} are), so this step was "
            "not applied. Lower learning_rate, and in float16 set fp16=True or load with dtype=torch.bfloat16."
        )


def not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that hold NaN or infinity. Only the largest magnitude of each is looked at."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point() and local(tensor).numel()}
    return [name for name, largest in zip(floats, norms(floats.values(), inf), strict=True) if not isfinite(largest)]


def norms(tensors: Iterable[Tensor], order: float) -> list[float]:
    """Each tensor's norm, with a few launches and one wait for each device and dtype. A shard's is its own."""
    groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(map(local, tensors)):
        groups[tensor.device, tensor.dtype][index] = tensor
    by_index: dict[int, float] = {}
    for group in groups.values():
        values = torch.stack(torch._foreach_norm(list(group.values()), order)).tolist()
        by_index.update(zip(group, values, strict=True))
    return [by_index[index] for index in sorted(by_index)]


def damaged_weights_error(model: nn.Module) -> NotFinite | None:
    packed = {module.weight for module in model.modules() if vars(module).get("quant_state") is not None}
    weights = {name: weight for name, weight in model.named_parameters() if not weight.is_meta and weight not in packed}
    names = not_finite(weights)  # 4-bit weights may be stored as floats, whose values mean nothing
    if not names:
        return None
    return NotFinite(
        f"The weight {names[0]} holds NaN or infinity ({len(names)} tensor(s) do). If the checkpoint is whole, it "
        "overflowed on loading: use dtype=torch.bfloat16 or torch.float32. Otherwise load an earlier checkpoint."
    )
