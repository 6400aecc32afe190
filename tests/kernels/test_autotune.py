"""Autotuning, on a stand-in for a GPU."""

from collections import Counter

import pytest
import torch

from fastmm.cli import doctor
from fastmm.kernels import examples
from fastmm.kernels.autotune import KERNELS, Unsupported
from fastmm.kernels.layer_ops import gate
from fastmm.utils import gpu
from support.gpu_mode import gpu_mode
from support.kernels import DEVICE, DTYPES

GATE_UP = torch.linspace(-2, 2, 24).view(3, 8)
EXPECTED = torch.nn.functional.silu(GATE_UP[:, :4]) * GATE_UP[:, 4:]


@pytest.fixture
def contest(monkeypatch, tmp_path):
    """Enter a function as the gated activation's Triton kernel, alone or with a rival and a time for each."""
    monkeypatch.setenv("FASTMM_CACHE_DIR", str(tmp_path))
    counts = Counter()

    def enter(function, seconds=None):
        def candidate(*args):
            counts["calls"] += 1
            return function(*args)

        def time(work, device):
            counts["timings"] += 1
            return seconds[work.func is gate.reference]

        candidates = {"Triton": candidate} | ({"PyTorch": gate.reference} if seconds else {})
        for name, value in (("candidates", candidates), ("chosen", {}), ("problems", {})):
            monkeypatch.setattr(gate, name, value)
        patch.setattr(gpu, "seconds", time)
        counts.clear()
        torch.testing.assert_close(gate(GATE_UP, "silu"), EXPECTED)
        timings = counts.pop("timings", 0)
        counts.clear()
        torch.testing.assert_close(gate(GATE_UP, "silu"), EXPECTED)
        assert not counts["timings"]
        return "Triton" if counts["calls"] else "PyTorch", timings

    with gpu_mode(), pytest.MonkeyPatch.context() as patch:
        yield enter


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_use_check_accepts_every_kernel(dtype):
    unsupported = set()
    for kernel in KERNELS:
        for candidate in kernel.candidates:
            try:
                assert kernel.check(candidate, examples.arguments_for(kernel, torch.device(DEVICE), dtype)) is None
            except Unsupported:
                unsupported.add((kernel.name, candidate))
    products = {"cuBLAS"} if gpu.has_tensor_cores(torch.device(DEVICE), dtype) else {"cuBLAS", "Triton"}
    assert unsupported == {("stacked product", candidate) for candidate in products}


def test_a_kernel_without_a_rival_is_checked_and_not_timed(contest):
    assert contest(gate.reference) == ("Triton", 0)


def test_a_fault_that_zeros_would_hide_is_found(contest, said):
    contest(gate.reference)
    gate.candidates["Triton"] = lambda *args: 2 * gate.reference(*args)
    gate(torch.zeros(3, 64), "silu")
    assert len(said) == 1 and "disagrees with PyTorch" in said[0]


@pytest.mark.parametrize(("seconds", "winner"), [((1e-6, 2e-6), "Triton"), ((3e-6, 2e-6), "PyTorch")])
def test_the_faster_one_is_kept_and_a_later_run_and_the_doctor_know_it(contest, said, seconds, winner):
    assert contest(gate.reference, seconds) == (winner, 2)
    assert contest(gate.reference, seconds[::-1]) == (winner, 0)
    line = doctor._kernel_choices().lines[1]
    assert line.startswith(f"  {winner} ") and "gated activation (float32[8], silu)" in line and not said


def test_another_card_is_timed_afresh(contest):
    assert contest(gate.reference, (1e-6, 2e-6)) == ("Triton", 2)
    with gpu_mode(card=gpu.Card("another", 8)):
        assert doctor._kernel_choices().lines[0].startswith("Kernel choices: none yet")


def test_one_setting_turns_the_timing_off(contest, monkeypatch):
    monkeypatch.setenv("FASTMM_RACE", "0")
    assert contest(gate.reference, (3e-6, 2e-6)) == ("Triton", 0)


def wrong_at_one_shape(gate_up, activation):
    return gate.reference(gate_up, activation) + (gate_up.shape == GATE_UP.shape)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *args: 1.01 * gate.reference(*args), "disagrees with PyTorch"),
        (lambda *args: torch.nan * gate.reference(*args), "disagrees with PyTorch"),
        (wrong_at_one_shape, "disagrees with PyTorch"),
        (lambda *_: 1 / 0, "could not be built (ZeroDivisionError"),
    ],
)
def test_a_broken_kernel_gets_one_notice_and_the_run_goes_on(contest, said, function, reason):
    assert contest(function) == ("PyTorch", 0)
    gate(GATE_UP.repeat(1, 9), "silu")
    assert len(said) == 1 and f"The Triton gated activation kernel {reason}" in said[0]


def test_a_kernel_that_does_not_cover_the_arguments_sits_out_in_silence(contest, said):
    def refuse(*_):
        raise Unsupported

    assert contest(refuse) == ("PyTorch", 0) and not said
