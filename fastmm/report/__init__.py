"""The HTML report of a run or an evaluation, and the log that it is made from."""
