"""Decoding completions token by token, on top of prefilled prompts. Start at `scheduler.py`."""
