"""The only code that knows the inside of TRL. `grpo/hooks.py` shows a step, and `grpo/edits.py` lists what changes."""
