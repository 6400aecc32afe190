"""Noticing that another process of a run has died, which a collective over NCCL would wait for until its timeout.

A process on this machine is watched by its id, so one that is only slow or paused is never taken for dead. Another
machine counts as lost when none of its processes has touched its counter in torch.distributed's store for a while.
"""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch.distributed as dist
from accelerate.utils import gather_object

POLL_SECONDS = 0.5
SILENCE_SECONDS = 30.0  # after which another machine counts as lost
DEADLINE_SECONDS = 50.0  # from a loss, after which this process ends itself, whatever its main thread waits for

_LOST = "fastmm/lost"  # the key under which a process tells other machines what it has found
_BROKEN_CONNECTION = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


class ProcessLost(RuntimeError):
    """Another process of the run has ended, so this one cannot go on."""


@dataclass(frozen=True)
class _Process:
    machine: str  # the same for processes that see each other's ids
    pid: int

    @classmethod
    def own(cls) -> "_Process":
        machine = socket.gethostname()
        with suppress(OSError):  # containers may share a host name
            machine += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        return cls(machine, os.getpid())

    @property
    def has_ended(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


class PeerWatch:
    """Within the `with` block, which every process enters, a thread calls `on_loss` if another process dies."""

    def __init__(self, on_loss: Callable[[ProcessLost], None]) -> None:
        self._on_loss = on_loss
        self._own = _Process.own()
        self._processes: list[_Process] = []
        self._last_heard: dict[str, float] = {}  # of each other machine
        self._reported: str | None = None  # by a process on another machine
        self._stopped = threading.Event()
        self._exited = threading.Event()

    def __enter__(self) -> "PeerWatch":
        self._processes = gather_object([self._own])
        others = {process.machine for process in self._processes} - {self._own.machine}
        self._last_heard = dict.fromkeys(others, time.monotonic())
        if len(self._processes) > 1:
            threading.Thread(target=self._watch, name="fastmm-peers", daemon=True).start()
        if others:  # in a thread of its own, since a store whose machine has vanished does not answer
            threading.Thread(target=self._exchange_heartbeats, name="fastmm-heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._exited.set()

    def stop(self) -> None:
        """Let the others end from now on. A loss that is already known keeps its deadline."""
        self._stopped.set()

    def loss_behind(self, error: BaseException) -> ProcessLost | None:
        """The loss that explains `error`, if that is a collective's whose other side has gone."""
        if len(self._processes) < 2 or not isinstance(error, RuntimeError) or not _BROKEN_CONNECTION.search(str(error)):
            return None
        time.sleep(POLL_SECONDS)  # its connections close before it has quite ended
        return _loss(self._ended() or "Another process")

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            if who := self._ended() or self._reported:
                self._reported = who
                self._end(_loss(who), DEADLINE_SECONDS)
                return
            for machine, heard in self._last_heard.items():
                if time.monotonic() - heard > SILENCE_SECONDS:
                    rank = [process.machine for process in self._processes].index(machine)
                    self._end(_loss(f"Process {rank}, on another machine,"), DEADLINE_SECONDS - SILENCE_SECONDS)
                    return

    def _ended(self) -> str | None:
        for rank, process in enumerate(self._processes):
            if process.machine == self._own.machine and process.has_ended:
                return f"Process {rank} (pid {process.pid})"
        return None

    def _end(self, loss: ProcessLost, seconds: float) -> None:
        self._on_loss(loss)
        if not self._exited.wait(seconds):
            with suppress(OSError):  # not through the logger, which asks the store
                print(f"fastmm: {loss}", file=sys.stderr, flush=True)
            os._exit(1)

    def _exchange_heartbeats(self) -> None:
        store = dist.distributed_c10d._get_default_store()
        counts = dict.fromkeys(self._last_heard, 0)
        with suppress(RuntimeError):  # the store has gone with its process, and silence follows
            store = store.clone() if hasattr(store, "clone") else store  # the main thread may be waiting on its own
            while not self._exited.wait(2 * POLL_SECONDS):
                store.add(f"fastmm/alive/{self._own.machine}", 1)
                for machine, before in counts.items():
                    counts[machine] = store.add(f"fastmm/alive/{machine}", 0)
                    if counts[machine] != before:
                        self._last_heard[machine] = time.monotonic()
                key = f"{_LOST}/{self._processes[0].pid}"  # a launcher that restarts its processes keeps its store
                if self._reported is not None:
                    store.set(key, self._reported)
                elif store.check([key]):
                    self._reported = store.get(key).decode()


def _loss(who: str) -> ProcessLost:
    return ProcessLost(
        f"{who} has ended in the middle of the run, so the others stop too. If it printed no error, it was killed, "
        "most often for lack of host memory. Start the run again, and resume from the last whole checkpoint."
    )
