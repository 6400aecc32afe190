"""Faster or safer forms of a model's layers, which are put in place without changing its weights."""
