"""How fastmm speaks to its user: through the `fastmm` logger, which prints to standard error."""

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

_said: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Warn, once per process. Messages whose numbers vary give a `topic`, and only the first is shown."""
    if (topic or message) not in _said:
        _said.add(topic or message)
        logger.warning(message)
