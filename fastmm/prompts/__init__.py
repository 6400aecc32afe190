"""Turns a dataset row into messages, and those into a `Prompt`. Start at `builder.py`."""
