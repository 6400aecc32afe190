"""The `fastmm` logger, which prints to standard error, and `warn_once`."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store


class _Stderr(logging.Handler):
    """Writes above any progress bar. It looks `sys.stderr` up for each message, because notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(f"fastmm: {record.getMessage()}", file=sys.stderr)
        sys.stderr.flush()


class _OneRank(logging.Filter):
    """Under DDP, prints each message on one rank only: the first that logs it.

    Rank 0 alone would not do, because it never sees a bad row in another rank's share of the data.
    """

    def __init__(self) -> None:
        super().__init__()
        self._repeats: Counter[str] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        store = _shared_store()
        if store is None:
            return os.environ.get("RANK", "0") in ("0", "-1")

        topic = getattr(record, "topic", None) or record.getMessage()
        digest = hashlib.sha256(ascii(topic).encode()).hexdigest()
        self._repeats[digest] += 1
        try:
            return store.add(f"fastmm/{digest}/{self._repeats[digest]}", 1) == 1
        except RuntimeError:  # the process that held the store has ended
            return True


def _shared_store() -> Store | None:
    """Return torch.distributed's key-value store, or None before it is initialised. This imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    if sys.modules["torch.utils.data"].get_worker_info() is not None:  # a worker must not use its parent's connection
        return None
    return distributed.distributed_c10d._get_default_store()


logger = logging.getLogger("fastmm")
if not logger.handlers:
    _handler = _Stderr()
    _handler.addFilter(_OneRank())
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False

_said: set[str] = set()


def begin_run() -> None:
    """Forget which notices have been given, so that the next run in this process gets its own."""
    _said.clear()


def warn_once(message: str, topic: str | None = None) -> None:
    """Warn, once per run. Messages whose numbers vary give a `topic`, and only the first is shown."""
    topic = topic or message
    if topic not in _said:
        _said.add(topic)
        logger.warning(message, extra={"topic": topic})
