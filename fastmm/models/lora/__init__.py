"""Which layers get LoRA, and with which options."""
