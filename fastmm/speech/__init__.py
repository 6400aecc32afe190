"""GRPO for text-to-speech: rewards that listen, and evaluation."""

from fastmm.speech.evaluation import SpeechEvaluation
from fastmm.speech.intelligibility import Intelligibility
from fastmm.speech.scorer import HttpScorer, ScorerError
from fastmm.speech.speaking import speak

__all__ = ["HttpScorer", "Intelligibility", "ScorerError", "SpeechEvaluation", "speak"]
