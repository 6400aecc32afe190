"""The parts of a step that differ for a text-to-speech model.

A speech model makes a frame of several codes at each step. TRL sees code 0 as the completion's tokens, and each row's
`Sample` keeps the whole frames.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fastmm.data.placement import warn_notes
from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import Tools, TrlAdapter
from fastmm.patches.online.rows import Messages, RowLoader
from fastmm.patches.trainer.adapter import Batch
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.utterance import SpeechPromptBuilder, Utterance
from fastmm.speech.evaluation import describe_waveform
from fastmm.speech.speaking import waveform
from fastmm.training.scoring import FRAMES_LOST
from fastmm.training.types import Completion


class SpeechRowLoader(RowLoader):
    """Loads rows that hold a sentence and a voice."""

    def __init__(self, trl: TrlAdapter) -> None:
        super().__init__(trl)
        other_samplers = {
            "use_vllm": trl.uses_vllm,
            "environment_factory": trl.has_environments,
            "tools": trl.tools,
            "rollout_func": trl.has_rollout_func,
        }
        for name, is_used in other_samplers.items():
            if is_used:
                raise ValueError(f"{name} cannot be used with a speech model, which fastmm samples from itself.")
        config = ModelStructure(trl.model).base.config
        self._speech_builder = SpeechPromptBuilder(trl.processor, config, self.builder.budget)

    def decode(self, row: Mapping[str, Any]) -> Utterance:
        return self._speech_builder.utterance(row)

    def encode(self, conversation: Messages, tools: Tools, row: Mapping[str, Any]) -> Prompt:
        assert isinstance(conversation, Utterance)
        warn_notes(conversation.encoded.notes)
        return conversation.encoded


def listen(structure: ModelStructure, completions: Sequence[Completion], texts: list[Any]) -> Batch:
    """Return the waveforms and the sample rate for a speech model's reward functions, and {} for any other model.

    TRL has decoded the codes as if they were words. Each of those `texts` is replaced by its sound's duration.
    """
    if not structure.frames:
        return {}
    if any(completion.frames is None for completion in completions):
        raise RuntimeError(FRAMES_LOST)
    sample_rate = structure.base.vocoder.sample_rate
    waveforms = [waveform(structure.base, completion) for completion in completions]
    texts[:] = [describe_waveform(sound, sample_rate) for sound in waveforms]
    return {"waveforms": waveforms, "sample_rate": sample_rate}


def texts_to_log(trl: TrlAdapter, given_to_rewards: list[Any], decoded: list[str]) -> list[Any]:
    """Return the texts to log, on releases that decode the tokens for that. Speech codes do not decode to words."""
    return given_to_rewards if ModelStructure(trl.model).frames else decoded
