"""Sharing one card between processes: they load, compile and warm up at once, and each is timed with the card alone."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TextIO

LOCK = "GPU_CHECK_LOCK"  # the variable that names the file to lock. Without it, nothing is shared.


def share() -> None:
    """Wait until no process is being timed, and let none be until this one ends or calls `leave` or `take`."""
    _lock(fcntl.LOCK_SH)


def take() -> None:
    """Wait until no other process uses the card, and keep it."""
    _lock(fcntl.LOCK_EX)


def leave() -> None:
    """Stop using the card."""
    if LOCK in os.environ:
        fcntl.flock(_file(os.environ[LOCK]), fcntl.LOCK_UN)


@contextmanager
def alone() -> Iterator[None]:
    """Have the card alone for the block."""
    take()
    try:
        yield
    finally:
        share()


def _lock(operation: int) -> None:
    """Whoever waits holds the queue, so that a process which keeps coming back cannot pass it for ever."""
    if LOCK in os.environ:
        leave()
        queue = _file(f"{os.environ[LOCK]}.queue")
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(_file(os.environ[LOCK]), operation)
        fcntl.flock(queue, fcntl.LOCK_UN)


@cache
def _file(path: str) -> TextIO:
    return open(path, "a")
