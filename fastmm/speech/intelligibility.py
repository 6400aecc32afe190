"""A local reward: how much of the sentence a Whisper model hears."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from rapidfuzz.distance import Levenshtein
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from fastmm.media.audio import load_audio
from fastmm.models.hardware import default_device_map

DEFAULT_MODEL = "openai/whisper-large-v3-turbo"
BATCH = 8


class Intelligibility:
    """1 less the character error rate, and at least 0. Case, punctuation, spaces and English numerals do not count.

    A row's `language` tells Whisper what to listen for. Without one, `language` does, or else Whisper guesses.
    """

    def __init__(self, model: str = DEFAULT_MODEL, language: str | None = None, device: Any = None) -> None:
        self.__name__, self._language = "intelligibility", language
        device = torch.device(default_device_map()[""] if device is None else device)
        self._processor = transformers.WhisperProcessor.from_pretrained(model)
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(model).to(device, dtype)

    def __call__(
        self, prompts: Sequence[str], waveforms: Sequence[np.ndarray], sample_rate: int, **columns: Any
    ) -> list[float]:
        named = columns.get("language") or [None] * len(prompts)
        languages = [self._language if str(name or "auto").lower() == "auto" else name.lower() for name in named]
        heard: dict[int, str] = {}
        for language in dict.fromkeys(languages):
            rows = [row for row, own in enumerate(languages) if own == language]
            for batch in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
                texts = self.transcribe([waveforms[row] for row in batch], sample_rate, language)
                heard.update(zip(batch, texts, strict=True))
        return [max(0.0, 1 - character_error_rate(prompt, heard[row])) for row, prompt in enumerate(prompts)]

    @torch.no_grad()
    def transcribe(self, waveforms: Sequence[np.ndarray], sample_rate: int, language: str | None = None) -> list[str]:
        extractor = self._processor.feature_extractor
        sounds = [
            load_audio({"array": waveform, "sampling_rate": sample_rate}, extractor.sampling_rate, 3600).samples
            for waveform in waveforms
        ]
        long = max(map(len, sounds)) > extractor.n_samples  # Whisper then goes from window to window by its timestamps
        inputs = extractor(
            sounds,
            sampling_rate=extractor.sampling_rate,
            truncation=False,
            padding="longest" if long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        options = {"language": language, "task": "transcribe"} if self._model.generation_config.is_multilingual else {}
        return self._processor.batch_decode(
            self._model.generate(**inputs, **options, return_timestamps=long), skip_special_tokens=True
        )


def character_error_rate(said: str, heard: str) -> float:
    # Both normalisers drop what stands in brackets, which here is spoken like the rest.
    normalise = (
        EnglishTextNormalizer({}) if all(c.isascii() or not c.isalpha() for c in said) else BasicTextNormalizer()
    )
    plain = str.maketrans("()[]<>\u2019", "      '")
    wanted, found = ("".join(normalise(text.translate(plain)).split()) for text in (said, heard))
    return Levenshtein.distance(wanted, found) / max(1, len(wanted))
