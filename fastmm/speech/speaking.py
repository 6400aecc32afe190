"""Sampling speech outside a trainer, and the settings that it shares with sampling inside one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastmm.engine.engine import Engine
from fastmm.engine.generation.sampler import Completion, SamplingParams
from fastmm.errors import RowError
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.prompts.utterance import SpeechPromptBuilder

_PUBLISHED = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 1.0}
_PREDICTOR = {name: f"subtalker_{name.replace('do_', 'do')}" for name in _PUBLISHED}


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
    defaults = {**_PUBLISHED, "repetition_penalty": 1.05, "max_new_tokens": 2048}
    own = {name: _configured(base, name, default) for name, default in defaults.items()}
    completions = Engine(model, role="speaker").generate(prompts, frame_sampling(base, own | settings))
    return [waveform(base, completion) for completion in completions], base.vocoder.sample_rate


def frame_sampling(base: Any, settings: Mapping[str, Any]) -> SamplingParams:
    """`settings` alone decide how code 0 is drawn.

    The other codes are no part of the policy. They are drawn as the checkpoint asks, or as `subtalker_*` settings do.
    """
    settings = {"pad_token_id": base.end_code, **settings, "eos_token_id": base.end_code}
    rest = {name: settings.pop(key, _configured(base, key, _PUBLISHED[name])) for name, key in _PREDICTOR.items()}
    sampling = SamplingParams.from_settings(settings, (), ())
    if sampling.other:
        raise ValueError(
            f"Speech is sampled without transformers' generate, so {sorted(sampling.other)} cannot be used."
        )
    return replace(sampling, for_the_rest=SamplingParams.from_settings({**rest, "pad_token_id": 0}, (), ()))


def waveform(base: Any, completion: Completion) -> np.ndarray:
    return base.vocoder.decode([frame for frame in completion.frames or () if frame[0] != base.end_code])


def _configured(base: Any, name: str, default: Any) -> Any:
    value = getattr(base.generation_config, name, None)
    return default if value is None else value
