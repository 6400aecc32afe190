"""The processes that run one job: which this one is, and how they exchange values and errors.

In one process every function here does the plain thing. The exchanges are collective: every process must call them.
"""

import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

Value = TypeVar("Value")

_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_POLL_SECONDS = 0.02
_TIMEOUT = timedelta(hours=2)  # of an exchange. NCCL's own 10 minutes can pass while another ends a long evaluation


def launched_count() -> int | None:
    """How many processes a launcher has started for this job, or None if no launcher started this one."""
    for name in _SIZE_VARIABLES:
        if os.environ.get(name):
            return int(os.environ[name])
    return 1 if "ACCELERATE_DYNAMO_MODE" in os.environ else None  # all that `accelerate launch` tells a single process


def connect() -> None:
    """Connect to the launcher's other processes, unless a trainer's config or the loader has done so."""
    if int(os.environ.get("WORLD_SIZE") or 1) > 1 and not _is_connected():
        from accelerate import PartialState

        PartialState(cpu=not torch.accelerator.is_available(), timeout=_TIMEOUT)


def count() -> int:
    return distributed.get_world_size() if _is_connected() else 1


def index() -> int:
    return distributed.get_rank() if _is_connected() else 0


def is_first() -> bool:
    return index() == 0


def gather(value: Value) -> list[Value]:
    """Each process's value, in their order."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[None]:
    """If the block raises in one process, it does in all, once all have left it. It must hold no other exchange."""
    try:
        yield
    except Exception as error:
        if count() > 1:
            gather(SentError.of(error))
        raise
    for sent in gather(None):
        if sent is not None:
            raise sent.restored()


def in_first(work: Callable[[], Value]) -> Value:
    """Do `work` in the first process, while the others wait. Every process gets its result, or its error."""
    with together():
        result: Any = work() if is_first() else None
    return gather(result)[0]


def all_arrive(seconds: float) -> bool:
    """Wait for every process to call this, and say whether they all did in time. All that came get the same answer.

    Unlike a barrier, it does no harm when some never come, or are in another exchange.
    """
    if count() == 1:
        return True
    store = distributed.distributed_c10d._get_default_store()
    meeting = int(store.compare_set("fastmm/meeting", "", "0"))
    verdict = f"fastmm/meeting/{meeting}/verdict"
    is_last = store.add(f"fastmm/meeting/{meeting}/arrived", 1) == count()
    deadline = time.monotonic() + seconds
    while not (is_last or store.check([verdict]) or time.monotonic() > deadline):
        time.sleep(_POLL_SECONDS)
    store.compare_set("fastmm/meeting", str(meeting), str(meeting + 1))
    return store.compare_set(verdict, "", "all" if is_last else "some") == b"all"


def wait_for_first(seconds: float) -> None:
    """Wait until the first process has called this as often, for at most that long. The first waits for nobody."""
    if count() == 1:
        return
    store = distributed.distributed_c10d._get_default_store()
    deadline = time.monotonic() + seconds
    with suppress(RuntimeError):  # the store has gone with the first process
        calls = store.add(f"fastmm/waits/{index()}", 1)
        while store.add("fastmm/waits/0", 0) < calls and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


class RemoteTraceback(Exception):
    """The traceback of an error in another process, as the cause of its copy in this one."""


@dataclass(frozen=True)
class SentError:
    """An exception on its way to another process. Pickling alone would lose its traceback, and fails for some."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "SentError":
        try:
            pickled = pickle.dumps(error)
        except Exception:  # noqa: BLE001 (a user's exception may hold anything)
            pickled = b""
        return cls(pickled, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def restored(self) -> Any:
        try:
            error = pickle.loads(self.pickled)
        except Exception:  # noqa: BLE001 (its constructor may need other arguments)
            error = RuntimeError(self.summary)
        error.__cause__ = RemoteTraceback(f"\n{self.traceback}")
        return error


def _is_connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()
