"""Holding trainable weights in fp32. bf16 has 8 bits of precision, and would round a step of 1e-6 away."""

import torch
from torch import nn
from transformers import TrainingArguments

from fastmm.utils import gpu
from fastmm.utils.logging import warn_once

_HALF = (torch.bfloat16, torch.float16)


def upcast_trainable_weights(model: nn.Module, args: TrainingArguments) -> None:
    """Make the trainable 16-bit weights fp32, which autocast still multiplies in 16 bits, or say why not."""
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in _HALF]
    if not weights:
        return
    count = sum(weight.numel() for weight in weights)
    rounded = f"{count:,} trainable weights are in 16 bits, where a step below 0.2% of a weight may be rounded away."
    if not (args.bf16 or args.fp16):
        warn_once(f"{rounded} With bf16=True or fp16=True they are held in float32.")
        return

    needed = count * _more_bytes_per_weight(args)
    card = gpu.memory(args.device)
    if args.bf16 and card is not None and needed > card.free:  # fp16's gradient scaler leaves no choice
        warn_once(
            f"{rounded} Training them in float32 needs {needed / 2**30:.0f} GiB more, and {card.free / 2**30:.0f} GiB "
            "are free. Use LoRA, or optim='adamw_8bit'."
        )
        return
    for weight in weights:
        weight.data = weight.data.float()


def _more_bytes_per_weight(args: TrainingArguments) -> int:
    """The weight's other half, its gradient, the optimizer's two moments, and the KL reference's copy."""
    moments = 2 if "bit" in args.optim else 8
    reference = 4 if getattr(args, "beta", 0.0) else 0
    return 2 + 4 + moments + reference
