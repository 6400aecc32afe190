import socket

import pytest
import torch
import trl
from packaging.version import Version

from support import oracle, other_trainers_in_two, two_processes
from support.processes import python


def in_two_processes(*script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python(*launch, "-m", *script, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
@pytest.mark.skipif(Version(trl.__version__) < Version("1.15"), reason="not every trainer is patched")
def test_each_other_trainer_in_two_processes_makes_the_update_of_one(checkpoint, tmp_path):
    in_two_processes("support.other_trainers_in_two", checkpoint("qwen2_5_vl"), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for method, change in first.items():
        assert oracle.relative_error(change, other_trainers_in_two.run(method, checkpoint("qwen2_5_vl"), 1)) < 1e-4, (
            method
        )


@pytest.mark.slow
def test_two_processes_end_with_the_weights_of_one_and_say_each_thing_once(checkpoint, tmp_path):
    printed = in_two_processes("support.two_processes", checkpoint("qwen2_5_vl"), tmp_path)
    for message in ("before they connect", "from both", "from the second", "on one topic"):
        assert printed.count(f"fastmm: A notice {message}") == 1, message
    runs = len(two_processes.CASES) + 4  # and the resampling, the unbroken, the stopped and the resumed one
    assert printed.count("on CPU in 2 processes") == printed.count("runs on the shared path") == runs
    assert printed.count("checkpoint-3 before stopping") == 1

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, case in two_processes.CASES.items():
        assert oracle.relative_error(first[name], two_processes.run(checkpoint("qwen2_5_vl"), 1, **case)) < 1e-4, name
