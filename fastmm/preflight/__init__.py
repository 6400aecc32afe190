"""`fastmm check`: finding the faults in a dataset and a reward before a run."""
