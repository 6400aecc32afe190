"""Generating and evaluating outside a trainer, through the trainer's own prompt code and engine."""
