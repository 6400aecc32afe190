"""Two machines, as two network namespaces that a veth pair joins. Neither has a route to anything else."""

import json
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import pytest
import torch

from fastmm.patches.trainer.recovery import output_dir
from support.jobs import printed_by, started, train_words, weights, write_project

ADDRESSES = ("10.203.0.1", "10.203.0.2")
LINK = "link0"
JOB = "--gradient_accumulation_steps 1 --max_steps 40 --save_steps 5 --save_total_limit 20 --held_out 3"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)


@pytest.fixture(scope="module")
def namespaces():
    names = [f"fastmm-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev {LINK}")
            ip(f"-n {name} link set {LINK} up")
            ip(f"-n {name} link set lo up")
        yield names


@contextmanager
def on_both(namespaces, folders, words):
    """The command of docs/several-gpus.md, on each machine."""
    with ExitStack() as stack:
        commands = []
        for rank, (name, folder) in enumerate(zip(namespaces, folders, strict=True)):
            inside = ["ip", "netns", "exec", name, "env", f"GLOO_SOCKET_IFNAME={LINK}", sys.executable]
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --nproc-per-node 1"
            launcher = [*inside, *torchrun.split(), "--master-addr", ADDRESSES[0], "--master-port", "29500"]
            commands.append(stack.enter_context(started(words, folder, launcher)))
        yield commands


def printed_on_both(namespaces, folders, words, status=0):
    with on_both(namespaces, folders, words) as commands:
        return "".join(command.finished(status) for command in commands)


@pytest.fixture
def folders(checkpoint, tmp_path):
    return [write_project(tmp_path / name, checkpoint("qwen2_5_vl")) for name in ("first", "second")]


def test_two_machines_with_one_disk_train_as_two_processes_on_one(namespaces, folders):
    folder = folders[0]
    printed = printed_on_both(namespaces, [folder] * 2, train_words("sft", f"{JOB} --output_dir run"))
    assert printed.count("in 2 processes") == printed.count("held-out loss is") == 1 and "do not share" not in printed
    printed_by(train_words("sft", f"{JOB} --processes 2 --output_dir local"), folder)
    torch.testing.assert_close(weights(folder / "run"), weights(folder / "local"), rtol=0, atol=0)
    assert not list(folder.glob("run/_machine*"))


def test_machines_with_their_own_disks_survive_a_kill_and_refuse_what_differs(namespaces, folders):
    words, runs = train_words("grpo", f"{JOB} --output_dir run"), [folder / "run" for folder in folders]
    with on_both(namespaces, folders, words) as (first, second):
        second.wait_for(runs[1] / "checkpoint-15")
        second.workers()[0].kill()
        assert first.wait(60) != 0 and second.wait(60) != 0
    assert "has ended in the middle of the run" in first.printed
    for checkpoint in output_dir.checkpoints(runs[1])[2:]:  # as if the second had been killed before it wrote these
        shutil.rmtree(checkpoint)

    printed = printed_on_both(namespaces, folders, words)
    assert printed.count("Resuming from run/checkpoint-10.") == printed.count("95% interval") == 1
    assert printed.count("each keeps its own checkpoints") == 1
    printed_by(train_words("grpo", f"{JOB} --processes 2 --output_dir local"), folders[0])
    for run in runs:
        torch.testing.assert_close(weights(run), weights(folders[0] / "local"), rtol=0, atol=0)
    assert [(run / "report.html").exists() for run in runs] == [True, False]
    assert len(json.loads((runs[0] / "report/held_out_after.json").read_text())["groups"]) == 3

    shutil.rmtree(runs[1])
    assert "The machines have no checkpoint in common" in printed_on_both(namespaces, folders, words, 1)
    shutil.copy(folders[1] / "0.png", folders[1] / "1.png")
    shutil.copy(folders[1] / "0.png", folders[1] / "2.png")
    printed = printed_on_both(namespaces, folders, train_words("grpo", f"{JOB} --output_dir other"), 1)
    assert "Process 1 differs from the first in data" in printed
