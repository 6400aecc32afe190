"""What a model's states take, and what the engine may spend on them. Start at `budgets.py`."""
