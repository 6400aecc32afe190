"""Unsloth's and vLLM's spellings, and the arguments that are accepted and not used."""
