import pytest
import trl

from fastmm.__main__ import main
from fastmm.kernels import layer_ops, lora
from fastmm.patches.grpo.patch import applied_edits
from support.processes import python


@pytest.mark.slow
def test_the_doctor_reports_versions_patches_and_kernels():
    report = python("-m", "fastmm", "doctor", TRITON_INTERPRET=None)
    assert f"trl {trl.__version__}" in report and "Default dtype" in report and "grpo_trainer_" in report
    assert all(f"  applied: {name}" in report for name in applied_edits()[1]) and report.count("matches PyTorch") == 4


def test_the_doctor_fails_on_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(lora.triton_ops(), "gate", lambda both, name: -layer_ops.gate(both, name))
    assert main(["doctor"]) == 1
    assert "gated activation: FAILED" in capsys.readouterr().out
