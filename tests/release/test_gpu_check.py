import zipfile

from support.processes import ROOT, python, start_python

SCRIPT = ROOT / "benchmarks/gpu_check.py"


def test_the_gpu_check_runs_in_its_small_mode(tmp_path):
    """Without the part 2b, which is the code of t4 and a40 at another shape."""
    parts = ["kernel-tests", "layers", "logprobs", "update", "graphs", "decode", "t4", "a40"]
    parts += ["sft", "dpo", "runs", "sanitizer", "command", "lengths", "long", "two-cards"]
    python(SCRIPT, *parts, "--small", "--output", tmp_path / "table.md", TRITON_INTERPRET=None)
    table = (tmp_path / "table.md").read_text()
    expected = (
        "kernel tests",
        "| the plan | sampling",
        "a model split over two cards",
        "no kernel set aside",
        "0 eager steps",
        "8-bit gated MLP",
        "4-bit dequantisation",
        "float16 with the scaler",
        "4 of 4 rows equal",
        "x the limit",
        "4-bit in float16, peak memory | stock TRL",
        "unquantised in bfloat16, peak memory | stock TRL",
        "4-bit in float16, compiling and autotuning",
        "4-bit in float16 | Unsloth",
    )
    assert all(words in table for words in expected) and "FAILED" not in table
    for part in ("sft", "dpo"):
        assert any(line.startswith(f"| {part} |") and "peak memory | stock TRL" in line for line in table.splitlines())
    assert any("| trl |" in line and "x the speed" in line for line in table.splitlines())


def write_wheel(folder, name, source):
    """A wheel of one module."""
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", source)
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")


def test_the_kits_unsloth_is_imported_first_and_its_failure_is_a_row_that_stops_nothing(tmp_path):
    write_wheel(tmp_path / "kit", "placeholder", "")
    unsloth = 'import sys\nraise ImportError(f\'after {sys.modules.keys() & {"torch", "transformers"}}\')'
    write_wheel(tmp_path / "kit/unsloth", "unsloth", unsloth)
    options = ["--small", "--without-fastmm", "--wheels", tmp_path / "kit", "--output", tmp_path / "table.md"]
    python(SCRIPT, "t4", *options)
    *_, unsloth_row, stock_row = (tmp_path / "table.md").read_text().splitlines()
    assert unsloth_row.endswith("| Unsloth | ImportError at unsloth.py:2: after set() |  | the peer did not run |")
    assert "each step | stock TRL" in stock_row


def test_a_second_run_reuses_what_the_first_kept_and_profiles_steps_that_it_does_not_time(tmp_path):
    options = ["--small", "--keep", tmp_path / "kept", "--dtype", "bfloat16", "--steps", 2, "--peers"]
    python(SCRIPT, "2b", *options, "--output", tmp_path / "first.md")
    (weights,) = (tmp_path / "kept").rglob("model*.safetensors")
    written = weights.stat().st_mtime_ns
    python(SCRIPT, "2b", *options, "--output", tmp_path / "second.md", "--profile", tmp_path / "profiles")

    first, second = (tmp_path / "first.md").read_text(), (tmp_path / "second.md").read_text()
    assert weights.stat().st_mtime_ns == written
    assert "cold caches" in first and "warm caches" in second and "not judged" in second
    assert "in float16" not in first and "stock TRL" not in first and "Unsloth" not in first
    (steps_row,) = [line for line in second.splitlines() if "each step" in line]
    step_times = steps_row.split(" | ")[4].partition(";")[0]
    assert len(step_times.split(", ")) == 2
    profile = (tmp_path / "profiles/2b-bfloat16.txt").read_text()
    assert "training_step" in profile and "under torch.profiler" in profile


def test_parts_that_run_together_each_get_their_turn(tmp_path):
    options = ["--small", "--together", "--dtype", "float16", "--output", tmp_path / "table.md", "--peers", "stock"]
    python(SCRIPT, "t4", "decode", *options)
    table = (tmp_path / "table.md").read_text()
    assert "x the limit" in table and "peak memory | stock TRL" in table and "| first step" not in table


def test_a_part_that_is_stopped_fails_the_check_but_not_the_next_part(tmp_path):
    process = start_python(SCRIPT, "update", "t4", "--small", "--minutes", 0, "--output", tmp_path / "table.md")
    process.communicate(timeout=600)
    *_, update, t4 = (tmp_path / "table.md").read_text().splitlines()
    assert process.returncode == 1
    assert update.startswith("| update |") and t4.startswith("| t4 |")
    assert "stopped after 0 minutes" in update and update.endswith("| FAILED |")
