"""The memory plan: each phase's peak, from a model's config and a run's settings. Start at `plan.py`."""
