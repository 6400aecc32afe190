"""Stopping at NaN or infinity, and finding where it comes from."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.prompts.prompt import Prompt


class NotFinite(FloatingPointError):
    """A weight, logit or gradient is NaN or infinite, and going on would damage the weights."""


def require_finite_weights(model: nn.Module) -> None:
    names = _damaged_weights(model)
    if names:
        raise _bad_weights_error(names)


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
    groups: defaultdict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            groups[tensor.device, tensor.dtype][name] = tensor.detach()
    bad: set[str] = set()
    for group in groups.values():  # a few launches and one wait for all of them
        are_finite = torch.stack(torch._foreach_norm(list(group.values()), torch.inf)).isfinite().tolist()
        bad.update(name for name, is_finite in zip(group, are_finite, strict=True) if not is_finite)
    return [name for name in tensors if name in bad]


def _damaged_weights(model: nn.Module) -> list[str]:
    return not_finite({name: weight for name, weight in model.named_parameters() if not weight.is_meta})


def _bad_weights_error(names: list[str]) -> NotFinite:
    return NotFinite(
        f"The weight {names[0]} holds NaN or infinity ({len(names)} tensor(s) do). If the checkpoint is whole, it "
        "overflowed on loading: use dtype=torch.bfloat16 or torch.float32. Otherwise load an earlier checkpoint."
    )


def bad_logits_error(runner: ModelRunner, prompt: Prompt, completion: Tensor | None = None) -> NotFinite:
    """Build the error for a row whose logits are not finite. It names the weight or the module where that begins."""
    base = runner.structure.base
    names = _damaged_weights(base)
    if names:
        return _bad_weights_error(names)
    where = _first_bad_output(runner, prompt, completion)
    if torch.float16 in (base.dtype, compute_dtype(base.get_input_embeddings().weight)):
        remedy = (
            "The model's products run in float16, which overflows at 65,504. Use dtype=torch.bfloat16 with bf16=True, "
            "or on a T4 dtype=torch.float32 with fp16=False and bf16=False."
        )
    else:
        remedy = "Check the checkpoint, and if the run had begun well, resume it with a lower learning_rate."
    return NotFinite(
        f"The logits are NaN or infinite, beginning in {where}, for a prompt of {prompt.summary}. {remedy}"
    )


def _first_bad_output(runner: ModelRunner, prompt: Prompt, completion: Tensor | None) -> str:
    """Run the row again, and say which module is the first to give NaN or infinity."""
    bad_modules: list[str] = []

    def check(name: str, module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, tuple) and output:
            output = output[0]
        if not bad_modules and isinstance(output, Tensor) and not_finite({name: output}):
            bad_modules.append(name)

    with ExitStack() as stack, torch.no_grad():
        for name, module in runner.structure.base.named_modules():
            stack.enter_context(module.register_forward_hook(partial(check, name)))
        runner.forward_row(replace(prompt, encoded={}), completion)
    if bad_modules:
        return f"the output of {bad_modules[0]}"
    return "the logits"
