"""A process that `launch` has started, and the files through which it gets its call and gives its answer.

Nothing heavy is imported until the process has its environment.
"""

import linecache
import marshal
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import cloudpickle
import psutil

if TYPE_CHECKING:
    from fastmm.utils.processes import SentError

_START = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as worker; worker.main(*sys.argv[1:3])"
_EXIT_SECONDS = 15.0  # for exit handlers after a failure. NCCL's, or a hanging reward's thread, may never end
_WATCH_SECONDS = 1.0
_SAVING_SECONDS = 300.0  # for a process without a launcher, which may be waiting for another that has ended


@dataclass(frozen=True)
class Call:
    """What each process is to do."""

    function: Callable[..., object]
    args: tuple[object, ...]
    shows_every_print: bool  # or else only the first process's standard output is shown


class _Pickler(cloudpickle.Pickler):
    """Copies functions that a notebook or a script defines, and refuses what belongs to one process."""

    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, CodeType):  # cloudpickle would leave a traceback without the cell's name and lines
            return _code_with_source, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
            raise TypeError(f"a model or a tensor is on {value.device}")
        if any(kind.__name__ == "TrainingArguments" for kind in type(value).__mro__):
            raise TypeError(f"a {type(value).__name__} knows the number of processes in which it was built")
        return super().reducer_override(value)


def _code_with_source(marshalled: bytes, lines: list[str]) -> CodeType:
    code = marshal.loads(marshalled)
    if lines:
        linecache.cache.setdefault(code.co_filename, (sum(map(len, lines)), None, lines, code.co_filename))
    return code


def _dump(value: object, path: Path, refusal: str) -> None:
    try:
        with path.open("wb") as file:
            _Pickler(file).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(refusal.format(error)) from error


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


@dataclass(frozen=True)
class Files:
    """The private folder of one launch."""

    folder: Path

    @property
    def outputs(self) -> dict[str, Path]:
        """Where the processes print, by the stream's name in `sys`. Without these files they print as usual."""
        return {name: self.folder / name for name in ("stdout", "stderr")}

    def arguments(self) -> list[str]:
        """The interpreter's arguments. The process finds modules where this one does."""
        return ["-u", "-c", _START, str(self.folder), str(os.getpid()), *map(str, sys.path)]

    def write_call(self, call: Call, is_redirected: bool) -> None:
        refusal = "The function uses something that cannot be copied to other processes: {}. Make that inside it."
        _dump(call, self.folder / "call", refusal)
        for path in self.outputs.values() if is_redirected else ():
            path.touch()

    def read_call(self) -> Call:
        return _load(self.folder / "call")

    def write_result(self, result: object) -> None:
        refusal = "The function has finished, and its result cannot be copied back: {}. Return plain values."
        _dump(result, self.folder / "result", refusal)

    def read_result(self) -> Any:
        return _load(self.folder / "result")

    def write_error(self, index: int, error: "SentError") -> None:
        draft = self.folder / f"draft-{index}"
        draft.write_bytes(pickle.dumps(error))
        draft.rename(self.folder / f"error-{time.time_ns()}-{index}")

    def read_errors(self) -> "dict[int, SentError]":
        """Each failed process's error, by its index, from the earliest to the latest."""
        files = sorted(self.folder.glob("error-*"))
        return {int(file.name.rpartition("-")[2]): _load(file) for file in files}


def main(folder: str, launcher: str) -> None:
    files, index = Files(Path(folder)), int(os.environ["RANK"])
    del sys.argv[1:]
    threading.Thread(target=_stop_without, args=[int(launcher)], daemon=True).start()
    _redirect(files)
    try:
        _set_up_libraries(index)
        call = files.read_call()
        if index and not call.shows_every_print:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        result = call.function(*call.args)
        if not index:
            files.write_result(result)
        _disconnect()
    except BaseException as error:  # noqa: BLE001 (the launcher raises it)
        _leave(files, index, error)


def _redirect(files: Files) -> None:
    for name, path in files.outputs.items():
        stream = getattr(sys, name)
        if path.exists():
            os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(encoding="utf-8" if path.exists() else None, errors="backslashreplace")


def _set_up_libraries(index: int) -> None:
    """Share out the cores and the GPUs, choose how the processes connect, and leave routine messages to the first."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // int(os.environ["WORLD_SIZE"]))))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # each would advise against find_unused_parameters, wrongly
    if sys.platform == "linux":  # gloo would look the host's name up, which many containers cannot
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    import datasets
    import huggingface_hub.utils
    import torch
    import transformers
    from accelerate.utils import check_cuda_p2p_ib_support

    if index < torch.cuda.device_count():  # so that "cuda" means this process's own from the start
        torch.cuda.set_device(index)
    if not check_cuda_p2p_ib_support():  # accelerate refuses such cards without these
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    if index:
        shows_downloads = not huggingface_hub.utils.are_progress_bars_disabled()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
        if shows_downloads:  # any process may be the one that downloads
            huggingface_hub.utils.enable_progress_bars()


def _disconnect() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()


def _leave(files: Files, index: int, error: BaseException) -> None:
    """Hand the error to the launcher, and exit."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [1])
    timer.daemon = True
    timer.start()
    try:
        from fastmm.utils.processes import SentError

        files.write_error(index, SentError.of(error))
    finally:  # the folder is gone if the launcher is
        sys.exit(1)


def _stop_without(launcher: int) -> None:
    """Stop, as at a SIGTERM, if the launcher is killed or its kernel restarts. Nothing else would free the GPU."""
    own = psutil.Process()
    while launcher in [parent.pid for parent in own.parents()]:
        time.sleep(_WATCH_SECONDS)
    own.terminate()
    time.sleep(_SAVING_SECONDS)
    own.kill()
