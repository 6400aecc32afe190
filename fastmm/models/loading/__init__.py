"""Finding a checkpoint, and choosing its precision, device and attention backend. Start at `source.py`."""
