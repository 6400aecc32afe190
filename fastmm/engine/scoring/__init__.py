"""Log-probs of whole completions, and their gradient through the shared prefix. Start at `shared_forward.py`."""
