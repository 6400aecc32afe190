"""Keeping every finished step, however a run ends. It serves any `transformers.Trainer`. Start at `loop.py`."""
