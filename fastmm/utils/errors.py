"""`RowError`, and the note that attributes an exception to the user's own code."""

from collections.abc import Iterator
from contextlib import contextmanager

_NOTE = "This was raised by "


class RowError(ValueError):
    """A dataset row cannot be used as it is."""


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Note on any exception in the block that `name` raised it. A `RowError` needs no note."""
    try:
        yield
    except RowError:
        raise
    except Exception as error:
        vars(error).setdefault("__notes__", []).append(f"{_NOTE}{name}.")  # Python 3.10 has no `add_note`
        raise


def is_from_users_code(error: BaseException) -> bool:
    """Whether `users_code` has marked the error, so that a command should show its traceback."""
    return any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ()))
