"""Fused replacements for a decoder's modules during decoding. Start at `search.py`."""
