"""Builds a Qwen3-TTS `Prompt` from a text and a voice, in the model's non-streaming layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PretrainedConfig, PreTrainedTokenizerBase
from transformers.audio_utils import mel_filter_bank

from fastmm.data.parts import is_given
from fastmm.data.placement import Notes
from fastmm.media.audio import load_audio
from fastmm.media.sources import Source, describe
from fastmm.models.structure import NO_CODE, SPEAKER
from fastmm.prompts.budget import Budget, OverBudget
from fastmm.prompts.prompt import Prompt
from fastmm.utils.errors import RowError

RATE, WINDOW, HOP, MELS = 24_000, 1024, 256, 128
MAX_REFERENCE_SECONDS = 60.0
_TEMPLATE = "<|im_start|>assistant\n{}<|im_end|>\n<|im_start|>assistant\n"


class Utterance(str):
    """A row's text, as TRL and the rewards see it, with its `Prompt` as an attribute."""

    encoded: Prompt

    def __deepcopy__(self, memo: dict[int, object]) -> "Utterance":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


@dataclass(frozen=True)
class SpeechPromptBuilder:
    """Turns rows into prompts for one Qwen3-TTS checkpoint."""

    tokenizer: PreTrainedTokenizerBase
    config: PretrainedConfig
    budget: Budget = field(default_factory=Budget)

    def utterance(self, row: Mapping[str, Any]) -> Utterance:
        """Build a prompt from `prompt` or `text`, `ref_audio` (or `audio`) or `speaker`, and any `language`."""
        text = row.get("prompt") or row.get("text")
        if not isinstance(text, str) or not text.strip():
            raise RowError(f"A speech row needs its sentence as a string in `prompt` or `text`, and has {text!r:.60}.")
        recording = next(filter(is_given, (row.get("ref_audio"), row.get("audio"))), None)
        speaker = str(row["speaker"]).lower() if is_given(row.get("speaker")) else None
        notes = {}
        for key in ("ref_text", "instruct"):
            if row.get(key):
                notes[f"unused {key}"] = f"`{key}` is not used: a prompt is a speaker vector and the text to say."

        media = {}
        clones_voices = self.config.tts_model_type == "base"
        speakers = self.config.talker_config.get("spk_id") or {}
        if recording is not None and clones_voices:
            voice, speaker = SPEAKER, None
            media["input_features"] = _log_mel(recording, notes)
        elif speaker in speakers:
            voice = speakers[speaker]
            if recording is not None:
                notes["unused recording"] = "This checkpoint takes no recording."
        else:
            ways = ["a recording in `ref_audio`"] if clones_voices else []
            if speakers:
                ways.append(f"a `speaker` out of {sorted(speakers)}")
            remedy = " or ".join(ways) or "to a Base or CustomVoice checkpoint"
            raise RowError(f"The row has no voice that this checkpoint takes (speaker={speaker!r}). Give it {remedy}.")

        prompt = self._prompt(text, voice, self._language(row.get("language"), speaker))
        if len(prompt) > self.budget.limit:
            message = f"The text makes {len(prompt)} tokens, but {self.budget.explain(self.budget.limit)}. Split it."
            raise OverBudget(message, prompt)
        utterance = Utterance(text)
        utterance.encoded = replace(prompt, media=media, notes=notes)
        return utterance

    def _language(self, named: object, speaker: str | None) -> int | None:
        """Return the language's code, or None if the model is to choose."""
        talker, language = self.config.talker_config, str(named or "auto").lower()
        known = talker.get("codec_language_id") or {}
        if language != "auto" and language not in known:
            raise RowError(f"The language {named!r} is not known. Use 'auto' or one of {sorted(known)}.")
        dialects = talker.get("spk_is_dialect") or {}
        if dialects.get(speaker) and language in ("auto", "chinese"):
            language = dialects[speaker]
        return known.get(language)

    def _prompt(self, text: str, voice: int, language: int | None) -> Prompt:
        """Return the prompt for a sentence. Each position has a text token and a codec token."""
        config = self.config
        ids = self.tokenizer(_TEMPLATE.format(text.strip()))["input_ids"]
        role, words = ids[:3], ids[3:-5]

        def code(name: str) -> int:
            return config.talker_config[f"codec_{name}_id"]

        if language is None:
            thinking = [code("nothink"), code("think_bos")]
        else:
            thinking = [code("think"), code("think_bos"), language]
        header = [*thinking, code("think_eos"), voice]
        sentence = [config.tts_bos_token_id, *words, config.tts_eos_token_id]

        pad_id = config.tts_pad_token_id
        text_ids = role + [pad_id] * len(header) + sentence + [pad_id]
        codes = [NO_CODE] * len(role) + header + [code("pad")] * len(sentence) + [code("bos")]
        return Prompt(
            torch.tensor(codes),
            per_token_inputs={"text_ids": torch.tensor(text_ids)},
            per_token_fill={"text_ids": torch.tensor(pad_id)},
            tokens={"text": len(codes)},
        )


def _log_mel(source: Source, notes: Notes) -> Tensor:
    """Return the `(1, time, 128)` log-mel spectrogram that the speaker encoder was trained on."""
    sound = load_audio(source, RATE, MAX_REFERENCE_SECONDS)
    if sound.seconds_cut >= 0.05:
        notes["audio cut"] = f"The voice of {describe(source)} is taken from its first {MAX_REFERENCE_SECONDS:g} s."
    if sound.source_rate is None:
        notes["audio rate assumed"] = f"A recording given as an array without a rate is taken to be at {RATE} Hz."
    edge = (WINDOW - HOP) // 2
    samples = pad(torch.from_numpy(sound.samples)[None], (edge, edge), "reflect")
    spectrum = torch.stft(samples, WINDOW, HOP, window=torch.hann_window(WINDOW), center=False, return_complex=True)
    magnitudes = (spectrum.abs().square() + 1e-9).sqrt()
    return (magnitudes.mT @ _filters()).clamp(min=1e-5).log()


@cache
def _filters() -> Tensor:
    return torch.from_numpy(mel_filter_bank(1 + WINDOW // 2, MELS, 0, RATE / 2, RATE, "slaney", "slaney")).float()
