"""From a dataset row to messages to a `Prompt`."""
