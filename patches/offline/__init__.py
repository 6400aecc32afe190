"""Patches for TRL's trainers of given completions, which today means `SFTTrainer`. Start at `sft.py`."""
