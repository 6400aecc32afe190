"""TRL's trainers that sample, on a `Policy`: GRPO, RLOO and distillation. Start at `hooks.py`."""
