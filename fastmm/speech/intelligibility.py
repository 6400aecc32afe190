"""A local reward for speech: how well a Whisper model's transcript matches the sentence."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from rapidfuzz.distance import Levenshtein
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from fastmm.media.audio import load_audio
from fastmm.models.loading.hardware import default_device_map

DEFAULT_MODEL = "openai/whisper-large-v3-turbo"
BATCH = 8
MAX_SECONDS = 3600
# Both of Whisper's normalisers drop what stands in brackets, which here is spoken like the rest.
_PLAIN_PUNCTUATION = str.maketrans("()[]<>\u2019", "      '")


class Intelligibility:
    """A reward function: 1 minus the character error rate of Whisper's transcript, and at least 0.

    Case, punctuation, spaces and the spelling of English numerals are ignored. Whisper's language is the row's
    `language` column, or else the argument `language`, or else the one that it detects.
    """

    def __init__(
        self, model: str = DEFAULT_MODEL, language: str | None = None, device: torch.device | str | int | None = None
    ) -> None:
        self.__name__ = "intelligibility"
        self._language = language
        device = torch.device(default_device_map()[""] if device is None else device)
        self._processor = transformers.WhisperProcessor.from_pretrained(model)
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(model).to(device, dtype)

    def __call__(
        self, prompts: Sequence[str], waveforms: Sequence[np.ndarray], sample_rate: int, **columns: Any
    ) -> list[float]:
        rows_by_language = defaultdict(list)
        for row, language in enumerate(columns.get("language") or ["auto"] * len(prompts)):
            is_given = language and language.lower() != "auto"
            rows_by_language[language.lower() if is_given else self._language].append(row)
        scores = [0.0] * len(prompts)
        for language, rows in rows_by_language.items():
            for start in range(0, len(rows), BATCH):
                batch = rows[start : start + BATCH]
                transcripts = self.transcribe([waveforms[row] for row in batch], sample_rate, language)
                for row, transcript in zip(batch, transcripts, strict=True):
                    scores[row] = max(0.0, 1 - character_error_rate(prompts[row], transcript))
        return scores

    @torch.no_grad()
    def transcribe(self, waveforms: Sequence[np.ndarray], sample_rate: int, language: str | None = None) -> list[str]:
        extractor = self._processor.feature_extractor
        sounds = []
        for waveform in waveforms:
            source = {"array": waveform, "sampling_rate": sample_rate}
            sounds.append(load_audio(source, extractor.sampling_rate, MAX_SECONDS).samples)
        long = max(map(len, sounds)) > extractor.n_samples  # Whisper then goes from window to window by its timestamps
        inputs = extractor(
            sounds,
            sampling_rate=extractor.sampling_rate,
            truncation=False,
            padding="longest" if long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        options = {}
        if self._model.generation_config.is_multilingual:
            options = {"language": language, "task": "transcribe"}
        tokens = self._model.generate(**inputs, **options, return_timestamps=long)
        return self._processor.batch_decode(tokens, skip_special_tokens=True)


def character_error_rate(said: str, heard: str) -> float:
    """The edit distance between the normalised texts, over the length of `said`."""
    letters = "".join(filter(str.isalpha, said))
    normalize = EnglishTextNormalizer({}) if letters.isascii() else BasicTextNormalizer()

    def characters(text: str) -> str:
        return "".join(normalize(text.translate(_PLAIN_PUNCTUATION)).split())

    wanted = characters(said)
    return Levenshtein.distance(wanted, characters(heard)) / max(1, len(wanted))
