"""The error that every stage from a data file to a prompt raises."""


class RowError(ValueError):
    """A dataset row cannot be used as it is."""
