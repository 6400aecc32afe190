"""Sampling completions and scoring them, reading each prompt once. Start at `engine.py`."""
