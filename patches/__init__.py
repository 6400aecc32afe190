"""The only code that knows the inside of TRL. Start at `online/hooks.py`, which shows one step."""
