"""Checking data before a run, and explaining a run that does not learn."""
