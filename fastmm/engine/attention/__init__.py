"""Attention and recurrent layers that start from a recorded prefix. Start at `backend.py`."""
