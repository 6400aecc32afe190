"""Reading a prompt once, and caching its encoder outputs. Start at `prefill.py`."""
