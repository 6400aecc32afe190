"""Saving and loading an adapter with what it was trained on: the base weights, the added tokens and the processor."""
