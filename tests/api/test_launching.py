"""`fastmm.launch`. `tests/release/test_launcher.py` has the commands that use it."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch
from trl import GRPOConfig

import fastmm
from fastmm.api import launching
from fastmm.utils import processes


@pytest.mark.slow
def test_a_closure_runs_in_each_process_and_the_first_one_prints_and_answers(capsys):
    factor, handler = 10, signal.getsignal(signal.SIGINT)

    def work(offset):
        processes.connect()
        print(f"é from {processes.index()}")
        sockets = psutil.Process().parent().net_connections()
        sockets = [own for own in sockets if own.laddr.port == int(os.environ["MASTER_PORT"])]
        assert {own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        return processes.gather((factor * processes.index() + offset, os.getpid()))

    (first, first_pid), (second, second_pid) = fastmm.launch(work, 1, processes=2)
    assert (first, second) == (1, 11) and len({first_pid, second_pid, os.getpid()}) == 3
    assert capsys.readouterr().out == "é from 0\n" and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.release
def test_the_first_error_is_raised_with_its_traceback_and_not_the_others_lost_connection():
    def work():
        processes.connect()
        if processes.index() == 1:
            raise KeyError("mine")
        processes.gather(None)

    with pytest.raises(KeyError, match="mine") as caught:
        fastmm.launch(work, processes=2)
    assert 'raise KeyError("mine")' in str(caught.value.__cause__)


@pytest.mark.release
def test_a_later_ctrl_c_ends_processes_that_do_not_stop(monkeypatch, tmp_path):
    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        processes.connect()
        processes.gather(None)
        for _ in range(120):
            if processes.is_first():
                os.kill(os.getppid(), signal.SIGINT)
            time.sleep(1)
        finished.touch()

    monkeypatch.setattr(launching, "KILL_AFTER_SECONDS", 1.5)
    finished = tmp_path / "finished"
    with pytest.raises(KeyboardInterrupt):
        fastmm.launch(deaf, processes=2)
    assert not finished.exists()


def test_one_process_is_this_one():
    assert fastmm.launch(os.getpid, processes=1) == os.getpid()


@pytest.mark.parametrize(
    ("make", "message"),
    [(threading.Lock, "cannot pickle '_thread.lock'"), (lambda: GRPOConfig("unused"), "a GRPOConfig knows the number")],
)
def test_what_belongs_to_this_process_is_refused_before_any_starts(make, message, monkeypatch):
    monkeypatch.setattr(launching, "_start", None)
    outside = make()
    with pytest.raises(ValueError, match=f"{message}.*Make that inside it"):
        fastmm.launch(lambda: outside, processes=2)


def test_a_build_of_torch_without_nccl_uses_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for has_nccl, expected in ((True, 2), (False, 1)):
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda has_nccl=has_nccl: has_nccl)
        assert launching.count_to_run(None) == expected
