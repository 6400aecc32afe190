"""Files and datasets -> TRL's rows -> messages with their media, without a model. Start at `loading.py`."""
