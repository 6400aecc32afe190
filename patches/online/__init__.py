"""TRL's sampling trainers on a `Policy`. `hooks.py` shows one step, and `edits.py` lists where TRL calls it."""
