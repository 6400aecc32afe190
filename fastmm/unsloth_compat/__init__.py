"""Unsloth's and vLLM's names for things, and their arguments that fastmm accepts and does not use."""
