"""Editing the methods of an installed class. Nothing here knows GRPO or TRL."""
