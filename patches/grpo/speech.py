"""What differs when the policy speaks. TRL sees code 0 as the completion's tokens.

Each token's whole frame travels where TRL keeps vLLM's `sampling_mask`, so TRL pads, shuffles and cuts it with the row.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastmm.engine.engine import ScoringBatch
from fastmm.models.structure import ModelStructure
from fastmm.notices import warn_once
from fastmm.patches.grpo.rows import Intake
from fastmm.prompts.prompt import Prompt
from fastmm.prompts.utterance import SpeechPromptBuilder
from fastmm.speech.evaluation import describe
from fastmm.speech.speaking import waveform


class SpeechIntake(Intake):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        for name in ("use_vllm", "tools", "rollout_func", "environment_factories"):
            if getattr(trainer, name):
                raise ValueError(f"{name} cannot be used with a speech model, which fastmm samples from itself.")
        self._base = ModelStructure(trainer.model).base
        self._speech = SpeechPromptBuilder(trainer.processing_class, self._base.config, self.encoder.budget)
        trainer.eos_token_ids = [self._base.end_code]

    def prepare(self, row: Mapping[str, Any]) -> Any:
        return self._speech.utterance(row)

    def encode(self, prompt: Any, tools: Any) -> Prompt:
        for topic, note in prompt.encoded.notes.items():
            warn_once(note, topic)
        return prompt.encoded

    def listen(self, texts: list[Any]) -> dict[str, Any]:
        """What the rewards are given. `texts`, which TRL has made of the codes as if they were words, are put right."""
        waveforms = [waveform(self._base, completion) for completion in self._trainer.fastmm.completions]
        texts[:] = [describe(sound, self._base.vocoder.sample_rate) for sound in waveforms]
        return {"waveforms": waveforms, "sample_rate": self._base.vocoder.sample_rate}


def replaying(rows: ScoringBatch) -> ScoringBatch:
    frames = rows.candidates
    for row, length in enumerate(rows.lengths):
        if frames is None or not frames[row, :length, 0].equal(rows.tokens[row, :length]):
            raise RuntimeError(
                "The frames that are replayed do not begin with the codes that were sampled. A subclass must pass "
                "sampling_mask=inputs['sampling_mask'] on, and must not change completion_ids."
            )
    return replace(rows, candidates=None, frames=frames)
