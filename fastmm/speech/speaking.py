"""Sampling speech outside a trainer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampling_params import SPEECH_DEFAULTS, configured, sampling_params
from fastmm.engine.types import Completion
from fastmm.models.structure import ModelStructure
from fastmm.prompts.utterance import SpeechPromptBuilder
from fastmm.utils.errors import RowError
from fastmm.utils.logging import warn_once

_DEFAULTS = {**SPEECH_DEFAULTS, "repetition_penalty": 1.05, "max_new_tokens": 2048}


def speak(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, rows: Iterable[Mapping[str, Any]], **settings: object
) -> tuple[list[np.ndarray], int]:
    """A mono float32 waveform for each row, and their rate.

    `settings` are named as in `generate`. What they leave out is as the checkpoint's generation config has it.
    """
    base = ModelStructure(model).base
    prompts = []
    for number, row in enumerate(rows):
        try:
            prompts.append(SpeechPromptBuilder(tokenizer, base.config).utterance(row).encoded)
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from None
        for topic, note in prompts[-1].notes.items():
            warn_once(note, topic)
    for name, default in _DEFAULTS.items():
        settings.setdefault(name, configured(base, name, default))
    completions = Engine(model, role="speaker").generate(prompts, sampling_params(base, settings))
    waveforms = [waveform(base, completion) for completion in completions]
    return waveforms, base.vocoder.sample_rate


def waveform(base: PreTrainedModel, completion: Completion) -> np.ndarray:
    """Decode a completion's frames to sound, without the frame that holds the end token."""
    spoken = [frame for frame in completion.frames or () if frame[0] != base.end_code]
    return base.vocoder.decode(spoken)
