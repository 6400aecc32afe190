"""Supervised fine-tuning before GRPO: helpers for TRL's `SFTTrainer`."""
