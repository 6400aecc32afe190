"""The phases of a training step: how long each takes, and what to lower when one runs out of memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Phase:
    """One part of a training step."""

    metric: str | None  # its time is logged as `seconds/<metric>`
    description: str  # completes "Out of memory in ..."
    advice: str  # what to lower then


_PROMPT_SIZE = "the size of the prompts (video_max_frames, video_max_pixels, smaller images)"
_FOR_SAMPLING = f"Lower steps_per_generation, num_generations, max_completion_length or {_PROMPT_SIZE}."
_FOR_TRAINING = (
    "Lower per_device_train_batch_size (and raise gradient_accumulation_steps), max_completion_length or "
    f"{_PROMPT_SIZE}. use_gradient_checkpointing='unsloth' and finetune_vision_layers=False also help."
)

MEDIA = Phase("media", "loading the media", f"Lower {_PROMPT_SIZE}.")
PREFILL = Phase("encode", "sampling", _FOR_SAMPLING)
DECODE = Phase("rollout", "sampling", _FOR_SAMPLING)
REWARD = Phase("reward", "the reward functions", "Move the reward model to another device, or use a smaller one.")
REFERENCE = Phase(
    "reference",
    "the reference pass",
    f"Set beta=0, or lower per_device_train_batch_size, max_completion_length or {_PROMPT_SIZE}.",
)
TEACHER = Phase(
    "reference",
    "the teacher's pass",
    f"Load the teacher in 4 bits, or lower per_device_train_batch_size, max_completion_length or {_PROMPT_SIZE}.",
)
POLICY = Phase("policy", "the policy pass", _FOR_TRAINING)
BACKWARD = Phase("policy", "the backward pass", _FOR_TRAINING)
OPTIMIZER = Phase(
    None,
    "the optimizer step",
    "Use optim='adamw_8bit', or train fewer weights: a lower r, or LoRA and not every weight.",
)

METRICS = ("media", "encode", "rollout", "reward", "reference", "policy")


class PhaseOutOfMemory(torch.OutOfMemoryError):
    """An out-of-memory error that already names its phase."""


class PhaseTracker:
    """Knows which phase is running. Phases nest, and the innermost one gets the time and names the error."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(METRICS, 0.0)
        self._running: list[Phase] = []
        self._since = 0.0

    @contextmanager
    def running(self, phase: Phase) -> Iterator[None]:
        """Count the block's time towards `phase`, and add the phase's advice to an out-of-memory error."""
        self._lap()
        self._running.append(phase)
        try:
            yield
        except PhaseOutOfMemory:
            raise
        except torch.OutOfMemoryError as error:
            raise PhaseOutOfMemory(f"Out of memory in {phase.description}. {phase.advice}\n{error}") from error
        finally:
            self._lap()
            self._running.pop()

    def read(self) -> dict[str, float]:
        """Return the seconds under each metric since the last reading, and start again from 0."""
        seconds = self._seconds
        self._seconds = dict.fromkeys(METRICS, 0.0)
        return seconds

    def _lap(self) -> None:
        """Give the time since the last change of phase to the innermost one."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        if self._running and self._running[-1].metric is not None:
            self._seconds[self._running[-1].metric] += now - self._since
        self._since = now
