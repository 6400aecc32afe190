"""The error for logits that are NaN or infinite, which names the weight or the module where that begins."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fastmm.engine.model_runner import ModelRunner, compute_dtype
from fastmm.prompts.prompt import Prompt
from fastmm.utils.finite import NotFinite, damaged_weights_error, not_finite


def bad_logits_error(runner: ModelRunner, prompt: Prompt, completion: Tensor | None = None) -> NotFinite:
    """Build the error for a row whose logits are not finite. It names the weight or the module where that begins."""
    base = runner.structure.base
    if error := damaged_weights_error(base):
        return error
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
