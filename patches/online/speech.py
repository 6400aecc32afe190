"""What differs when the policy speaks.

A speech model makes a frame of several codes at each step. TRL sees code 0 as the completion's tokens, and each row's
`Sample` keeps the whole frames.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fastmm.models.structure import ModelStructure
from fastmm.patches.online.adapter import Batch, Tools, TrlAdapter
from fastmm.patches.online.rows import Messages, RowLoader, announced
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
        return announced(conversation.encoded)


def listen(structure: ModelStructure, completions: Sequence[Completion], texts: list[Any]) -> Batch:
    """The sound that a speech model's rewards are given, and nothing for any other model.

    TRL has decoded the codes as if they were words. Those `texts` are replaced by how long each sound is.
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
    """For releases that decode the tokens once more for their logs. A speech model's codes are no words."""
    return given_to_rewards if ModelStructure(trl.model).frames else decoded
