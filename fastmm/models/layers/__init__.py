"""Faster or numerically safer forwards for a model's layers. None of them changes a weight."""
