"""Running a function in two processes over gloo, with no launcher that would watch them.

They are forked from a server that has imported the libraries, so a pair starts in a moment.
"""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fastmm.api.loader", "trl.trainer.grpo_trainer", "trl.trainer.sft_trainer", "pytest"])


@dataclass
class Ended:
    code: int | None  # None if it had to be killed at the timeout
    printed: str
    result: object


def in_a_pair(function, *args, timeout=240, count=2, packages=(), **variables):
    """Call `function(*args)` in each process, and return how each ended.

    `packages` are folders outside the environment. Libraries look for those as they load, so such a pair starts anew.
    """
    context = multiprocessing.get_context("spawn") if packages else _context
    call = pickle.dumps((function, args))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", **variables}
    variables |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": 1}
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, str(rank)) for rank in range(count)]
        processes = [context.Process(target=_run, args=(stem, variables, packages, call)) for stem in stems]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        return [
            Ended(code, stem.with_suffix(".txt").read_text(), torch.load(stem) if stem.exists() else None)
            for code, stem in zip(codes, stems, strict=True)
        ]


def results_of_a_pair(function, *args, **options):
    """What each process returned, and all that they printed."""
    ended = in_a_pair(function, *args, **options)
    assert all(one.code == 0 for one in ended), "\n".join(one.printed[-5000:] for one in ended)
    return [one.result for one in ended], "".join(one.printed for one in ended)


def _run(stem, variables, packages, call):
    log = os.open(stem.with_suffix(".txt"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update({name: str(value) for name, value in variables.items()}, RANK=stem.name, LOCAL_RANK=stem.name)
    sys.path[:0] = map(str, packages)
    function, args = pickle.loads(call)
    torch.set_num_threads(1)
    torch.save(function(*args), stem)
