"""Sampling speech outside a trainer, and the settings that it shares with sampling inside one."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampler import Completion
from fastmm.engine.generation.sampling_params import SPEECH_DEFAULTS, configured, sampling_params
from fastmm.errors import RowError
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.prompts.utterance import SpeechPromptBuilder


def speak(
    model: Any, tokenizer: Any, rows: Iterable[Mapping[str, Any]], **settings: Any
) -> tuple[list[np.ndarray], int]:
    """A mono float32 waveform for each row, and their rate.

    `settings` are named as in `generate`. What they leave out is as the checkpoint's generation config has it.
    """
    base, prompts = ModelStructure(model).base, []
    for number, row in enumerate(rows):
        try:
            prompts.append(SpeechPromptBuilder(tokenizer, base.config).utterance(row).encoded)
        except RowError as error:
            raise RowError(f"Row {number}: {error}") from None
        for topic, note in prompts[-1].notes.items():
            warn_once(note, topic)
    defaults = {**SPEECH_DEFAULTS, "repetition_penalty": 1.05, "max_new_tokens": 2048}
    own = {name: configured(base, name, default) for name, default in defaults.items()}
    completions = Engine(model, role="speaker").generate(prompts, sampling_params(base, own | settings))
    return [waveform(base, completion) for completion in completions], base.vocoder.sample_rate


def waveform(base: Any, completion: Completion) -> np.ndarray:
    return base.vocoder.decode([frame for frame in completion.frames or () if frame[0] != base.end_code])
