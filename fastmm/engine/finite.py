"""Finding where NaN or infinity comes from."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastmm.engine.model_runner import ModelRunner
from fastmm.engine.scoring.lm_head import compute_dtype
from fastmm.prompts.prompt import Prompt


class NotFinite(FloatingPointError):
    """Going on would put NaN into the weights."""


def damaged_weights(model: nn.Module) -> list[str]:
    return not_finite({name: weight for name, weight in model.named_parameters() if not weight.is_meta})


def not_finite(tensors: dict[str, Tensor]) -> list[str]:
    """The names of those that hold NaN or infinity. Only the two extremes of each are looked at."""
    floats = {
        name: tensor.detach() for name, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()
    }
    sound = [torch.stack(tensor.aminmax()).isfinite().all() for tensor in floats.values()]
    flags = torch.stack([flag.to(sound[0].device) for flag in sound]).tolist() if sound else []
    return [name for name, flag in zip(floats, flags, strict=True) if not flag]


def bad_weights_error(names: list[str]) -> NotFinite:
    return NotFinite(
        f"The weight {names[0]} holds NaN or infinity ({len(names)} tensor(s) do). If the checkpoint is whole, it "
        "overflowed on loading: use dtype=torch.bfloat16 or torch.float32. Otherwise load an earlier checkpoint."
    )


def bad_logits_error(runner: ModelRunner, prompt: Prompt, completion: Tensor | None = None) -> NotFinite:
    """Run the row again, to name the first module that gives such a value."""
    base = runner.structure.base
    if names := damaged_weights(base):
        return bad_weights_error(names)
    culprits: list[str] = []

    def watch(name: str, module: nn.Module, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if not culprits and isinstance(first, Tensor) and not_finite({name: first}):
            culprits.append(name)

    with ExitStack() as stack, torch.no_grad():
        for name, module in base.named_modules():
            stack.enter_context(module.register_forward_hook(partial(watch, name)))
        runner.read(replace(prompt, encoded={}), completion)
    where = f"the output of {culprits[0]}" if culprits else "the logits"
    if torch.float16 in (base.dtype, compute_dtype(base.get_input_embeddings().weight)):
        remedy = (
            "The model runs in float16, which overflows at 65,504. Use dtype=torch.bfloat16 with bf16=True, or on a "
            "T4 dtype=torch.float32 with fp16=False and bf16=False."
        )
    else:
        remedy = "Check the checkpoint, and if the run had begun well, resume it with a lower learning_rate."
    return NotFinite(
        f"The logits are NaN or infinite, beginning in {where}, for a prompt of {prompt.summary}. {remedy}"
    )
