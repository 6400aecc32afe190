"""`fastmm.launch`. `tests/release/test_launcher.py` has the commands that use it."""

import os
import signal
import threading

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
