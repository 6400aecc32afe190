"""`launch`: call a function in one process for each GPU, with PyTorch's elastic launcher.

The processes are new interpreters, because a notebook's kernel has usually initialised CUDA and cannot fork.
"""

import codecs
import logging
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
import torch

from fastmm.api import worker
from fastmm.utils import processes as group

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

Result = TypeVar("Result")

KILL_AFTER_SECONDS = 10.0  # a further Ctrl-C this long after the first ends the processes at once
_POLL_SECONDS = 0.1
_HOST = "127.0.0.1"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def launch(function: Callable[..., Result], *args: object, processes: int | None = None) -> Result:
    """Call `function(*args)` in one process for each visible GPU, and return the first process's result.

    The function and all that it refers to are copied into each process, so it must load its own model and build its own
    config. With one process, or under another launcher, it is simply called here.
    """
    count = count_to_run(processes)
    if count == 1 or group.launched_count() is not None:
        return function(*args)
    return call_in_processes(count, function, *args, shows_every_print=False)


def visible_gpus() -> int:
    """The number of GPUs that can train together. Counting them starts no CUDA context."""
    gpus = torch.cuda.device_count()
    can_connect = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return gpus if can_connect else min(gpus, 1)


def count_to_run(asked: int | None, name: str = "processes=", on_cpu: bool = False) -> int:
    """The number of a job's processes: an outer launcher's, or as `asked`, or one for each GPU. Errors use `name`."""
    launched, gpus = group.launched_count(), 0 if on_cpu else visible_gpus()
    if asked is None:
        return launched or max(gpus, 1)
    if not isinstance(asked, int) or asked < 1:
        raise ValueError(f"{name}{asked!r} must be a whole number, from 1. Leave it out for one on each GPU.")
    if launched not in (None, asked):
        raise ValueError(f"{name}{asked} is given under a launcher that has started {launched}. Leave it out.")
    if launched is None and 0 < gpus < asked:
        raise ValueError(f"{name}{asked} needs a GPU for each, and {gpus} can be used. Ask for at most {gpus}.")
    return asked


def call_in_processes(
    count: int, function: Callable[..., Result], *args: object, shows_every_print: bool = True, advice: str = ""
) -> Result:
    """Start the processes and wait for them. Raise the error that came first, or say which one was killed.

    `advice` ends the message about a killed one.
    """
    is_redirected = sys.stdout is not sys.__stdout__  # as in a notebook, which does not show what a child prints
    with tempfile.TemporaryDirectory(prefix="fastmm-launch-") as name:
        files = worker.Files(Path(name))
        files.write_call(worker.Call(function, args, shows_every_print), is_redirected)
        with _noting_signals() as signals, _relaying(files) as relay, _without_elastics_logs():
            launcher = _start(count, files)
            stop = _Stop(files)
            while wait([launcher], _POLL_SECONDS).not_done:
                relay()
                stop.pass_on(signals)
        failures = launcher.result()
        if signals:
            raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])
        if failures:
            raise _root_cause(failures, files, advice)
        return files.read_result()


def _start(count: int, files: worker.Files) -> "Future[Mapping[int, ProcessFailure]]":
    """Run the elastic launcher in a thread.

    In the main thread it would take over the signals, and kill a process that is still saving 30 s after a Ctrl-C.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    store = _store_on_loopback()
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        max_restarts=0,
        run_id=files.folder.name,
        rdzv_backend="static",
        rdzv_endpoint=f"{_HOST}:{store.port}",
        rdzv_configs={"rank": 0},
        local_addr=_HOST,
        logs_specs=DefaultLogsSpecs(str(files.folder)),
    )
    failures: Future[Mapping[int, ProcessFailure]] = Future()

    def run(_store: object) -> None:  # which serves for as long as this runs
        try:
            elastic_launch(config, sys.executable)(*files.arguments())
            failures.set_result({})
        except ChildFailedError as error:
            failures.set_result(error.failures)
        except BaseException as error:  # noqa: BLE001 (the main thread raises it)
            failures.set_exception(error)

    threading.Thread(target=run, args=[store], name="fastmm-launcher", daemon=True).start()
    return failures


def _store_on_loopback() -> "torch.distributed.TCPStore":
    """The store through which the processes meet. The launcher shares it. Its own would listen on every interface."""
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(
        _HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


class _Stop:
    """Passes the first stop signal on to each process, also to one that starts later."""

    def __init__(self, files: worker.Files) -> None:
        self._files = files
        self._told: set[psutil.Process] = set()
        self._began: float | None = None
        self._seen = 0

    def pass_on(self, signals: list[int]) -> None:
        if not signals:
            return
        self._began = self._began or time.monotonic()
        is_repeated = signal.SIGINT in signals[self._seen :] and time.monotonic() - self._began > KILL_AFTER_SECONDS
        self._seen = len(signals)
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if str(self._files.folder) not in child.cmdline():
                    continue
                if is_repeated:
                    child.kill()
                elif child not in self._told:
                    self._told.add(child)
                    child.send_signal(signals[0])


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Collect the stop signals in a list. The processes have sessions of their own, so a terminal's miss them."""
    signals: list[int] = []
    with ExitStack() as stack:
        for number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if handler not in (None, signal.SIG_IGN):
                signal.signal(number, lambda number, _: signals.append(number))
                stack.callback(signal.signal, number, handler)
        yield signals


@contextmanager
def _relaying(files: worker.Files) -> Iterator[Callable[[], None]]:
    """Yield a function that prints here what the processes have added to their output files, if they have those."""
    with ExitStack() as stack:
        paths = {name: path for name, path in files.outputs.items() if path.exists()}
        sources = {name: stack.enter_context(path.open("rb")) for name, path in paths.items()}
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in paths}

        def relay() -> None:
            for name, source in sources.items():
                if text := decoders[name].decode(source.read()):
                    print(text, end="", file=getattr(sys, name), flush=True)

        stack.callback(relay)
        yield relay


@contextmanager
def _without_elastics_logs() -> Iterator[None]:
    """Silence the launcher's account of pids and signals. Each of its loggers has a level of its own."""
    import torch.distributed.launcher.api  # noqa: F401 (which makes them)

    prefixes = ("torch.distributed.elastic", "torch.distributed.launcher")
    with ExitStack() as stack:
        for name in [name for name in logging.root.manager.loggerDict if name.startswith(prefixes)]:
            own = logging.getLogger(name)
            stack.callback(setattr, own, "disabled", own.disabled)
            own.disabled = True
        yield


def _root_cause(failures: "Mapping[int, ProcessFailure]", files: worker.Files, advice: str) -> Any:
    """The error to raise. Once one process has failed, the others fail too, or get the launcher's SIGTERM."""
    first_seen = min(failure.timestamp for failure in failures.values())
    errors = files.read_errors()
    silent = [index for index, own in failures.items() if own.timestamp == first_seen and index not in errors]
    killed = [index for index in silent if failures[index].exitcode != -signal.SIGTERM]
    index = next(iter([*killed, *errors, *silent]))
    if index in errors:
        error = errors[index].restored()
        if isinstance(error, Exception):
            return error
        how = f"was stopped ({errors[index].summary.rstrip(': ')})"
    elif (code := failures[index].exitcode) < 0:
        how = f"was killed by {failures[index].signal_name()}"
        how += ", as when the machine runs out of memory" if code == -signal.SIGKILL else ""
    else:
        how = f"ended with status {code}"
    return ChildProcessError(f"Process {index} {how}. The others have been stopped. {advice}".strip())
