import pytest
import trl

from fastmm.__main__ import main
from fastmm.kernels import examples, layer_ops, layer_ops_triton  # noqa: F401 - the first registers every kernel
from fastmm.kernels.autotune import KERNELS
from fastmm.utils import patching
from support.processes import python


@pytest.mark.slow
def test_the_doctor_reports_versions_patches_and_kernels():
    report = python("-m", "fastmm", "doctor", TRITON_INTERPRET=None)
    assert f"trl {trl.__version__}" in report and "Default dtype" in report and "grpo_trainer_" in report
    assert all(f": {change.reason}\n" in report for change in patching.changes())
    assert "  on demand: " in report and "  not needed: " in report and "MISSING" not in report
    assert report.count("matches PyTorch") == len(KERNELS)


def test_the_doctor_fails_on_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(layer_ops_triton, "gate", lambda *args: -layer_ops.gate.reference(*args))
    monkeypatch.setattr(layer_ops.gate, "problems", {})
    assert main(["doctor"]) == 1
    assert "gated activation: FAILED" in capsys.readouterr().out
