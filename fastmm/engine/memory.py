"""Saying which phase of a step ran out of memory, and what to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_PROMPT = "the size of the prompts (video_max_frames, video_max_pixels, smaller images)"
_TRAINING = (
    f"Lower per_device_train_batch_size (and raise gradient_accumulation_steps), max_completion_length or {_PROMPT}. "
    "use_gradient_checkpointing='unsloth' and finetune_vision_layers=False also help."
)
ADVICE = {
    "sampling": f"Lower steps_per_generation, num_generations, max_completion_length or {_PROMPT}.",
    "the reference pass": f"Set beta=0, or lower per_device_train_batch_size, max_completion_length or {_PROMPT}.",
    "the reward functions": "Move the reward model to another device, or use a smaller one.",
    "the policy pass": _TRAINING,
    "the backward pass": _TRAINING,
    "the optimizer step": "Use optim='adamw_8bit', or train fewer weights: a lower r, or LoRA and not every weight.",
}


class PhaseOutOfMemory(torch.OutOfMemoryError):
    pass


@contextmanager
def phase(name: str) -> Iterator[None]:
    """The innermost phase names the error."""
    try:
        yield
    except PhaseOutOfMemory:
        raise
    except torch.OutOfMemoryError as error:
        raise PhaseOutOfMemory(f"Out of memory in {name}. {ADVICE[name]}\n{error}") from error
