"""How fastmm speaks to its user: through the `fastmm` logger, which prints to standard error."""

import functools
import logging
import sys


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each message, because notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"fastmm: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("fastmm")
if not logger.handlers:
    logger.addHandler(_Stderr())
    logger.setLevel(logging.INFO)
    logger.propagate = False


@functools.cache
def notice(message: str) -> None:
    """Warn, once per process for each distinct message."""
    logger.warning(message)
