"""The error that sends a model from the shared path to the transformers fallback."""


class NotShareable(Exception):
    """The model does something that the shared path does not reproduce. The message says what."""
