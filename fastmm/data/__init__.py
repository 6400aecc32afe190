"""Turns files and datasets in any known layout into TRL's rows. Start at `loading.py`."""
