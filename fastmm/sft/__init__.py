"""Rows with given completions: the collators for supervised and preference training, and their labels."""
