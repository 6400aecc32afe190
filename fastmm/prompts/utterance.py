"""From a text and a voice to a Qwen3-TTS `Prompt`, in the model's non-streaming layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.audio_utils import mel_filter_bank

from fastmm.errors import RowError
from fastmm.media.audio import load_audio
from fastmm.media.sources import describe
from fastmm.modalities import NO_CODE, SPEAKER
from fastmm.prompts.budget import Budget, OverBudget
from fastmm.prompts.prompt import Prompt

RATE, WINDOW, HOP, MELS = 24_000, 1024, 256, 128
MAX_REFERENCE_SECONDS = 60.0
_TEMPLATE = "<|im_start|>assistant\n{}<|im_end|>\n<|im_start|>assistant\n"


class Utterance(str):
    """A row's text, which is all that TRL and the rewards see of it, and the prompt that speaks it."""

    encoded: Prompt

    def __deepcopy__(self, memo: Any) -> "Utterance":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclass(frozen=True)
class SpeechPromptBuilder:
    tokenizer: Any
    config: Any
    budget: Budget = field(default_factory=Budget)

    def utterance(self, row: Mapping[str, Any]) -> Utterance:
        """A row has `prompt` or `text`; `ref_audio` (or `audio`) or `speaker`; and perhaps `language`."""
        text = row.get("prompt") or row.get("text")
        if not isinstance(text, str) or not text.strip():
            raise RowError(f"A speech row needs its sentence as a string in `prompt` or `text`, and has {text!r:.60}.")
        recording = next((row[key] for key in ("ref_audio", "audio") if _is_given(row.get(key))), None)
        speaker = str(row["speaker"]).lower() if _is_given(row.get("speaker")) else None
        notes = {
            f"unused {key}": f"`{key}` is not used: a prompt is a speaker vector and the text to say."
            for key in ("ref_text", "instruct")
            if row.get(key)
        }
        hears = self.config.tts_model_type == "base"
        speakers = self.config.talker_config.get("spk_id") or {}
        if recording is not None and hears:
            voice, media, speaker = SPEAKER, {"input_features": _reference(recording, notes)}, None
        elif speaker in speakers:
            voice, media = speakers[speaker], {}
            notes |= {"unused recording": "This checkpoint takes no recording."} if recording is not None else {}
        else:
            ways = ["a recording in `ref_audio`"] * hears + [f"a `speaker` out of {sorted(speakers)}"] * bool(speakers)
            raise RowError(
                f"The row has no voice that this checkpoint takes (speaker={speaker!r}). "
                f"Give it {' or '.join(ways) or 'to a Base or CustomVoice checkpoint'}."
            )
        utterance = Utterance(text)
        prompt = self._laid_out(text, voice, self._language(row.get("language"), speaker))
        if len(prompt) > self.budget.limit:
            message = f"The text makes {len(prompt)} tokens, but {self.budget.explain(self.budget.limit)}. Split it."
            raise OverBudget(message, prompt)
        utterance.encoded = replace(prompt, media=media, notes=notes)
        return utterance

    def _language(self, named: Any, speaker: str | None) -> int | None:
        talker, language = self.config.talker_config, str(named or "auto").lower()
        known = talker.get("codec_language_id") or {}
        if language != "auto" and language not in known:
            raise RowError(f"The language {named!r} is not known. Use 'auto' or one of {sorted(known)}.")
        dialect = (talker.get("spk_is_dialect") or {}).get(speaker)
        return known.get(dialect if dialect and language in ("auto", "chinese") else language)

    def _laid_out(self, text: str, voice: int, language: int | None) -> Prompt:
        config, ids = self.config, self.tokenizer(_TEMPLATE.format(text.strip()))["input_ids"]

        def code(name: str) -> int:
            return config.talker_config[f"codec_{name}_id"]

        thinking = (
            [code("nothink"), code("think_bos")] if language is None else [code("think"), code("think_bos"), language]
        )
        pairs = [  # (text side, codec side)
            *((token, NO_CODE) for token in ids[:3]),
            *((config.tts_pad_token_id, token) for token in (*thinking, code("think_eos"), voice)),
            *((token, code("pad")) for token in (config.tts_bos_token_id, *ids[3:-5], config.tts_eos_token_id)),
            (config.tts_pad_token_id, code("bos")),
        ]
        texts, codes = torch.tensor(pairs).T
        padding = torch.tensor(config.tts_pad_token_id)
        return Prompt(
            codes,
            per_token_inputs={"text_ids": texts},
            per_token_fill={"text_ids": padding},
            tokens={"text": len(pairs)},
        )


def _is_given(cell: Any) -> bool:
    return cell is not None and not (isinstance(cell, str) and not cell)


def _reference(source: Any, notes: dict[str, str]) -> Tensor:
    """The `(1, time, 128)` log-mel spectrogram that the speaker encoder was trained on."""
    sound = load_audio(source, RATE, MAX_REFERENCE_SECONDS)
    if sound.seconds_cut >= 0.05:
        notes["audio cut"] = f"The voice of {describe(source)} is taken from its first {MAX_REFERENCE_SECONDS:g} s."
    if sound.rate_assumed:
        notes["audio rate assumed"] = f"A recording given as an array without a rate is taken to be at {RATE} Hz."
    edge = (WINDOW - HOP) // 2
    samples = pad(torch.from_numpy(sound.samples)[None], (edge, edge), "reflect")
    spectrum = torch.stft(samples, WINDOW, HOP, window=torch.hann_window(WINDOW), center=False, return_complex=True)
    return ((spectrum.abs().square() + 1e-9).sqrt().mT @ _filters()).clamp(min=1e-5).log()


@cache
def _filters() -> Tensor:
    return torch.from_numpy(mel_filter_bank(1 + WINDOW // 2, MELS, 0, RATE / 2, RATE, "slaney", "slaney")).float()
