"""Qwen3-TTS, which transformers does not have: the talker, its code predictor and the vocoder."""
