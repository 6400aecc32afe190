import socket

import pytest
import torch

from support import oracle, two_processes
from support.processes import python


@pytest.mark.slow
def test_two_processes_end_with_the_weights_of_one(checkpoint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    python(*launch, "-m", "support.two_processes", checkpoint("qwen2_5_vl"), tmp_path, GLOO_SOCKET_IFNAME="lo")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, case in two_processes.CASES.items():
        assert oracle.relative_error(first[name], two_processes.run(checkpoint("qwen2_5_vl"), 1, **case)) < 1e-4, name
