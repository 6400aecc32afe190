"""Supervised fine-tuning with TRL's `SFTTrainer`: the collator, response masking and chat templates."""
