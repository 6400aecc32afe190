"""TRL's trainers of given completions, on a `Policy`: SFT, DPO and KTO. Start at `hooks.py`."""
