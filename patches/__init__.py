"""The only code that knows TRL's internals. `edits.py` lists what changes, and `seams.py` holds what it calls."""
