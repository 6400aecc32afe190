"""Saving adapters and merged checkpoints. Start at `saving.py`."""
