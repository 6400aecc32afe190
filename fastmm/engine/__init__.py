"""Generating completions and scoring them, with one prefill for each prompt. Start at `engine.py`."""
