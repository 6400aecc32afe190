"""GRPO for text-to-speech: sampling, rewards that score waveforms, and evaluation during training."""

from fastmm.speech.evaluation import SpeechEvaluation
from fastmm.speech.intelligibility import Intelligibility
from fastmm.speech.scorer import HttpScorer, ScorerError
from fastmm.speech.speaking import speak

__all__ = ["HttpScorer", "Intelligibility", "ScorerError", "SpeechEvaluation", "speak"]
