import pytest

from support.processes import ROOT, python, start_python

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "benchmarks/gpu_check.py"


def test_the_gpu_check_runs_in_its_small_mode(tmp_path):
    """Without the part 2b, which is the code of t4 and a40 at another shape."""
    parts = ["kernel-tests", "layers", "logprobs", "update", "graphs", "decode", "t4", "a40"]
    python(SCRIPT, *parts, "--small", "--output", tmp_path / "table.md", TRITON_INTERPRET=None)
    table = (tmp_path / "table.md").read_text()
    expected = (
        "kernel tests",
        "8-bit gated MLP",
        "4-bit dequantisation",
        "float16 with the scaler",
        "4 of 4 rows equal",
        "x the limit",
        "4-bit in float16, peak memory | stock TRL",
        "unquantised in bfloat16, peak memory | stock TRL",
    )
    assert all(words in table for words in expected) and "FAILED" not in table
    assert any("| trl |" in line and "x the speed" in line for line in table.splitlines())


def test_a_part_that_is_stopped_fails_the_check_but_not_the_next_part(tmp_path):
    process = start_python(SCRIPT, "update", "t4", "--small", "--minutes", 0, "--output", tmp_path / "table.md")
    process.communicate(timeout=600)
    *_, update, t4 = (tmp_path / "table.md").read_text().splitlines()
    assert process.returncode == 1
    assert update.startswith("| update |") and t4.startswith("| t4 |")
    assert "stopped after 0 minutes" in update and update.endswith("| FAILED |")
