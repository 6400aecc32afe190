"""What every trainer on a `Policy` has: its settings, set-up, rows, reference, logs, checks for faults and recovery."""
