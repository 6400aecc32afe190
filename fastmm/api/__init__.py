"""What a user calls: the loader, `get_peft_model`, `generate` and `evaluate`."""
