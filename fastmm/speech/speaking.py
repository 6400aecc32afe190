"""Sampling speech outside a trainer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastmm.training.policy import Policy
from fastmm.training.types import Completion, ProgressBar


def speak(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, rows: Iterable[Mapping[str, Any]], **settings: object
) -> tuple[list[np.ndarray], int]:
    """A mono float32 waveform for each row, and their rate.

    `settings` are named as in `generate`. What they leave out is as the checkpoint's generation config has it.
    """
    policy = Policy(model, tokenizer, keep_reference=False)
    base = policy.structure.base
    prompts = policy.encode(list(rows))
    settings = base.default_settings() | settings
    completions = policy.sample(prompts, settings, ProgressBar(len(prompts), is_shown=False))
    waveforms = [waveform(base, completion) for completion in completions]
    return waveforms, base.vocoder.sample_rate


def waveform(base: PreTrainedModel, completion: Completion) -> np.ndarray:
    """Decode a completion's frames to sound, without the frame that holds the end token."""
    spoken = [frame for frame in completion.frames or () if frame[0] != base.end_code]
    return base.vocoder.decode(spoken)
