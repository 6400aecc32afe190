import signal

import pytest
import torch

from fastmm.patches.trainer.recovery import output_dir
from support import killed
from support.pairs import in_a_pair, results_of_a_pair

pytestmark = pytest.mark.slow
release = pytest.mark.release


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    return results_of_a_pair(killed.train, checkpoint("qwen2_5_vl"), tmp_path_factory.mktemp("unbroken"))[0][0]


@pytest.mark.parametrize(
    "victim, other, is_far",
    [
        pytest.param(0, "saves", False, marks=release),
        pytest.param(1, "saves", False, marks=release),
        pytest.param(0, "goes on", False, marks=release),
        (1, "is busy", False),
        pytest.param(0, "is stuck", False, marks=release),
        pytest.param(0, "is busy", True, marks=release),
        pytest.param(1, "is busy", True, marks=release),
    ],
)
def test_a_killed_process_ends_the_other_and_the_run_resumes(checkpoint, tmp_path, unbroken, victim, other, is_far):
    folder = checkpoint("qwen2_5_vl")
    ended = in_a_pair(killed.train, folder, tmp_path, killed.Kill(victim, other), None, is_far, timeout=60)
    survivor = ended[1 - victim]
    assert (ended[victim].code, survivor.code) == (-signal.SIGKILL, 1), survivor.printed
    who = f"Process {victim}, on another machine," if is_far else f"Process {victim} (pid"
    assert who in survivor.printed and "resume from the last whole checkpoint" in survivor.printed

    found = output_dir.checkpoints(tmp_path)
    assert [output_dir.fault_of(one) for one in found] == [None] * (3 if other == "saves" else 2)
    (resumed, _), printed = results_of_a_pair(killed.train, folder, tmp_path, None, True)
    assert f"Resuming from {found[-1]}" in printed and not list(tmp_path.glob("_checkpoint-*"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
