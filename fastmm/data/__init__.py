"""Files and datasets in any known layout, to rows. Start at `loading.py`."""
