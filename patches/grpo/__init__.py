"""GRPO through the engine. `hooks.py` shows one step, and `edits.py` lists where TRL is made to call it."""
