"""How fastmm speaks to its user: through the `fastmm` logger, which prints to standard error."""

import hashlib
import logging
import multiprocessing
import os
import sys
from collections import Counter


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each message, because notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"fastmm: {record.getMessage()}", file=sys.stderr, flush=True)


class _OneRank(logging.Filter):
    """Under DDP, lets a message through only in the first process that has it.

    That need not be rank 0, which would know nothing of a bad row in another process's share of the data.
    """

    def __init__(self) -> None:
        super().__init__()
        self._repeats: Counter[str] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        distributed = sys.modules.get("torch.distributed")
        is_connected = distributed is not None and distributed.is_available() and distributed.is_initialized()
        # A data loader's worker must not use the connection that it has inherited.
        if distributed is None or not is_connected or multiprocessing.current_process().daemon:
            return os.environ.get("RANK", "0") in ("0", "-1")

        topic = getattr(record, "topic", None) or record.getMessage()
        digest = hashlib.sha256(ascii(topic).encode()).hexdigest()
        self._repeats[digest] += 1
        try:
            store = distributed.distributed_c10d._get_default_store()
            return store.add(f"fastmm/{digest}/{self._repeats[digest]}", 1) == 1
        except RuntimeError:  # the process that held the store has ended
            return True


logger = logging.getLogger("fastmm")
if not logger.handlers:
    _handler = _Stderr()
    _handler.addFilter(_OneRank())
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False

_said: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Warn, once per run. Messages whose numbers vary give a `topic`, and only the first is shown."""
    topic = topic or message
    if topic not in _said:
        _said.add(topic)
        logger.warning(message, extra={"topic": topic})
