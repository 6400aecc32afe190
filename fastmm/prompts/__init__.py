"""Messages -> `Prompt`, with a model's processor. Start at `reader.py`, the one way from a row to a `Prompt`."""
