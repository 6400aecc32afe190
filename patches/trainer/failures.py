"""Errors that end all the processes of a run at the same point."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import gather_object


@contextmanager
def failing_together(kind: type[Exception]) -> Iterator[None]:
    """If the block raises `kind` in one process, it does in all. Every process must enter it."""
    fault = None
    try:
        yield
    except kind as error:
        fault = error
    for message in gather_object([fault and str(fault)]):
        if message is not None:
            raise fault or kind(message)
